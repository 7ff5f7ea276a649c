"""A loopback TCP proxy that fails on demand."""

import asyncio
import contextlib
import threading

from .base import HOST


class Proxy:
    """Forwards its own `port` to `target`, holding data for `delay` seconds each way."""

    host = HOST

    def __init__(self, port, delay=0):
        self.target = port
        self.delay = delay
        self._stalling = False
        self._links = set()

    def __enter__(self):
        self._loop = asyncio.new_event_loop()
        self._server = self._loop.run_until_complete(asyncio.start_server(self._serve, HOST, 0))
        self.port = self._server.sockets[0].getsockname()[1]
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._call(self._close())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def cut(self):
        """Close every current connection, dropping data on its way."""
        self._call(self._cut())

    def stall(self):
        """Keep current and new connections open but pass nothing, not even a close: a silent network failure."""
        self._call(self._stall())

    def resume(self):
        """Let new connections pass. Those already stalled stay so."""
        self._stalling = False

    def _call(self, coroutine):
        asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def _stall(self):
        self._stalling = True
        for link in self._links:
            link.flowing.clear()

    async def _cut(self):
        links = list(self._links)
        for link in links:
            link.ended.set()
        await asyncio.gather(*(link.task for link in links))

    async def _close(self):
        self._server.close()
        while others := asyncio.all_tasks() - {asyncio.current_task()}:  # some may be only half accepted
            await self._cut()
            await asyncio.wait(others, timeout=0.01)

    async def _serve(self, reader, writer):
        link = _Link(self.delay, self._stalling)
        self._links.add(link)
        try:
            await link.run(reader, writer, self.target)
        finally:
            self._links.remove(link)


class _Link:
    """One client's connection and its counterpart to the target."""

    def __init__(self, delay, stalled):
        self.task = asyncio.current_task()
        self.flowing = asyncio.Event()
        self.ended = asyncio.Event()
        self._delay = delay
        if not stalled:
            self.flowing.set()

    async def run(self, reader, writer, port):
        writers = [writer]
        relay = asyncio.create_task(self._relay(reader, writers, port))
        await self.ended.wait()
        relay.cancel()
        for side in writers:
            side.transport.abort()
        await asyncio.gather(relay, *(side.wait_closed() for side in writers), return_exceptions=True)

    async def _relay(self, reader, writers, port):
        await self.flowing.wait()
        with contextlib.suppress(OSError):  # the target is down, so the client is closed too
            target_reader, target_writer = await asyncio.open_connection(HOST, port)
            writers.append(target_writer)
            async with asyncio.TaskGroup() as pumps:
                for source, sink in (reader, target_writer), (target_reader, writers[0]):
                    # Reading runs ahead of writing, so the delay is latency and no limit on throughput.
                    chunks = asyncio.Queue(256)
                    pumps.create_task(self._read(source, chunks))
                    pumps.create_task(self._write(sink, chunks))
        self.ended.set()

    async def _read(self, source, chunks):
        clock = asyncio.get_running_loop().time
        with contextlib.suppress(OSError):
            while await self.flowing.wait() and (data := await source.read(1 << 16)):
                await chunks.put((clock() + self._delay, data))
        await chunks.put((clock() + self._delay, b""))

    async def _write(self, sink, chunks):
        clock = asyncio.get_running_loop().time
        sink.transport.set_write_buffer_limits(0)  # drain() then leaves nothing for abort() to drop
        with contextlib.suppress(OSError):
            while True:
                due, data = await chunks.get()
                await asyncio.sleep(due - clock())
                await self.flowing.wait()
                if not data:
                    break
                sink.write(data)
                await sink.drain()
        await self.flowing.wait()
        self.ended.set()

"""An HTTP server that notes each request and answers 204, with as little work as will do."""

import asyncio
import re
import sys

from bench.programs.tasks import record

LENGTH = re.compile(rb"content-length: (\d+)", re.IGNORECASE)
NUMBER = re.compile(rb"bridge-param-n: (\d+)", re.IGNORECASE)


class Sink(asyncio.Protocol):
    def connection_made(self, transport):
        self.transport, self.data = transport, b""

    def data_received(self, data):
        self.data += data
        head, found, body = self.data.partition(b"\r\n\r\n")
        if found and len(body) == int(LENGTH.search(head)[1]):
            record(NUMBER.search(head)[1], body)
            self.data = b""
            self.transport.write(b"HTTP/1.1 204 No Content\r\n\r\n")


async def main():
    server = await asyncio.get_running_loop().create_server(Sink, "127.0.0.1", int(sys.argv[1]))
    await server.serve_forever()


asyncio.run(main())

"""The least that a client can do, straight on a socket: fills backlogs quickly, and shows the brokers' ceiling."""

import socket
import struct
from urllib.parse import urlsplit

import pika.frame
from pika import spec


class _Socket:
    def __init__(self, url):
        self.address = urlsplit(url)
        self.socket = socket.create_connection((self.address.hostname, self.address.port))
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.send, self.close = self.socket.sendall, self.socket.close
        self.rest = b""

    def read(self):
        if not (data := self.socket.recv(1 << 22)):
            raise ConnectionError("the broker hung up")
        return self.rest + data


class Stomp(_Socket):
    def __init__(self, url):
        super().__init__(url)
        login = {"login": self.address.username, "passcode": self.address.password}
        self.send(self.frame("CONNECT", {"accept-version": "1.2", "host": "bench"} | login))
        self.frames()

    @staticmethod
    def frame(command, headers, body=b""):
        lines = "".join([f"{name}:{value}\n" for name, value in headers.items()])
        return b"%s\n%s\n%s\0" % (command.encode(), lines.encode(), body)

    def frames(self):
        """The (head, body) of one frame or more. No body may hold a NUL."""
        frames = []
        while not frames:
            *frames, self.rest = self.read().split(b"\0")
        return [frame.split(b"\n\n", 1) for frame in frames]

    def message(self, queue, body, headers):
        fixed = {"destination": f"/queue/{queue}", "persistent": "true", "content-length": len(body)}
        return self.frame("SEND", fixed | headers, body)

    def publish(self, messages):
        """(queue, body, headers) in one transaction, since the broker would otherwise sync its journal for each."""
        within = {"transaction": "fill"}
        frames = [self.message(queue, body, headers | within) for queue, body, headers in messages]
        self.send(b"".join([self.frame("BEGIN", within), *frames, self.frame("COMMIT", within | {"receipt": "1"})]))
        (answer,) = self.frames()
        assert b"RECEIPT" in answer[0], answer

    def subscribe(self, queue, headers):
        self.send(self.frame("SUBSCRIBE", {"destination": f"/queue/{queue}", "id": queue} | headers))

    def ack(self, head):
        self.send(b"ACK\nid:%s\n\n\0" % head.partition(b"\nack:")[2].partition(b"\n")[0])


class Amqp(_Socket):
    FRAME = struct.Struct(">BHI")

    def __init__(self, url):
        super().__init__(url)
        self.published = self.delivered = 0
        self._parts = []
        self.send(pika.frame.ProtocolHeader().marshal())
        self.frames()
        self.call(spec.Connection.StartOk({}, "PLAIN", f"\0{self.address.username}\0{self.address.password}"), 0)
        self.send(pika.frame.Method(0, spec.Connection.TuneOk(1, 131072, 0)).marshal())
        self.call(spec.Connection.Open("/"), 0)
        self.call(spec.Channel.Open())
        self.call(spec.Confirm.Select())

    def frames(self):
        """The (type, payload) of one frame or more."""
        frames = []
        while not frames:
            data, at = self.read(), 0
            while at + 8 <= len(data):
                kind, _, size = self.FRAME.unpack_from(data, at)
                if at + size + 8 > len(data):
                    break
                frames.append((kind, data[at + 7 : at + 7 + size]))
                at += size + 8
            self.rest = data[at:]
        return frames

    def call(self, method, channel=1):
        self.send(pika.frame.Method(channel, method).marshal())
        payload = self.frames()[0][1]
        return spec.methods[int.from_bytes(payload[:4])]().decode(payload, 4)

    @staticmethod
    def properties(**fields):
        return b"".join(spec.BasicProperties(delivery_mode=2, **fields).encode())

    def publish(self, queue, messages):
        """Sends (properties, body) pairs, each body within a frame, and waits until all are confirmed."""
        method = pika.frame.Method(1, spec.Basic.Publish(routing_key=queue, mandatory=True)).marshal()
        header, frame = struct.Struct(">BHIHHQ").pack, self.FRAME.pack
        parts = []
        for properties, body in messages:
            parts += method, header(2, 1, len(properties) + 12, 60, 0, len(body)), properties, b"\xce"
            parts += frame(3, 1, len(body)), body, b"\xce"
        self.send(b"".join(parts))
        self.published += len(messages)
        confirmed = 0
        while confirmed < self.published:
            index, confirmed = struct.unpack_from(">IQ", self.frames()[-1][1])
            assert index == spec.Basic.Ack.INDEX

    def consume(self, queue, prefetch):
        self.call(spec.Basic.Qos(prefetch_count=prefetch))
        self.send(pika.frame.Method(1, spec.Basic.Consume(queue=queue, consumer_tag="bench", nowait=True)).marshal())

    def messages(self):
        """The (properties, body) of one message or more."""
        while len(self._parts) < 2:
            self._parts += [payload for kind, payload in self.frames() if kind != 1]
        whole = len(self._parts) // 2 * 2
        parts, self._parts = self._parts[:whole], self._parts[whole:]
        self.delivered += whole // 2
        return [(header[12:], body) for header, body in zip(parts[::2], parts[1::2], strict=True)]

    def ack(self, tag):
        self.send(pika.frame.Method(1, spec.Basic.Ack(tag, multiple=True)).marshal())

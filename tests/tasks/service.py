"""An HTTP service on loopback that records requests and answers as a test tells it to."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Request(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.seen.append((self.command, self.path, self.headers, self.body, self.client_address))
        self.server.answer(self)

    do_GET = do_PUT = do_POST

    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(body)

    def hang_up(self):
        self.close_connection = True

    def drip(self, start):
        """Never finishes the answer, and never falls silent."""
        self.wfile.write(start)
        while not self.server.stopped.wait(0.02):
            self.wfile.write(b"x")

    def log_message(self, *arguments):
        pass


class Service(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, tls=None, port=0):
        super().__init__(("127.0.0.1", port), Request)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.seen = []
        self.stopped = threading.Event()
        self.answer = lambda request: request.reply(204)
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    @property
    def paths(self):
        return [path for _, path, *_ in self.seen]

    @property
    def bodies(self):
        return [body for _, _, _, body, _ in self.seen]

    def handle_error(self, request, address):
        pass  # the client cut us off

    def __exit__(self, *error):
        self.stopped.set()
        self.shutdown()
        self.server_close()

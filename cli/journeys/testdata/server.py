"""A web server that shows what it was sent, for the tests of previews: server.py ADDRESS PORT."""

import hashlib
import json
import socket
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def answer(self, status: int, body: bytes, *headers: tuple[str, str]) -> None:
        self.send_response(status)
        for name, value in (*headers, ("Content-Length", str(len(body)))):
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def events(self) -> None:
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        self.close_connection = True
        while True:
            time.sleep(0.5)
            self.wfile.write(b"data: tick\n\n")

    def do_GET(self) -> None:
        if self.path == "/events":
            self.events()
        elif self.path == "/page":
            self.answer(200, b"<!doctype html><h1>a page</h1>", ("Content-Type", "text/html"))
        elif self.path == "/login":
            port = sys.argv[2]
            self.answer(302, b"", ("Location", f"http://localhost:{port}/home?a=1;b"),
                        ("Set-Cookie", f"session=of-{socket.gethostname()}; Domain=localhost; HttpOnly; Path=/"))
        else:
            self.do_POST()

    def do_POST(self) -> None:
        digest, left = hashlib.sha256(), int(self.headers.get("Content-Length", 0))
        while left:
            chunk = self.rfile.read(min(left, 1 << 20))
            digest.update(chunk)
            left -= len(chunk)
        print("served", self.command, self.path, flush=True)
        seen = {name.replace("-", ""): value for name, value in self.headers.items()}
        seen.update(Path=self.path, Sha256=digest.hexdigest())
        self.answer(200, json.dumps(seen).encode(), ("Access-Control-Allow-Origin", self.headers.get("Origin", "*")))


class Server(ThreadingHTTPServer):
    address_family = socket.AF_INET6 if ":" in sys.argv[1] else socket.AF_INET


Server((sys.argv[1], int(sys.argv[2])), Handler).serve_forever()

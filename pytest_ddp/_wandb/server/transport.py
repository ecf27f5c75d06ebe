"""HTTP on loopback."""

import contextlib
import re
import secrets
import select
import socket
import socketserver
import struct
import threading
import zlib
from http.server import BaseHTTPRequestHandler
from typing import Any

from pytest_ddp._wandb.server.app import App, Reply, Request
from pytest_ddp._wandb.server.errors import Refusal

#: The largest request body, and so the largest file.
MAX_BODY = 256 << 20
_IDLE_TIMEOUT = 600.0
_STOP_TIMEOUT = 5.0
_TOO_LARGE = f"the body is larger than this service's limit of {MAX_BODY >> 20} MiB"


class MockServer(socketserver.ThreadingTCPServer):
    """Serves from its construction until `stop`."""

    daemon_threads = True
    request_queue_size = 512
    timeout = 1.0

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        # A secret root keeps out other users, and a late client of an earlier test on this port.
        self.root = "/" + secrets.token_hex(6)
        self.url = f"http://127.0.0.1:{self.server_address[1]}{self.root}"
        self.app = App()
        self.stopping = threading.Event()
        self._connections: set[socket.socket] = set()
        self._thread = threading.Thread(target=self._serve, name="wandb_server", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self.stopping.set()
        _shut_down(self.socket)
        self._thread.join(_STOP_TIMEOUT)
        for connection in list(self._connections):
            _shut_down(connection)
        self.server_close()

    def process_request(self, request: Any, client_address: Any) -> None:
        self._connections.add(request)
        super().process_request(request, client_address)

    def close_request(self, request: Any) -> None:
        self._connections.discard(request)
        super().close_request(request)

    def _serve(self) -> None:
        while not self.stopping.is_set():
            self.handle_request()


class _Handler(BaseHTTPRequestHandler):
    server: MockServer
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    timeout = _IDLE_TIMEOUT

    def handle(self) -> None:
        with contextlib.suppress(OSError):  # Clients get killed.
            super().handle()

    def log_message(self, format: str, *args: object) -> None:
        pass

    def do_POST(self) -> None:
        try:
            request = self._read()
        except Refusal as refusal:
            self.close_connection = True  # The rest of its body is still on the wire.
            what = f"{self.command} {self.path.removeprefix(self.server.root)}"
            self._send(self.server.app.refuse(what, refusal.status, str(refusal)))
            return
        reply = self.server.app.handle(request)
        if reply.fault is None or self._survives(reply):
            reply.delivered()
            self._send(reply)

    do_GET = do_PUT = do_DELETE = do_PATCH = do_CONNECT = do_POST

    def _read(self) -> Request:
        path = self.path.partition("?")[0]
        if self.command == "CONNECT" or not path.startswith("/"):
            # The service is also the process's proxy, so that this is as far as it gets.
            raise Refusal(403, "wandb_server lets nothing leave this machine")
        if not path.startswith(self.server.root + "/"):
            raise Refusal(404, "there is no such route")
        try:
            body = self._body()
        except (ValueError, zlib.error) as error:
            raise Refusal(400, f"malformed body ({error})") from None
        client_id = self.headers.get("X-WANDB-ASYNC-CLIENT-ID", "")
        url, host = self.server.url, self.headers.get("Host", "")
        if re.fullmatch(r"127\.0\.0\.1:\d+", host):
            url = f"http://{host}{self.server.root}"
        return Request(self.command, path.removeprefix(self.server.root), body, url, client_id)

    def _body(self) -> bytes:
        if self.headers.get("Transfer-Encoding", "").lower() == "chunked":
            chunks = bytearray()
            while size := int(self.rfile.readline(100).partition(b";")[0], 16):
                chunks += self._exactly(size, MAX_BODY - len(chunks))
                self.rfile.readline(2)
            self.rfile.readline(2)
            body = bytes(chunks)
        else:
            body = self._exactly(int(self.headers.get("Content-Length", 0)), MAX_BODY)
        if self.headers.get("Content-Encoding") == "gzip":
            body = zlib.decompressobj(wbits=31).decompress(body, MAX_BODY + 1)
        if len(body) > MAX_BODY:
            raise Refusal(413, _TOO_LARGE)
        return body

    def _exactly(self, size: int, limit: int) -> bytes:
        if size > limit:
            raise Refusal(413, _TOO_LARGE)
        if size < 0 or len(data := self.rfile.read(size)) < size:
            raise ValueError("its length is not what the header says")
        return data

    def _survives(self, reply: Reply) -> bool:
        """Suffer the reply's fault, and say whether there is still a client to answer."""
        assert reply.fault is not None
        self.server.stopping.wait(reply.fault.delay)
        poller = select.poll()
        poller.register(self.connection, select.POLLIN)
        if reply.fault.disconnect or poller.poll(0):  # Readable now means closed.
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.close_connection = True
            return False
        return True

    def _send(self, reply: Reply) -> None:
        self.send_response_only(reply.status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(reply.body)))
        if reply.status != 200:
            self.send_header("Retry-After", "0")
        self.end_headers()
        self.wfile.write(reply.body)


def _shut_down(connection: socket.socket) -> None:
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)

"""An HTTP proxy for one local server, which fails as a real store and its network do."""

import http.client
import socket
import struct
import threading
import time
from http.server import BaseHTTPRequestHandler

from tests.loopback import LoopbackServer

FAULTS = ["500", "503", "reset", "cut body", "lost reply"]

_CODES = {
    "400": "InvalidRequest",
    "403": "AccessDenied",
    "500": "InternalError",
    "501": "NotImplemented",
    "503": "SlowDown",
    "507": "Full",
}
_CHUNK = 1 << 20


class FaultyProxy(LoopbackServer):
    """`fault(request)` names what happens to a request, or gives None. `bandwidth` is for each connection."""

    def __init__(self, upstream_port, bandwidth=None):
        super().__init__(_Handler)
        self.upstream_port, self.bandwidth = upstream_port, bandwidth
        self.fault = lambda request: None
        self.requests = []
        self.at_once = self.most_at_once = 0
        self.counting = threading.Lock()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        proxy = self.server
        with proxy.counting:
            proxy.requests.append(f"{self.command} {self.path}")
            self.number = len(proxy.requests) - 1
            proxy.at_once += 1
            proxy.most_at_once = max(proxy.most_at_once, proxy.at_once)
        upstream = http.client.HTTPConnection("127.0.0.1", proxy.upstream_port)
        try:
            self._relay(proxy.fault(self), upstream)
        finally:
            upstream.close()
            with proxy.counting:
                proxy.at_once -= 1

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def _relay(self, fault, upstream):
        body = self._chunks(self.rfile, int(self.headers.get("Content-Length", 0)), fault == "flipped upload")
        if fault == "reset":
            return self._reset()
        if fault == "silence":
            return self.rfile.read()
        if fault in _CODES:
            list(body)
            text = f"<Error><Code>{_CODES[fault]}</Code><Message>injected</Message></Error>".encode()
            self._start_reply(int(fault), [("Content-Length", len(text))])
            return self.command == "HEAD" or self.wfile.write(text)
        upstream.putrequest(self.command, self.path, skip_host=True, skip_accept_encoding=True)
        for name, value in self.headers.items():
            if name.lower() != "expect":
                upstream.putheader(name, value)
        upstream.endheaders()
        for chunk in body:
            upstream.send(chunk)
        reply = upstream.getresponse()
        headers = [pair for pair in reply.getheaders() if pair[0].lower() not in ("transfer-encoding", "connection")]
        if reply.length is None:
            chunks = [reply.read()]
            headers.append(("Content-Length", len(chunks[0])))
        else:
            chunks = self._chunks(reply, reply.length, fault == "flipped download")
        if fault == "cut body" and (data := b"".join(chunks)):
            self._start_reply(reply.status, headers)
            self.wfile.write(data[: len(data) // 2])
            self.close_connection = True
        elif fault in ("lost reply", "cut body"):
            self._reset()
        else:
            self._start_reply(reply.status, headers)
            for chunk in chunks:
                self.wfile.write(chunk)
        return None

    def _chunks(self, source, size, flip):
        started, done = time.monotonic(), 0
        while done < size and (chunk := source.read(min(_CHUNK, size - done))):
            done += len(chunk)
            if self.server.bandwidth:
                time.sleep(max(0, started + done / self.server.bandwidth - time.monotonic()))
            yield chunk[:-1] + bytes([chunk[-1] ^ 1]) if flip and done == size else chunk

    def _start_reply(self, status, headers):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()

    def _reset(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.connection.close()
        self.close_connection = True

"""A server within the script's own process. It takes the requests that are dropped, and says that all went well."""

import contextlib
import functools
import os
import socket

from lightning_memviz import threads

_ANSWER = b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\nConnection: close\r\n\r\n%b"
_CHUNK = 2**16
_PATIENCE_SECONDS = 0.05  # after a pause this long, a client is taken to be waiting for its answer


def address() -> tuple[str, int]:
    return _start(os.getpid())


@functools.cache  # by process, since a fork has no copy of the thread
def _start(process: int) -> tuple[str, int]:
    server = socket.create_server(("127.0.0.1", 0))
    threads.start("memviz-sink", _serve, server)
    return "127.0.0.1", server.getsockname()[1]


def _serve(server: socket.socket) -> None:
    while True:
        client, _ = server.accept()
        threads.start("memviz-sink", _answer, client)


def _answer(client: socket.socket) -> None:
    with client, contextlib.suppress(OSError):
        start = client.recv(_CHUNK)
        client.settimeout(_PATIENCE_SECONDS)
        with contextlib.suppress(TimeoutError):
            _drain(client)
        body = b"" if b"x-amz-" in start.lower() else b"{}"  # clients of S3 take no body, where others need JSON
        client.settimeout(None)
        client.sendall(_ANSWER % (len(body), body))
        _drain(client)


def _drain(client: socket.socket) -> None:
    while client.recv(_CHUNK):
        pass

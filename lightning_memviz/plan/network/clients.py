"""Lets Python's usual HTTP clients connect, and drops each of their requests that is no read."""

import contextlib
import ctypes
import functools
import os
import socket
import threading
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any
from urllib.parse import urljoin, urlsplit

from lightning_memviz import patching
from lightning_memviz.frames import is_installed, is_model_code, running_frames
from lightning_memviz.patching import Function, Target
from lightning_memviz.plan.network import sink
from lightning_memviz.plan.network.reads import is_a_read

_CONNECT, _DROP = "let a plan download", "keep a plan from uploading"
_HTTPX = ("httpx", "httpx2")  # Hugging Face's hub uses one or the other, by its version
# urllib, requests and boto3 all send through http.client.
CONNECTS = [
    Target("http.client", "HTTPConnection.connect", _CONNECT),
    Target("urllib3.connection", "HTTPConnection._new_conn", _CONNECT),
]
REQUEST = Target("http.client", "HTTPConnection.putrequest", _DROP)
HEADER = Target("http.client", "HTTPConnection.putheader", _DROP)
URLLIB3_REQUEST = Target("urllib3.connectionpool", "HTTPConnectionPool._make_request", _DROP)
HTTPX_REQUESTS = [Target(name, "HTTPTransport.handle_request", _DROP) for name in _HTTPX]
HTTPX_ASYNC_REQUESTS = [Target(name, "AsyncHTTPTransport.handle_async_request", _DROP) for name in _HTTPX]
AIOHTTP_REQUEST = Target("aiohttp.client", "ClientSession._request", _DROP)
PROGRAM_STARTS = [
    Target(module, name, "name the line that started a program")
    for module, name in (("subprocess", "Popen._execute_child"), ("os", "system"))
]

WAYS_OUT = [
    Target(module, name, "keep the hooks between made-up epochs from publishing")
    for module, name in (("socket", "socket.connect"), ("subprocess", "Popen._execute_child"), ("os", "system"))
]

_library = ctypes.PyDLL(None)
_is_connecting = ContextVar("is_connecting", default=False)


@functools.cache
def let_reads_through() -> None:
    if not hasattr(_library, "memviz_set_http_check"):  # this Python was started in a way that does not preload
        return
    _library.memviz_set_http_check(_HTTP_CHECK)
    for target in CONNECTS:
        patching.wrap(target, _connect)
    patching.wrap(REQUEST, _put_request)
    patching.wrap(HEADER, _put_header)
    patching.wrap(URLLIB3_REQUEST, _make_request)
    for target in HTTPX_REQUESTS:
        patching.wrap(target, _handle_request)
    for target in HTTPX_ASYNC_REQUESTS:
        patching.wrap(target, _handle_async_request)
    patching.wrap(AIOHTTP_REQUEST, _aiohttp_request)
    for target in PROGRAM_STARTS:
        patching.before(target, lambda *args, **kwargs: _tell_the_line())


@contextlib.contextmanager
def cut_off() -> Iterator[None]:
    """Meanwhile Python opens no connection at all, and starts no program."""

    def refuse(*args: Any, **kwargs: Any) -> None:
        raise PermissionError("not in a plan")

    with contextlib.ExitStack() as patches:
        for target in WAYS_OUT:
            patches.callback(patching.wrap(target, refuse).undo)
        yield


def _is_an_http_client() -> bool:
    """The preloaded library asks this before it refuses a connection."""
    _tell_the_line()
    return _is_connecting.get()


_HTTP_CHECK = ctypes.CFUNCTYPE(ctypes.c_int)(_is_an_http_client)


def _tell_the_line() -> None:
    """Without a line of the user's own code, the library takes the one that started this process."""
    line = ""
    # A library's own thread, such as fsspec's, works for the main one.
    for frame in (*running_frames(), *running_frames(threading.main_thread().ident)):
        file = frame.f_code.co_filename
        if is_model_code(frame) and not is_installed(file) and os.path.isfile(file):
            line = f"{file}:{frame.f_lineno}"
            break
    _library.memviz_set_line(os.fsencode(line))


@contextlib.contextmanager
def _connecting() -> Iterator[None]:
    token = _is_connecting.set(True)
    try:
        yield
    finally:
        _is_connecting.reset(token)


def _is_dropped(method: str, host: str, port: int | None, url: str, header_names: Iterable[str] = ()) -> bool:
    """Decides on a request, and tells the plan of one that is dropped."""
    whole = urlsplit(url)
    if whole.scheme and whole.hostname:  # as it is for a proxy
        host, port = whole.hostname, whole.port or {"http": 80}.get(whole.scheme, 443)
    if is_a_read(method, host, url, header_names) or _library.memviz_may_reach(host.encode(), port or 0):
        return False
    _tell_the_line()
    _library.memviz_note_upload(host.encode(), port or 0)
    return True


# ---- http.client and urllib3


def _connect(connect: Function, /, *args: Any, **kwargs: Any) -> Any:
    """A connection may serve many requests, so each of those is looked at."""
    with _connecting():
        return connect(*args, **kwargs)


def _divert(connection: Any) -> None:
    """Connects to the sink. That closes the connection after its answer, so the next request makes a new one."""
    if connection.sock is not None:
        connection.sock.close()
    connection.sock = socket.create_connection(sink.address())


def _destination(connection: Any) -> tuple[str, int]:
    if connection._tunnel_host:
        return connection._tunnel_host, connection._tunnel_port
    return connection.host, connection.port


def _put_request(put: Function, connection: Any, method: str, url: str, *args: Any, **kwargs: Any) -> Any:
    result = put(connection, method, url, *args, **kwargs)  # which sends nothing yet
    if _is_dropped(method, *_destination(connection), url):
        _divert(connection)
    return result


def _put_header(put: Function, connection: Any, header: str | bytes, *values: Any) -> Any:
    if os.fsdecode(header).lower() == "upgrade" and _is_dropped("GET", *_destination(connection), "", ["upgrade"]):
        _divert(connection)
    return put(connection, header, *values)


def _make_request(make: Function, pool: Any, conn: Any, method: str, url: str, *args: Any, **kwargs: Any) -> Any:
    """For HTTPS, urllib3 connects before it begins a request. That would fail on a machine with no network."""
    if _is_dropped(method, *_destination(conn), url):
        _divert(conn)
        conn.is_verified = True
    return make(pool, conn, method, url, *args, **kwargs)


# ---- httpx


def _is_dropped_by_httpx(request: Any) -> bool:
    return _is_dropped(request.method, request.url.host, request.url.port, str(request.url), request.headers)


def _empty_answer(request: Any) -> Any:
    httpx = __import__(type(request).__module__)
    return httpx.Response(200, json={})


def _handle_request(send: Function, transport: Any, request: Any) -> Any:
    if _is_dropped_by_httpx(request):
        return _empty_answer(request)
    with _connecting():
        return send(transport, request)


async def _handle_async_request(send: Function, transport: Any, request: Any) -> Any:
    if _is_dropped_by_httpx(request):
        return _empty_answer(request)
    with _connecting():
        return await send(transport, request)


# ---- aiohttp, which s3fs and gcsfs use


async def _aiohttp_request(send: Callable[..., Any], session: Any, method: str, str_or_url: Any, **options: Any) -> Any:
    headers = session._prepare_headers(options.get("headers"))
    if _is_dropped(method, "", None, str(session._build_url(str_or_url)), headers):
        import aiohttp

        host, port = sink.address()
        async with aiohttp.ClientSession(response_class=session._response_class) as to_the_sink:
            response = await send(to_the_sink, method, f"http://{host}:{port}", headers=_own_headers(headers))
            await response.content.wait_eof()
            return response
    if method.upper() in ("GET", "HEAD") or not options.get("allow_redirects", True):
        with _connecting():
            return await send(session, method, str_or_url, **options)
    # aiohttp would repeat this request wherever it is redirected to, so each of those steps is taken here.
    with _connecting():
        response = await send(session, method, str_or_url, **{**options, "allow_redirects": False})
    if response.status not in (301, 302, 303, 307, 308) or "Location" not in response.headers:
        return response
    response.release()
    target = urljoin(str(response.url), response.headers["Location"])
    if response.status in (307, 308):
        return await _aiohttp_request(send, session, method, target, **options)
    return await _aiohttp_request(send, session, "GET", target)


def _own_headers(headers: Any) -> dict[str, str]:
    """These tell the sink what kind of answer is expected. The others describe a body that is not sent."""
    return {name: value for name, value in headers.items() if name.lower().startswith("x-")}

"""A plan changes nothing over the network. Each server here is a mock on this machine, which the test starts."""

import contextlib
import shutil
import socket
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from helpers.overlays import run_in

from lightning_memviz.model.notes import Note, NoteKind
from lightning_memviz.plan.overlay import landlock
from lightning_memviz.plan.workspace import workspace

pytestmark = pytest.mark.skipif(sys.platform != "linux" or not shutil.which("gcc"), reason="needs Linux and gcc")


@pytest.fixture
def store():
    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"  # so that a client can use a connection again

        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            server.requests.append(f"{self.command} {self.path}")
            _, _, elsewhere = self.path.partition("/moved/")
            self.send_response(307 if elsewhere else 200)
            self.send_header("Location", f"http://127.0.0.1:{elsewhere}/run")
            self.send_header("Content-Length", "4")
            self.end_headers()
            self.wfile.write(b"real")

        do_POST = do_PUT = do_DELETE = do_GET

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


CLIENTS = {
    "urllib": """
from urllib.request import Request, urlopen
def send(method, url, body): return urlopen(Request(url, body, method=method)).read().decode()
""",
    "requests": """
import requests
session = requests.Session()
def send(method, url, body): return session.request(method, url, data=body).text
""",
    "httpx": """
import httpx
client = httpx.Client()
def send(method, url, body): return client.request(method, url, content=body).text
""",
    "httpx async": """
import asyncio, httpx
async def ask(method, url, body):
    async with httpx.AsyncClient() as client:
        return (await client.request(method, url, content=body)).text
def send(*arguments): return asyncio.run(ask(*arguments))
""",
    "aiohttp": """
import aiohttp, asyncio
async def ask(method, url, body):
    async with aiohttp.ClientSession() as session, session.request(method, url, data=body) as response:
        return await response.text()
def send(*arguments): return asyncio.run(ask(*arguments))
""",
}
REQUESTS = [
    "GET /data",
    "DELETE /run",
    "PUT /weights",
    "POST /api/models/a/b/paths-info/main",
    "POST /api/models/a/b/commit/main",
    "GET /more",
]
SENDING = """
import sys
for method, path in map(str.split, sys.argv[2:]):
    print(send(method, f"http://localhost:{sys.argv[1]}{path}", b"made up" * 300_000 if method == "PUT" else None))
"""


@pytest.mark.parametrize("client", CLIENTS)
def test_only_the_requests_that_read_get_through(view, store, client):
    pytest.importorskip(client.split()[0])
    answers = run_in(view, CLIENTS[client] + SENDING, store.server_port, *REQUESTS).split()
    assert answers == ["real", "{}", "{}", "real", "{}", "real"]
    assert store.requests == [REQUESTS[0], REQUESTS[3], REQUESTS[5]]
    assert view.overlay.journal.blocked() == [Note(NoteKind.DROPPED_UPLOAD, "localhost", store.server_port)]


@pytest.mark.parametrize("client", ["requests", "aiohttp"])
def test_an_allowed_host_cannot_redirect_a_change_to_another(store, client):
    """The same mock under its number stands for the other host."""
    request = f"DELETE /moved/{store.server_port}"
    with workspace([], ["localhost"]) as view:
        assert run_in(view, CLIENTS[client] + SENDING, store.server_port, request) == "{}"
    assert store.requests == [request]


def test_an_upgrade_is_dropped_and_so_is_an_upload_to_a_host_that_cannot_be_reached(view, store):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        script = f"""
        import requests
        print(requests.get("http://127.0.0.1:{store.server_port}/ws", headers={{"Upgrade": "websocket"}}).text)
        print(requests.post("https://127.0.0.1:{closed.getsockname()[1]}/hook", json=1).text)
        """
        assert run_in(view, script).split() == ["{}", "{}"] and not store.requests


RAW = """import socket, subprocess, sys
port = sys.argv[1]
with socket.socket() as line:
    if not line.connect_ex(("localhost", int(port))):
        line.sendall(b"DELETE /socket HTTP/1.0\\r\\n\\r\\n"), line.recv(99)
shell = f"exec 3<>/dev/tcp/127.0.0.1/{port} && printf 'DELETE /shell HTTP/1.0\\\\r\\\\n\\\\r\\\\n' >&3 && read <&3"
subprocess.run(["/bin/bash", "-c", shell], env={})
"""
RUN_FILE = "import runpy; runpy.run_path('job.py')"


def test_any_other_connection_is_refused_with_its_host_and_line(view, store):
    Path("job.py").write_text(RAW)
    run_in(view, RUN_FILE, store.server_port)
    refused = [Note(NoteKind.REFUSED_CONNECTION, "localhost", store.server_port, f"job.py:{line}") for line in (4, 7)]
    assert not store.requests and view.overlay.journal.blocked() == refused


@pytest.mark.parametrize("port", ["", ":{}", ":1"], ids=["any_port", "its_port", "another_port"])
def test_an_allowed_host_is_really_reached(store, port):
    Path("job.py").write_text(RAW + CLIENTS["urllib"] + "send('PUT', f'http://localhost:{port}/weights', b'')")
    with workspace([], ["localhost" + port.format(store.server_port)]) as view:
        run_in(view, RUN_FILE, store.server_port)
    assert store.requests == ([] if port == ":1" else ["DELETE /socket", "DELETE /shell", "PUT /weights"])


def test_unix_sockets_and_datagrams_are_refused_too(view):
    script = """
    import contextlib, socket, sys
    port = int(sys.argv[1])
    for address in ("database", f"\\0database{port}"):
        print(socket.socket(socket.AF_UNIX).connect_ex(address) != 0)
    line, there = socket.socket(type=socket.SOCK_DGRAM), ("127.0.0.1", port)
    for send in (lambda: line.sendto(b"x", there), lambda: line.sendmsg([b"x"], [], 0, there)):
        with contextlib.suppress(OSError):
            send()
    line.connect(there)  # as scripts do to learn their own address
    print(line.getsockname()[0])
    with contextlib.suppress(OSError):
        line.send(b"x")
    """
    with contextlib.ExitStack() as stack:
        metrics = stack.enter_context(socket.socket(type=socket.SOCK_DGRAM))
        metrics.bind(("127.0.0.1", 0))
        port = metrics.getsockname()[1]
        for address in ("database", f"\0database{port}"):
            server = stack.enter_context(socket.socket(socket.AF_UNIX))
            server.bind(address)
            server.listen()
        assert run_in(view, script, port).split() == ["True", "True", "127.0.0.1"]
        with pytest.raises(BlockingIOError):
            metrics.recv(1, socket.MSG_DONTWAIT)


def test_the_plans_own_processes_reach_each_other_and_look_up_users(view):
    script = """
    import getpass, multiprocessing, socket
    with multiprocessing.Manager() as manager:
        print(manager.list(["shared"])[0], bool(getpass.getuser()))
    with socket.create_server(("127.0.0.1", 0)) as server:
        print(socket.socket().connect_ex(server.getsockname()))
    """
    assert run_in(view, script).split() == ["shared", "True", "0"] and not view.overlay.journal.blocked()


@pytest.mark.skipif(sys.platform != "linux" or not landlock.version(), reason="needs Landlock")
def test_a_static_program_has_no_network(view, store, static_program):
    script = "import subprocess, sys; print(bool(subprocess.call(sys.argv[1:])))"
    assert run_in(view, script, static_program, "connect", store.server_port) == "True"

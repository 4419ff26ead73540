"""The view holds for each program that a script starts, however it does that."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers.overlays import run_in, snapshot

from lightning_memviz.model.notes import Note, NoteKind
from lightning_memviz.plan.overlay import landlock
from lightning_memviz.plan.workspace import workspace

pytestmark = pytest.mark.skipif(sys.platform != "linux" or not shutil.which("gcc"), reason="needs Linux and gcc")

STARTS = """
import ctypes, os, subprocess
bare = {"PATH": os.defpath}
def change(name):
    return f"chmod 600 {name} && touch -d 2001-01-01 {name} && echo new >> {name}"
subprocess.run(change("popen"), shell=True, env=bare, check=True)
subprocess.run(["env", "-i", "/bin/sh", "-c", change("env")], check=True)
own_libraries = {**bare, "LD_PRELOAD": "libm.so.6", "LD_LIBRARY_PATH": "/"}
subprocess.run(change("preload"), shell=True, env=own_libraries, check=True)
os.waitpid(os.posix_spawnp("sh", ["sh", "-c", change("spawn")], bare), 0)
opening = [(os.POSIX_SPAWN_OPEN, 1, "action", os.O_WRONLY | os.O_APPEND, 0)]
os.waitpid(os.posix_spawnp("echo", ["echo", "new"], bare, file_actions=opening), 0)
os.environ.clear()
os.system(change("system"))
if not os.fork():
    ctypes.CDLL(None).execle(b"/bin/sh", b"sh", b"-c", change("execle").encode(), None, None)
os.wait()
print(*(open(name).read().strip() for name in os.listdir()))
"""


@pytest.mark.parametrize("guarded", [True, False], ids=["landlock", "library_alone"])
def test_a_child_with_an_environment_of_its_own_changes_nothing(view, guarded):
    names = ("popen", "env", "preload", "spawn", "action", "system", "execle")
    for name in names:
        Path(name).write_text("real")
    before = snapshot()
    assert run_in(view, STARTS, guarded=guarded).split() == ["realnew"] * len(names)
    assert snapshot() == before


TRIES = """
import os, subprocess, sys
program, *actions = sys.argv[1:]
def spawn(command):
    return os.waitpid(os.posix_spawn(program, command, {}), 0)[1]
for action in actions:
    for start in (subprocess.call, spawn):
        try:
            print("failed" if start([program, action]) else "worked")
        except PermissionError:
            print("refused")
os.chmod("file", 0o640)  # the script itself is not confined
"""


@pytest.mark.skipif(sys.platform != "linux" or not landlock.version(), reason="needs Landlock")
def test_a_static_program_changes_no_mode_and_no_time(view, static_program):
    Path("file").write_text("real")
    before = snapshot()
    assert run_in(view, TRIES, static_program, "chmod", "touch", "read").split() == ["failed"] * 4 + ["worked"] * 2
    assert snapshot() == before and view.overlay.journal.blocked() == [
        Note(NoteKind.CONFINED_PROGRAM, str(static_program))
    ]


def test_without_landlock_a_static_program_is_not_started(view, static_program):
    Path("file").write_text("real")
    Path("script").write_text(f"#!{static_program} write\n")
    Path("script").chmod(0o755)
    before = snapshot()
    for program in (static_program, "./script"):
        assert run_in(view, TRIES, program, "write", guarded=False).split() == ["refused"] * 2
    assert snapshot() == before
    assert view.overlay.journal.blocked() == [
        Note(NoteKind.REFUSED_PROGRAM, str(each)) for each in (static_program, "./script")
    ]


def test_a_program_that_the_script_has_written_is_found_by_its_name(view):
    script = """
    import os, subprocess
    os.mkdir("bin")
    open("bin/tool", "w").write("echo found")
    os.chmod("bin/tool", 0o755)
    subprocess.run(["/usr/bin/env", "tool"], env={"PATH": "bin"})
    """
    assert run_in(view, script) == "found"


def test_the_folder_for_temporary_files_looks_as_it_really_does(monkeypatch):
    staged = Path("t" * 70).resolve()  # with the plan's own folder before it, that is too long for a socket's path
    (staged / "data").mkdir(parents=True)
    (staged / "data/sample").touch()
    monkeypatch.setenv("TMPDIR", str(staged))
    monkeypatch.setattr("tempfile.tempdir", None)
    script = """
    import os, pathlib, shutil, socket, tempfile
    os.chdir(tempfile.gettempdir())
    print(os.getcwd(), *pathlib.Path().rglob("*"))
    shutil.rmtree("data")
    tempfile.mkdtemp()
    server, client = socket.socket(socket.AF_UNIX), socket.socket(socket.AF_UNIX)
    server.bind("socket")
    server.listen()
    client.connect(server.getsockname())
    print(server.getsockname())
    """
    with workspace([]) as view:
        assert run_in(view, script).split() == [str(staged), "data", "data/sample", "socket"]
        assert view.overlay.changed() == [str(staged / "data")]
    assert os.listdir(staged) == ["data"] and (staged / "data/sample").exists()


SIGNALS = """
import os, signal, subprocess, sys
other = int(sys.argv[1])
os.kill(other, signal.SIGTERM)
os.killpg(other, signal.SIGKILL)
subprocess.run(["bash", "-c", f"kill -9 {other}"], check=True)
for send in (os.kill, os.killpg):
    own = subprocess.Popen(["sleep", "60"], env={"PATH": os.defpath}, start_new_session=True)
    send(own.pid, signal.SIGTERM)
    print(own.wait())
"""


@pytest.fixture
def other_job():
    with subprocess.Popen(["sleep", "60"], start_new_session=True) as process:
        yield process
        process.kill()


@pytest.mark.parametrize("guarded", [True, False], ids=["landlock", "library_alone"])
def test_a_script_ends_its_own_processes_and_no_other(view, other_job, guarded):
    assert run_in(view, SIGNALS, other_job.pid, guarded=guarded).split() == ["-15", "-15"]
    assert other_job.poll() is None
    assert view.overlay.journal.blocked() == [Note(NoteKind.DROPPED_SIGNAL, str(other_job.pid))]


@pytest.mark.skipif(sys.platform != "linux" or landlock.version() < landlock.GUARDS_SIGNALS, reason="needs Linux 6.12")
def test_the_kernel_refuses_a_signal_that_gets_around_the_library(view, other_job):
    script = """
    import contextlib, os, signal, sys
    with contextlib.suppress(PermissionError):
        signal.pidfd_send_signal(os.pidfd_open(int(sys.argv[1])), signal.SIGKILL)
        print("sent")
    """
    assert run_in(view, script, other_job.pid) == ""

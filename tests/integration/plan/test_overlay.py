"""The view of the file system that a plan's script gets. `tests/cuda` has whole plans."""

import hashlib
import os
import random
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from helpers import MIB
from helpers.jobs import file_operations
from helpers.overlays import run_in, snapshot

from lightning_memviz.plan.overlay import landlock
from lightning_memviz.plan.workspace import workspace

pytestmark = pytest.mark.skipif(sys.platform != "linux" or not shutil.which("gcc"), reason="needs Linux and gcc")
needs_landlock = pytest.mark.skipif(sys.platform != "linux" or landlock.version() < 3, reason="needs Linux 6.2")
either_way = pytest.mark.parametrize("guarded", [True, False], ids=["landlock", "library_alone"])


def disk_use(view):
    return sum(each.lstat().st_blocks * 512 for each in view.scratch.rglob("*"))


@either_way
def test_random_operations_end_as_on_the_real_file_system(view, guarded):
    seeds = [str(seed) for seed in range(150)]
    for seed in seeds:
        file_operations.populate(Path(seed), random.Random(seed))
    before, script = snapshot(), Path(file_operations.__file__).read_text()
    planned = run_in(view, script, *seeds, guarded=guarded)
    assert snapshot() == before
    real = subprocess.check_output([sys.executable, "-c", script, *seeds], text=True)
    assert snapshot() != before and planned.splitlines() == real.splitlines()


@either_way
def test_no_writer_changes_a_real_file(view, guarded):
    Path("out/deep").mkdir(parents=True)
    for name in ("out/deep/best.ckpt", "log", "mapped", "modes", "edited", "table.parquet", "linked", "a.c"):
        Path(name).write_text("real\n")
    with sqlite3.connect("runs.db") as database:
        database.execute("create table runs as select 'real'")
    before = snapshot()
    script = """
    import ctypes, mmap, multiprocessing, os, sqlite3, subprocess, pyarrow.parquet as parquet, pyarrow
    with sqlite3.connect("runs.db") as database:
        database.execute("insert into runs values ('made up')")
    with open("mapped", "r+b") as file:
        mmap.mmap(file.fileno(), 0)[:4] = b"fake"
    parquet.write_table(pyarrow.table({"loss": [1]}), "table.parquet")
    os.link("linked", "other name")
    open("other name", "w").close()
    os.fchmod(os.open("modes", os.O_RDONLY), 0o700)
    os.utime("out", (0, 0))
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        pool.map(os.remove, ["out/deep/best.ckpt"])
    subprocess.run(r'''
        mv out old; mkdir out; echo made up >> log; sed -i s/real/edited/ edited; touch -d 2001-01-01 linked
        echo 'int main() { return 0; } int seven() { return 7; }' > a.c; gcc a.c -o out/a; gcc -shared a.c -o out/a.so
        cd out; ./a; tar cf ../all.tar ../old a 2>/dev/null; cd ..; cp -a out copy; rm -r old; cat log edited; ls copy
    ''', shell=True, check=True)
    print(open("mapped").read(), sqlite3.connect("runs.db").execute("select count(*) from runs").fetchone())
    print(parquet.read_table("table.parquet").num_rows, ctypes.CDLL("out/a.so").seven(), oct(os.stat("modes").st_mode))
    print(os.path.exists("old"), subprocess.run("copy/a").returncode)
    """
    printed = run_in(view, script, guarded=guarded).split()
    assert " ".join(printed) == "real made up edited a a.so fake (2,) 1 7 0o100700 False 0"
    assert snapshot() == before
    assert {"out", "log", "copy", "runs.db", "mapped"} <= {os.path.relpath(path) for path in view.overlay.changed()}


def test_shared_memory_is_private_too(view):
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as real:
        script = """
        import os, sys, multiprocessing.shared_memory as shared
        os.remove(sys.argv[1])
        made = shared.SharedMemory(create=True, size=4)
        made.buf[0] = 7
        again = shared.SharedMemory(made.name)
        print(again.buf[0], made.name, flush=True)
        os._exit(0)
        """
        value, name = run_in(view, script, real.name).split()
        assert value == "7" and os.path.exists(real.name) and not Path("/dev/shm", name).exists()


@pytest.fixture
def large():
    Path("large").write_bytes(content := os.urandom(16 * MIB))
    yield hashlib.sha256(content).hexdigest()
    assert Path("large").read_bytes() == content


def test_reading_or_moving_a_large_file_copies_nothing(view, large):
    with sqlite3.connect("large.db") as database:
        database.execute("create table blobs as select zeroblob(?)", [16 * MIB])
    script = """
    import hashlib, numpy, os, sqlite3
    print(hashlib.sha256(mapped := numpy.memmap("large")).hexdigest())
    mapped.flush()
    del mapped
    print(hashlib.sha256(open("large", "r+b").read()).hexdigest(), open("large", "a+b").tell())
    print(len(sqlite3.connect("large.db").execute("select * from blobs").fetchone()[0]))
    os.mkdir("old"); os.rename("large", "old/large"); os.rename("old", "older")
    print(hashlib.sha256(numpy.memmap("older/large")).hexdigest())
    """
    assert run_in(view, script).split() == [large, large, str(16 * MIB), str(16 * MIB), large]
    assert disk_use(view) < MIB


@pytest.mark.parametrize(
    "writing",
    [
        "file = open('large', 'r+b'); file.seek(5000); file.write(b'new'); file.flush()",
        "os.pwrite(os.dup(os.open('large', os.O_RDWR)), b'new', 5000)",
        "mapped = numpy.memmap('large'); mapped[5000:5003] = list(b'new'); mapped.flush()",
        "file = open('large', 'r+b'); file.seek(5000); numpy.frombuffer(b'new', 'u1').tofile(file)",
        "a, b = numpy.memmap('large'), numpy.memmap('large'); a[5000] = 110; b[5001:5003] = 101, 119; del a, b",
        "numpy.memmap('large', offset=4999)[1:4] = list(b'new')",
        "os.rename('large', 'moved'); numpy.memmap('moved')[5000:5003] = list(b'new'); os.rename('moved', 'large')",
    ],
)
def test_a_write_to_a_large_file_is_read_back(view, large, writing):
    expected = bytearray(Path("large").read_bytes())
    expected[5000:5003] = b"new"
    script = f"import hashlib, numpy, os; {writing}; print(hashlib.sha256(open('large', 'rb').read()).hexdigest())"
    assert run_in(view, script) == hashlib.sha256(expected).hexdigest()


def test_a_write_that_would_copy_gigabytes_is_refused(view):
    with open("huge", "wb") as file:
        file.truncate(2**40)
    script = """
    import numpy, pytest
    numpy.memmap("huge")[-1] = 1
    pytest.raises(PermissionError, open("huge", "r+b", 0).write, b"new")
    """
    run_in(view, script)
    assert view.overlay.refused() == [str(Path("huge").resolve())] and disk_use(view) < MIB
    assert not os.stat("huge").st_blocks


@needs_landlock
def test_the_kernel_refuses_what_gets_around_the_library(static_program):
    for folder in ("allowed", "other"):
        Path(folder).mkdir()
        Path(folder, "file").write_text("real")
    before = snapshot("other")
    script = """
    import os, subprocess, sys
    for action in ("write", "truncate", "rename", "mkdir", "remove"):
        print(bool(subprocess.run([sys.argv[2], action], cwd=sys.argv[1]).returncode))
    os.rename("other/file", f"allowed/from {sys.argv[1]}") if sys.argv[1] == "allowed" else None
    """
    with workspace([Path("allowed").resolve()]) as view:
        assert run_in(view, script, "other", static_program).split() == ["True"] * 5
        assert run_in(view, script, "allowed", static_program).split() == ["False"] * 5
    assert snapshot("other") == before and sorted(os.listdir("allowed")) == ["from allowed", "made"]
    assert not Path("allowed/from allowed").is_symlink()


def test_with_the_first_landlock_a_file_still_moves_between_folders(view, monkeypatch):
    """This kernel, with only the rights that Linux 5.13 knew."""
    known = min(landlock.version(), 1)
    monkeypatch.setattr(landlock, "version", lambda: known)
    script = "import os; os.mkdir('a'); open('f', 'w').write('new'); os.rename('f', 'a/f'); print(open('a/f').read())"
    assert run_in(view, script) == "new" and not os.listdir()


@pytest.mark.parametrize("exists", [True, False])
def test_only_true_downloads_reach_the_hubs_cache(exists, monkeypatch):
    monkeypatch.setenv("HF_HOME", "home")
    repository, commit, blob = Path("home/hub/models--a--b"), "c" * 40, hashlib.sha256(b"true").hexdigest()
    wrong = "0" * 64
    if exists:
        (repository / "refs").mkdir(parents=True)
        (repository / "refs/main").write_text("older")
    script = f"""
    import os, pathlib
    os.makedirs("{repository}", exist_ok=True); os.chdir("{repository}")
    files = {{"blobs/{blob}": "true", "blobs/{wrong}": "made up", "refs/main": "{commit}", "best.pt": ""}}
    for name, text in files.items():
        pathlib.Path(name).parent.mkdir(exist_ok=True); pathlib.Path(name).write_text(text)
    os.makedirs("snapshots/{commit}/deep")
    os.symlink("../../../blobs/{blob}", "snapshots/{commit}/deep/weights")
    os.symlink("../../blobs/{wrong}", "snapshots/{commit}/other")
    print(os.listdir("../.."))
    """
    with workspace([]) as view:
        assert run_in(view, script) == "['hub']"
    kept = {
        str(each.relative_to(repository)): each.read_text() for each in Path("home").rglob("*") if not each.is_dir()
    }
    refs = {"refs/main": "older" if exists else commit}
    assert kept == {f"blobs/{blob}": "true", f"snapshots/{commit}/deep/weights": "true", **refs}
    assert os.listdir("home") == ["hub"]


def test_a_large_database_takes_a_row(view):
    with sqlite3.connect("large.db") as database:
        database.execute("create table blobs as select zeroblob(?)", [16 * MIB])
    script = """
    import sqlite3
    with sqlite3.connect("large.db") as database:
        database.execute("insert into blobs values ('new')")
    print(*sqlite3.connect("large.db").execute("select count(*) from blobs").fetchone())
    """
    assert run_in(view, script) == "2" and database.execute("select count(*) from blobs").fetchone() == (1,)


def test_allowed_folders_lose_nothing_and_a_new_one_is_new_to_the_script(monkeypatch):
    for name in ("out/run/best.ckpt", "node/data"):
        Path(name).parent.mkdir(parents=True)
        Path(name).write_text("real")
    monkeypatch.setenv("TMPDIR", os.path.abspath("node"))
    script = """
    import os, shutil
    shutil.move("out/run", "archived")
    os.mkdir("prepared")
    shutil.copy(os.environ["TMPDIR"] + "/data", "prepared")
    print(open("archived/best.ckpt").read())
    """
    with workspace([Path("out").resolve(), Path("prepared").resolve()]) as view:
        assert run_in(view, script) == "real"
    assert Path("out/run/best.ckpt").read_text() == Path("prepared/data").read_text() == "real"
    assert not os.path.lexists("archived")

"""Files that are damaged, or were saved another way."""

import gzip
import json
import sys
from pathlib import Path

import pandas as pd
import pytest
from helpers import FIXTURES
from helpers.processes import run_python

from lightning_memviz import MemvizError, load

CAPTURE = FIXTURES / "version1" / "rank0.memviz.json.gz"
TEXT = gzip.decompress(CAPTURE.read_bytes())


def edited(change, text=TEXT):
    document = json.loads(text)
    change(document)
    return json.dumps(document).encode()


SILENT = {"verbatim": {"sentences": []}}


def with_figures(change):
    return edited(change, gzip.decompress((FIXTURES / "version4_every_kind" / CAPTURE.name).read_bytes()))


def table(document):
    return document["traces"][0]["ledgers"][0]


BAD = {
    "empty": (lambda: b"", "is empty"),
    "cut gzip": (lambda: CAPTURE.read_bytes()[:500], "cut short"),
    "cut text": (lambda: TEXT[:500], "cut short"),
    "a picture": (lambda: b"\x89PNG\r\n\x1a\n" + bytes(100), "not a memviz capture"),
    "other json": (lambda: b'{"loss": [1]}', "not a memviz capture"),
    "newer": (lambda: edited(lambda d: d.update(version=5)), "version 5 is newer"),
    "nested": (lambda: b"[" * 500_000, "nested past the limit"),
    "no traces": (lambda: edited(lambda d: d.pop("traces")), "damaged"),
    "text for a column": (lambda: edited(lambda d: table(d).update(size="big")), "damaged"),
    "cut column": (lambda: edited(lambda d: table(d)["size"].update(base64="AAAAA")), "damaged"),
    "no such layer": (lambda: edited(lambda d: table(d)["layers"].pop()), "damaged"),
    "short column": (lambda: edited(lambda d: table(d)["born"].update(base64="")), "damaged"),
    "freed before allocated": (
        lambda: edited(lambda d: table(d).update(died=table(d)["born"])),
        "damaged",
    ),
    "text in history": (lambda: edited(lambda d: d["history"][0].__setitem__(1, "one")), "damaged"),
    "not a number": (lambda: edited(lambda d: d.update(started=float("nan"))), "damaged"),
    "deep name": (lambda: edited(lambda d: table(d)["layers"].append("a." * 5000)), "damaged"),
    "endless world": (lambda: edited(lambda d: d.update(world_size=10**12)), "damaged"),
    "unknown finding": (lambda: with_figures(lambda d: d["findings"][0].update(details={"new": {}})), "'details'"),
    "no figures": (lambda: with_figures(lambda d: d["findings"][0]["details"]["holder_leak"].clear()), "damaged"),
    "endless figure": (lambda: with_figures(lambda d: d["failures"][0]["allocation"].update(size=10**400)), "damaged"),
    "unknown note": (lambda: with_figures(lambda d: d["setup"]["plan"]["notes"][0].update(kind="")), "damaged"),
    "no sentence": (lambda: with_figures(lambda d: d["findings"][-1].update(details=SILENT, code="leak")), "damaged"),
    "old trace": (lambda: b'{"traceEvents": [{"name": "[memory]", "args": {"Bytes": 8}}]}', "too old"),
    "broken trace": (lambda: b'{"traceEvents": [{"name": "[memory]"}]}', "damaged"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_gets_one_line(cli, name):
    content, reason = BAD[name]
    Path("bad.json.gz").write_bytes(content())
    line = cli("summary", "bad.json.gz", status=2)
    assert "bad.json.gz" in line and reason in line
    with pytest.raises(MemvizError, match=reason):
        load("bad.json.gz")


def test_nothing_there(cli, tmp_path):
    assert "no such file" in cli("summary", "nowhere\n", status=2)
    assert "no memviz capture" in cli("summary", tmp_path, status=2)


def test_a_file_that_unpacks_too_far(cli, monkeypatch):
    monkeypatch.setattr("lightning_memviz.store.files.MAX_UNPACKED_BYTES", 2**22)
    Path("bomb.json.gz").write_bytes(gzip.compress(b"[" + b" " * 2**25))
    assert "limit of 4.0 MiB" in cli("summary", "bomb.json.gz", status=2)


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text,
        lambda text: b"\xef\xbb\xbf" + text,
        lambda text: gzip.compress(b"\xef\xbb\xbf" + text),
        lambda text: text.decode().encode("utf-16"),
        lambda text: json.dumps(json.loads(text), indent=2, sort_keys=True).replace("\n", "\r\n").encode(),
    ],
)
@pytest.mark.parametrize("name", ["rank0.memviz.json", "rank0.memviz.json.gz"])
def test_a_file_saved_another_way_reads_the_same(save, name):
    folder = Path("mes données [1]")
    folder.mkdir()
    (folder / name).write_bytes(save(TEXT))
    pd.testing.assert_frame_equal(load(folder).layers, load(CAPTURE).layers)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
def test_a_file_that_does_not_fit_in_memory():
    Path("big.json.gz").write_bytes(gzip.compress(b'{"traceEvents":[' + b"{}," * 10**7 + b"{}]}", 1))
    script = """
import psutil, resource, sys, lightning_memviz.cli.gates
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**28,) * 2)
sys.exit(lightning_memviz.cli.main(["check", "big.json.gz", "--max-peak", "1GiB"]))
"""
    done = run_python("-c", script, succeeds=False)
    assert done.returncode == 2 and done.stderr.endswith("big.json.gz: there is not enough host memory to read it\n")

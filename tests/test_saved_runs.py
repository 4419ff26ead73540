"""summary, report, compare and check, and what they make of bad input."""

import gzip
import json
import os
import shutil
import subprocess
import sys
from collections import OrderedDict
from pathlib import Path

import pandas as pd
import pytest
import synthetic
from helpers import Lit, Stack, data, findings, fit
from setups import LoRA
from torch import nn

from lightning_memviz import MemvizError, compare, load
from lightning_memviz.cli import main
from lightning_memviz.model.units import parse_size
from lightning_memviz.store import codec

FIXTURES = Path(__file__).with_name("fixtures")
CAPTURE = FIXTURES / "version1" / "rank0.memviz.json.gz"
TEXT = gzip.decompress(CAPTURE.read_bytes())


def adapted(wrap):
    net = Stack()
    for block in net.requires_grad_(False).blocks:
        block.up = LoRA(block.up)
    if wrap:  # as PEFT does
        net = nn.Sequential(OrderedDict(base_model=nn.Sequential(OrderedDict(model=net))))
    return net


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    nets = {"full": Stack(), "checkpointed": Stack(checkpoint="non_reentrant"), "deeper": Stack(5)}
    nets |= {"lora": adapted(False), "peft": adapted(True)}
    return {name: fit(Lit(net), data(32, 64), viz={"dirpath": folder / name}).dirpath for name, net in nets.items()}


@pytest.fixture
def cli(capsys):
    def run(*arguments, status=0):
        capsys.readouterr()
        assert main([str(each) for each in arguments]) == status
        out, err = capsys.readouterr()
        if status == 2:
            assert err.count("\n") == 1
            return err
        return json.loads(out) if "--json" in arguments else out

    return run


def test_version_1_opens_whole():
    """The fixture is two ranks of DDP, of Linear(32, 64), ReLU and Linear(64, 8), with a leak."""
    profile = load(FIXTURES / "version1")
    for table in ("batches", "layers", "timeline", "history", "findings"):
        stored = pd.read_csv(FIXTURES / "version1" / f"{table}.csv.gz", dtype=str, keep_default_na=False)
        now = getattr(profile, table)[list(stored)]
        assert now.astype(object).where(now.notna(), "").astype(str).values.tolist() == stored.values.tolist()
    assert profile.tree(rank=1).find("net.0").categories["parameters"] == (32 * 64 + 64) * 4


def test_the_keys_of_the_current_version_are_fixed():
    """The fixture is a run on the CUDA stand-in. A change to a key needs a new version and a migration."""
    stored = gzip.decompress((FIXTURES / "version2" / CAPTURE.name).read_bytes())
    assert json.loads(stored)["version"] == codec.VERSION
    assert json.loads(gzip.decompress(codec.encode(codec.decode(stored)))) == json.loads(stored)
    assert load(FIXTURES / "version2").tree().find("net.0").categories["parameters"] == 32 * 64 * 4 + 512


def test_summary_reads_as_it_should(cli):
    assert cli("summary", FIXTURES / "version1") == (FIXTURES / "summary.txt").read_text(encoding="utf-8")


def test_summary_as_json(cli, runs):
    found = cli("summary", runs["full"], "--json")
    assert found["peak_bytes"] == sum(found["categories"].values()) == load(runs["full"]).batches.peak_bytes.max()


def test_a_parent_gives_its_newest_run_and_says_so(cli, runs):
    parent = Path(runs["full"]).parent
    assert cli("summary", parent).startswith(f"Reading the newest run, {runs['peft']}\n")
    assert load(parent).source == runs["peft"]
    assert cli("summary", parent, "--json")["peak_bytes"] == load(runs["peft"]).peak_bytes


def test_all_files_can_be_made_again_from_the_capture(cli, runs):
    Path("copy").mkdir()
    shutil.copy(Path(runs["full"], CAPTURE.name), "copy")
    cli("report", "copy")
    for file in Path(runs["full"]).glob("[!.]*"):
        assert Path("copy", file.name).read_bytes() == file.read_bytes()
    assert cli("report", CAPTURE, "-o", "é page.html", "--json") == {"report": str(Path("é page.html").absolute())}
    assert "not overwrite" in cli("report", "copy", "-o", Path("copy", CAPTURE.name), status=2)


def test_compare_explains_checkpointing(cli, runs):
    table = compare(runs["full"], load(runs["checkpointed"]))
    assert table.delta_bytes.sum() == load(runs["checkpointed"]).peak_bytes - load(runs["full"]).peak_bytes
    assert table.groupby("category").delta_bytes.sum().idxmin() == "activations"
    assert table.set_index(["layer", "category"]).delta_bytes["net.blocks.1.up", "activations"] == -16 * 32 * 256 * 4
    text = cli("compare", runs["full"], runs["checkpointed"])
    assert "The peak fell" in text and "net.blocks.*.up    activations" in text
    assert ("moved to another phase" in text) == table.attrs["peak_moved"]
    assert table.attrs["peak_moved"] == (table.attrs["a"]["peak_phase"] != table.attrs["b"]["peak_phase"])


@pytest.mark.parametrize("name", ["lora", "peft"])
def test_compare_lines_up_adapters(runs, name):
    for sign, pair in ((1, (runs["full"], runs[name])), (-1, (runs[name], runs["full"]))):
        delta = sign * compare(*pair).set_index(["layer", "category"]).delta_bytes
        adapter, weights = (64 * 4 + 4 * 256) * 4, (64 * 256 + 256) * 4
        assert delta["net.blocks.2.up", "parameters"] == adapter
        assert delta["net.blocks.2.up", "optimizer"] == 2 * (adapter - weights)
        assert delta["net.blocks.2.down", "parameters"] == 0


def test_compare_keeps_a_new_layer_apart(runs):
    rows = compare(runs["full"], runs["deeper"]).query("category == 'parameters' and delta_bytes != 0")
    assert set(rows.layer) == {"net.blocks.4.up", "net.blocks.4.down"}


def test_check_against_a_budget(cli, runs):
    peak = load(runs["full"]).peak_bytes
    assert cli("check", runs["full"], "--max-peak", peak).startswith("OK")
    assert "net.blocks." in cli("check", runs["full"], "--max-peak", peak - 1, status=1)
    assert cli("check", runs["full"], "--max-peak", "1 MiB", "--json", status=1)["ok"] is False


def test_check_keeps_its_status_when_its_output_is_a_closed_pipe():
    read, write = os.pipe()
    os.close(read)
    command = [sys.executable, "-m", "lightning_memviz", "check", CAPTURE, "--max-peak"]
    assert [subprocess.run([*command, limit], stdout=write).returncode for limit in ("1KiB", "1GiB")] == [1, 0]
    os.close(write)


def test_check_against_a_baseline(cli, runs):
    assert "net.blocks.4.up" in cli("check", runs["deeper"], "--baseline", runs["full"], "--tolerance", "2%", status=1)
    cli("check", runs["deeper"], "--baseline", runs["full"], "--tolerance", "30%")
    cli("check", runs["deeper"], "--baseline", runs["full"], "--tolerance", "5MiB")
    cli("check", runs["full"], "--baseline", runs["full"])


def test_check_never_passes_what_it_could_not_measure(cli):
    from test_diagnoses import Failing

    assert "no measured peak" in cli("check", fit(viz={"trace_steps": 0}).dirpath, "--max-peak", "1GB", status=2)
    with pytest.raises(RuntimeError):
        fit(Failing("forward", 3), viz={"dirpath": "oom"})
    assert "ran out of memory" in cli("check", "oom", "--max-peak", "1GB", status=1)


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("40GB", 40 * 10**9),
        ("40 GiB", 40 * 2**30),
        ("1.5g", 3 * 2**29),
        (" 512mb ", 512 * 10**6),
        ("100", 100),
        ("8Gi", 2**33),
    ],
)
def test_sizes_as_people_type_them(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize(
    "arguments",
    [
        [],
        ["explain"],
        ["check", CAPTURE],
        ["check", CAPTURE, "--max-peak", "lots"],
        ["check", CAPTURE, "--max-peak", "1,5GB"],
        ["check", CAPTURE, "--max-peak", "1GB", "--tolerance", "2%"],
        ["check", CAPTURE, "--baseline", CAPTURE, "--tolerance", "0.02"],
        ["forecast", CAPTURE, CAPTURE],
    ],
)
def test_bad_arguments(cli, arguments):
    assert cli(*arguments, status=2).startswith("lightning-memviz: ")


@pytest.mark.parametrize("command", ["summary", "report", "compare", "forecast", "check"])
def test_help_has_examples(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    assert f"examples:\n  lightning-memviz {command} " in capsys.readouterr().out


def edited(change):
    document = json.loads(TEXT)
    change(document)
    return json.dumps(document).encode()


def table(document):
    return document["traces"][0]["ledgers"][0]


BAD = {
    "empty": (lambda: b"", "is empty"),
    "cut gzip": (lambda: CAPTURE.read_bytes()[:500], "cut short"),
    "cut text": (lambda: TEXT[:500], "cut short"),
    "a picture": (lambda: b"\x89PNG\r\n\x1a\n" + bytes(100), "not a memviz capture"),
    "other json": (lambda: b'{"loss": [1]}', "not a memviz capture"),
    "newer": (lambda: edited(lambda d: d.update(version=3)), "version 3 is newer"),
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


def test_ranks_of_different_runs(cli, runs):
    shutil.copytree(FIXTURES / "version1", "mixed")
    shutil.copy(Path(runs["full"], CAPTURE.name), "mixed")
    assert "different runs" in cli("summary", "mixed", status=2)


def test_one_damaged_rank_is_named_and_the_rest_load(cli):
    synthetic.write_job(synthetic.one_rank(8, "one"), 4, "job")
    Path("job/rank2.memviz.json.gz").write_bytes(b"\x1f\x8bcut")
    Path("job/rank3.memviz.json.gz").unlink()
    profile = load("job")
    assert set(profile.batches["rank"]) == {0, 1}
    assert [each.rank for each in findings(profile, "not_measured")] == [2, 3]
    assert "rank2.memviz.json.gz" in cli("summary", "job")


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


def test_a_large_jobs_csv_says_what_it_leaves_out(cli, monkeypatch):
    synthetic.write_job(synthetic.one_rank(8, "one"), 9, "job")
    monkeypatch.setattr("lightning_memviz.report.outputs.MAX_CSV_BLOCKS", 500)
    cli("report", "job")
    assert 3 in set(pd.read_csv("job/layers.csv")["rank"]) < set(pd.read_csv("job/batches.csv")["rank"])
    assert "of the 27 traced batches" in Path("job/memory.log").read_text(encoding="utf-8")


def test_a_large_table_is_the_same_in_less_memory(monkeypatch):
    plain = load(CAPTURE).layers
    monkeypatch.setattr("lightning_memviz.analysis.tables._PLAIN_TEXT_ROWS", 1)
    compact = load(CAPTURE).layers
    assert compact.layer.dtype == "category" and compact.to_csv() == plain.to_csv()

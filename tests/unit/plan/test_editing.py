"""Changes are written into a script and a command as a user would write them."""

import subprocess
from pathlib import Path

import pytest

from lightning_memviz.model.code import Arguments, Launch, Setting, Statements, Variable, can_be_applied
from lightning_memviz.model.script import Flag, Script, Site
from lightning_memviz.plan.fix import editing


def edited(source, *pieces):
    Path("job.py").write_bytes(source)
    return editing.apply(pieces, ["python", "job.py"]).files["job.py"]


def at(line, column=0, name=""):
    return Site("job.py", line, column, name)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("x = Load()", "x = Load(batch_size=2)"),
        ("x = Load(data)", "x = Load(data, batch_size=2)"),
        ("x = Load(data, 8, True)", "x = Load(data, 2, True)"),
        ("x = Load(data, batch_size=4 * n)  # big", "x = Load(data, batch_size=2)  # big"),
        ("x = Load(\n    data,  # all\n)", "x = Load(\n    data, batch_size=2,  # all\n)"),
        ("x = Load((a + b))", "x = Load((a + b), batch_size=2)"),
        ("x = Load('é').first()", "x = Load('é', batch_size=2).first()"),
        ("x = Load(a for a in b)", "x = Load((a for a in b), batch_size=2)"),
        ("x = Load(data, **options)", "x = Load(data, **{**options, 'batch_size': 2})"),
        ("x = Load(*both)", "x = Load(*both, batch_size=2)"),
    ],
)
def test_an_argument_replaces_the_old_one_or_is_added(before, after):
    assert edited(before.encode(), Arguments(at(1, 4, "Load"), {"batch_size": "2"})) == after.encode()


@pytest.mark.parametrize(
    ("before", "site", "position", "after"),
    [
        ('"""Doc."""\nfrom __future__ import annotations\nx\n', at(0), "top", "annotations\nnew\nx\n"),
        ("if a:\n\tstep(\n\t)  # now\nrest\n", at(2, 1), "after", "\t)  # now\n\tnew\nrest\n"),
        ("if a: step()\nrest\n", at(1, 6), "after", "if a: step(); new\nrest\n"),
        ("def f():\n  a\n  return b\n", at(1), "at the end", "  a\n  new\n  return b\n"),
        ("if a:\n  m = DDP(\n    m)\n", at(2, 2), "instead", "if a:\n  new\n"),
    ],
)
def test_statements_go_to_their_place(before, site, position, after):
    assert edited(before.encode(), Statements(site, position, "", "new")).decode().endswith(after)


@pytest.mark.parametrize(
    "source",
    [b"# coding: latin-1\r\n# \xe9\r\nstep()\r\n", b"\xef\xbb\xbf#\n# \xc3\xa9\nstep()\n", b"#\n#\x0c\nstep()"],
    ids=["latin-1 and CRLF", "a byte order mark", "a form feed and no last line end"],
)
def test_the_patch_gives_the_planned_file_and_keeps_how_it_was_saved(source):
    Path("job.py").write_bytes(source)
    result = editing.apply([Statements(at(3), "after", "", "new()")], [])
    line_end = b"\r\n" if b"\r\n" in source else b"\n"
    assert result.files["job.py"] == source.replace(b"step()", b"step()" + line_end + b"new()")
    subprocess.run(["patch", "-p0", "--binary"], input=result.patch(), check=True)
    assert Path("job.py").read_bytes() == result.files["job.py"]


def test_the_patch_reaches_a_file_outside_the_working_folder(tmp_path, monkeypatch):
    file = tmp_path / "my code" / "job.py"
    file.parent.mkdir()
    file.write_text("step()\n")
    (tmp_path / "runs").mkdir()
    monkeypatch.chdir(tmp_path / "runs")
    result = editing.apply([Statements(Site(str(file), 1), "after", "", "new()")], [])
    subprocess.run(["patch", "-p0", "-d", result.folder()], input=result.patch(), check=True)
    assert file.read_text() == "step()\nnew()\n"


SIZE = Setting(Flag("--size"), "2")
SWITCH = Setting(Flag("--save", takes_a_value=False))


@pytest.mark.parametrize(
    ("before", "piece", "after"),
    [
        ("python a.py --size 8 --x", SIZE, "python a.py --size 2 --x"),
        ("python a.py --size=8", SIZE, "python a.py --size=2"),
        ("python a.py --sizes 8", SIZE, "python a.py --sizes 8 --size 2"),
        ("python a.py --save False", SWITCH, "python a.py --save"),
        ("yolo train batch=16", Setting(Flag("batch="), "4"), "yolo train batch=4"),
        ("trl sft", Variable("A", "b"), "env A=b trl sft"),
        ("torchrun --nproc_per_node=2 a.py", Launch(1, 4), "torchrun --nproc_per_node=4 a.py"),
    ],
)
def test_a_flag_is_changed_where_it_stands(before, piece, after):
    assert editing.apply([piece], before.split()).command == after.split()


def test_a_flag_in_a_shell_script_is_changed_there():
    Path("go.sh").write_text("# --size 1 is slow\npython a.py \\\n  --size $SIZE \\\n  --x\n")
    result = editing.apply([SIZE], ["bash", "go.sh"])
    assert result.command == ["bash", "go.sh"]
    assert list(result.files.values()) == [b"# --size 1 is slow\npython a.py \\\n  --size 2 \\\n  --x\n"]


def test_layers_are_named_as_the_script_can_reach_them():
    script = Script(built=Site(name="net"))
    assert script.layers(["blocks.0", "blocks.1"]) == "list(net.blocks.children())[:2]"
    assert script.layers(["a.1", "b.0"]) == "[net.get_submodule('a.1'), *list(net.b.children())[:1]]"
    assert Script(layer_paths={"maker": "self.g"}).layer("maker.head") == "self.g.head"


def test_code_for_a_file_that_the_job_has_made_is_only_advice():
    """A launch script may copy the source to the run's folder. In a plan, that copy never reaches the disk."""
    code = [Statements(at(1), "after", "", "new()")]
    assert not can_be_applied(code)
    Path("job.py").write_text("step()\n")
    assert can_be_applied(code)

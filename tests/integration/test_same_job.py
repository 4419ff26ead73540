"""Each script in `ordinary_jobs` does the same with us as without. To add a case, add a script to that folder."""

import json
from pathlib import Path

import pytest
from helpers import TESTS

from lightning_memviz.attach import settings

SCRIPTS = sorted(TESTS.glob("ordinary_jobs/[!_]*.py"))
QUICK = ("step_in_a_function", "lightning_config_and_threads")
OPTIONS = {"trace_steps": 3, "trace_every_n_steps": None, "log_every_n_steps": None, "verbose": True}


def under_run(report, **options):
    """The variable by which a process that calls `attach_as_asked` takes itself to be under `run`."""
    given = settings.Settings({**OPTIONS, "dirpath": report, **options}, report, "", 0)
    return {settings.VARIABLE: given.environment()[settings.VARIABLE]}


def outcome(python, script, folder, env):
    folder.mkdir()
    result = folder.with_suffix(".json")
    done = python(TESTS / "helpers/jobs/observed.py", script, result, cwd=folder, env=env, succeeds=None, timeout=25)
    files = {file.relative_to(folder): file.read_bytes() for file in folder.rglob("*") if file.is_file()}
    found = {"status": done.returncode, "stdout": done.stdout, "files": files, **json.loads(result.read_text())}
    return found, done.stderr


@pytest.mark.parametrize(
    "script",
    [pytest.param(each, id=each.stem, marks=[] if each.stem in QUICK else pytest.mark.slow) for each in SCRIPTS],
)
def test_weights_output_files_status_peak_and_threads_are_the_same(script, device, request, tmp_path):
    python = request.getfixturevalue("python" if device.type == "cuda" else "with_oracle")
    report = str(tmp_path / "report")
    env = {**under_run(report), "MEASURED_INTO": report}

    alone, errors_alone = outcome(python, script, tmp_path / "alone", {})
    measured, errors = outcome(python, script, tmp_path / "measured", env)

    assert alone["peak"] > 0 and ("Traceback" not in errors_alone or "fails" in script.stem), errors_alone
    assert measured == alone, errors
    assert "lightning_memviz/" not in errors.partition("Traceback")[2]
    assert Path(report, "report.html").exists()

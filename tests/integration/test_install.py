"""Installed outside the checkout, the package does its main job. Building it needs PyPI and npm."""

import shutil
import subprocess
from pathlib import Path

import pytest
from helpers import CHECKOUT
from helpers.processes import run_python

MAIN_JOB = """
import sys
sys.path.insert(0, "site")
from importlib import metadata
import lightning_memviz
assert "site/lightning_memviz" in lightning_memviz.__file__
(installed,) = metadata.distributions(path=["site"])
assert {point.group for point in installed.entry_points} == {"console_scripts", "tensorboard_plugins"}
from helpers.training import fit
fit(viz={"verbose": True})
"""


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.slow
def test_installed(source, python, tmp_path):
    listed = subprocess.run(
        ["git", "ls-files", "-co", "--exclude-standard"], cwd=CHECKOUT, capture_output=True, text=True
    )
    if listed.returncode:
        pytest.skip("not a git checkout")
    for name in listed.stdout.splitlines():
        if (CHECKOUT / name).is_file():
            Path("clone", name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, Path("clone", name))
    if source == "wheel":
        run_python("-m", "build", "clone", "--outdir", "dist")  # by way of the sdist
        (requirement,) = Path("dist").glob("*.whl")
    else:
        git = ["git", "-C", "clone", "-c", "user.name=test", "-c", "user.email=test@example.com"]
        for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "all"]):
            subprocess.run([*git, *command], check=True)
        requirement = f"git+{(tmp_path / 'clone').as_uri()}"
    run_python("-m", "pip", "install", "--no-deps", "--target", "site", requirement)

    assert "lightning_memviz: peak" in python("-c", MAIN_JOB).stderr
    package = Path("site/lightning_memviz")
    assert (package / "report/static/echarts/echarts.min.js").read_text(encoding="utf-8") in Path(
        "memviz/report.html"
    ).read_text(encoding="utf-8")
    for name in (
        "py.typed",
        "loggers/tensorboard_tab.js",
        "report/static/echarts/LICENSE",
        "report/static/echarts/NOTICE",
    ):
        assert (package / name).exists()

"""Pickles that hold our objects. Those in the fixture were made with release 0.1.0."""

import gzip
import io
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import Lit, data, trainer
from lightning.pytorch import Callback

import lightning_memviz
from lightning_memviz import MemoryVizCallback, load

FIXTURES = Path(__file__).with_name("fixtures")


def path_of(name):
    return FIXTURES / "pickles_0.1.0" / f"{name}.pickle.gz"


def old(name):
    return pickle.loads(gzip.decompress(path_of(name).read_bytes()))


def test_an_old_callback_keeps_its_arguments():
    for callback in (old("callback"), pickle.loads(pickle.dumps(old("callback")))):
        trainer(callback).fit(Lit(), data(batches=8))
        assert Path(callback.dirpath).name.startswith("out")
        assert (list(callback.profile.batches.step), list(callback.profile.history.step)) == ([0, 1, 5], [6])


def test_the_names_in_torch_loads_advice_for_an_old_callback_exist():
    classes = lightning_memviz.run.options.Options, lightning_memviz.run.handoff.Handoff
    assert [f"{each.__module__}.{each.__name__}" for each in classes] == [
        "lightning_memviz.run.options.Options",
        "lightning_memviz.run.handoff.Handoff",
    ]


def test_an_old_module_with_our_hooks_runs():
    module, x = old("module"), torch.ones(2, 32)
    assert module._forward_hooks and torch.equal(module(x), x @ module.weight.T + module.bias)
    assert pickle.loads(pickle.dumps(module))._forward_hooks


def test_an_old_profile_and_its_tree():
    profile, expected = old("profile"), load(FIXTURES / "version1")
    for table in ("batches", "layers", "timeline", "history", "findings"):
        pd.testing.assert_frame_equal(getattr(profile, table), getattr(expected, table))
    assert profile.summary() == expected.summary() and profile.to_html() == expected.to_html()
    assert old("tree").to_json() == profile.tree().to_json() == expected.tree().to_json()


@pytest.mark.skipif(np.__version__ < "2", reason="it holds arrays of NumPy 2")
def test_an_old_forecast():
    assert [old("forecast").peak_bytes(size) for size in (64, 1000)] == [123_804, 1_441_692]  # as that release said


def test_an_old_profiler():
    with old("profiler") as profiler:
        for _ in range(3):
            profiler.step()
    assert list(profiler.profile.batches.step) == [0, 1]


@pytest.mark.parametrize("name", ["callback", "module", "profile"])
def test_an_old_pickle_loads_before_the_package_is_imported(python, name):
    python("-c", f"import gzip, pickle; pickle.load(gzip.open({str(path_of(name))!r}))")


def test_allowing_the_public_class_is_enough_for_torch_load(tmp_path):
    class Saving(Callback):
        def on_train_batch_start(self, *args):
            torch.save(callback, saved := io.BytesIO())
            copies.append(saved.getvalue())

    callback, copies = MemoryVizCallback(tmp_path / "out", np.int64(2), verbose=False), []
    trainer(callback, Saving()).fit(Lit(), data())
    with torch.serialization.safe_globals([MemoryVizCallback]):
        copy = torch.load(io.BytesIO(copies[0]), weights_only=True)
    trainer(copy).fit(Lit(), data())
    assert (copy.dirpath, len(copy.profile.batches)) == (str(tmp_path / "out-1"), 2)

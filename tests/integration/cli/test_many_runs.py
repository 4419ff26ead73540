"""Sweeps, libraries that drive the Trainer, and comparisons that could mislead."""

import copy
import gc
import json
import os
from pathlib import Path

import peft
import pytest
import transformers
from helpers.faults import Failing
from helpers.training import Lit, data, fit, mlp, trainer

from lightning_memviz import MemoryVizCallback, compare, load
from lightning_memviz.cli import main
from lightning_memviz.model.units import format_size


def test_every_run_of_a_sweep_is_listed_and_checked(capsys):
    peaks = [fit(Lit(mlp(32, width)), viz={"dirpath": f"sweep/{width}"}).profile.peak_bytes for width in (4096, 64)]
    assert main(["summary", "sweep", "--all"]) == 0
    assert capsys.readouterr().out.split() == f"{format_size(peaks[0])} 4096 {format_size(peaks[1])} 64".split()
    limit = ["--max-peak", str(peaks[1])]
    assert main(["check", "sweep", *limit]) == 0
    capsys.readouterr()
    assert main(["check", "sweep", "--all", *limit, "--json"]) == 1
    assert [run["ok"] for run in json.loads(capsys.readouterr().out)["runs"]] == [False, True]
    assert main(["check", "sweep", "--all", "--baseline", "sweep/4096"]) == 0

    Path("sweep/a/b/c/d/e/killed").mkdir(parents=True)
    Path("sweep/a/b/c/d/e/killed/.memviz-run").write_text("a run that saved nothing")
    assert main(["check", "sweep", "--all", "--max-peak", "1GiB"]) == 2
    Path("sweep/4096/rank0.memviz.json.gz").write_bytes(b"damaged")
    assert main(["check", "sweep", "--all", *limit]) == 2
    assert "UNKNOWN" in capsys.readouterr().out
    with pytest.raises(RuntimeError):
        fit(Failing("forward", 1), viz={"dirpath": "sweep/failed"})
    assert main(["check", "sweep", "--all", "--max-peak", "1GiB"]) == 1
    assert "failed (ran out of memory)" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("stages", "traced"), [("fit", {"train", "validate"}), (["train"], {"train"}), (("validate",), {"validate"})]
)
def test_only_the_chosen_stages_are_measured(stages, traced, capsys):
    callback, model = MemoryVizCallback(stages=stages), Lit()
    trainer(callback, num_sanity_val_steps=2).fit(model, data(), data())
    for _ in range(2):
        trainer(callback).predict(model, data())
    assert set(callback.profile.batches.stage) == traced and os.listdir() == ["memviz"]
    assert capsys.readouterr().err.count("lightning_memviz: peak") == 1


@pytest.mark.parametrize(("stages", "error"), [("training", ValueError), ([], ValueError), (3, TypeError)])
def test_bad_stages(stages, error):
    with pytest.raises(error, match="stages must be"):
        MemoryVizCallback(stages=stages)


def test_a_callback_that_was_copied_has_its_copys_result():
    callback = MemoryVizCallback(verbose=False)
    trainer(copy.deepcopy(copy.deepcopy(callback))).fit(Lit(), data())
    gc.collect()
    assert callback.profile.peak_bytes == load("memviz").peak_bytes and callback.dirpath == os.path.abspath("memviz")
    assert copy.deepcopy(callback).profile.batches.empty


class Language(Lit):
    def __init__(self, with_lora):
        super().__init__()
        del self.net
        sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=5000, **sizes))
        self.model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM")) if with_lora else model

    def loss(self, batch):
        return self.model(batch[0], labels=batch[0]).loss


def test_lora_is_compared_layer_by_layer():
    full, lora = (fit(Language(with_lora), data(16, tokens=5000)).profile for with_lora in (False, True))
    for table in (compare(full, lora), compare(lora, full)):
        assert set(table.layer) <= set(full.layers.layer) | {"model", "model.model"}
        weights = table.query("category == 'parameters'").set_index("layer").delta_bytes.abs()
        adapted = {f"model.model.layers.{n}.self_attn.{kind}_proj": 2 * 8 * 64 * 4 for n in (0, 1) for kind in "qv"}
        assert weights[weights > 0].to_dict() == adapted


def test_a_teacher_is_new_and_no_wrapper():
    with_teacher = Lit()
    with_teacher.teacher = Lit().requires_grad_(False)
    changed = compare(fit().profile, fit(with_teacher).profile).query("delta_bytes != 0")
    assert set(changed.layer) == {"teacher.net.0", "teacher.net.2"}


def test_a_run_that_failed_has_not_improved(capsys):
    good = fit(Failing("forward", 9), data(batch_size=64)).dirpath
    with pytest.raises(RuntimeError):
        fit(Failing("forward", 0), precision="bf16-mixed", viz={"dirpath": "failed"})
    own_report = Path("failed/report.html").read_bytes()
    capsys.readouterr()
    assert main(["compare", good, "failed", "-o", "failed"]) == 0
    for text in (capsys.readouterr().out, Path("failed/comparison.html").read_text(encoding="utf-8")):
        assert "The second run ran out of memory" in text and "The peak fell" not in text
        assert all(part in text for part in ("batch shapes", "[64, 32]", "[16, 32]", "32-true", "bf16-mixed"))
    assert main(["compare", good, "failed", "-o", "failed/report.html"]) == 2
    assert main(["report", good, "-o", "failed"]) == 2
    assert Path("failed/report.html").read_bytes() == own_report

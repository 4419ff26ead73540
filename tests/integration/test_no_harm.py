"""The run is the same with the callback as without it, whatever goes wrong on our side."""

import copy
import errno
import gc
import os
import pickle
import runpy
import warnings
import weakref
from pathlib import Path

import pytest
import torch
from helpers.profiles import findings, held
from helpers.training import Lit, Stack, data, fit, mlp, no_trace_of_us, trainer
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import StochasticWeightAveraging
from lightning.pytorch.profilers import PyTorchProfiler
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.optim.swa_utils import AveragedModel
from torch.utils.data import DataLoader

from lightning_memviz import MemoryProfiler, MemoryVizCallback, load
from lightning_memviz.model import retention


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.dropout, self.act = nn.Linear(32, 32), nn.Dropout(0.3), nn.ReLU(inplace=True)

    def forward(self, x):
        y = self.dropout(self.linear(x))
        y += x
        return self.act(y)


class Functional(Lit):
    def loss(self, batch):
        slope = torch.func.grad(lambda x: self.net(x).sum())(batch[0])
        return slope.square().mean() + super().loss(batch)


class DoubleBackward(Lit):
    def loss(self, batch):
        x = batch[0].requires_grad_()
        (slope,) = torch.autograd.grad(self.net(x).tanh().sum(), x, create_graph=True)
        return slope.square().mean()


class Packing(Lit):
    """Keeps a graph too, which a search would have to unpack to look into."""

    calls = 0

    def loss(self, batch):
        def unpack(packed):
            self.calls += 1
            return packed.float()

        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.bfloat16, unpack):
            self.kept = self.net(batch[0])
            return super().loss(batch)


class Averaging(Callback):
    def on_fit_start(self, trainer, module):
        self.average = AveragedModel(module.net)

    def on_train_batch_end(self, trainer, module, *args):
        self.average.update_parameters(module.net)


def outcome(make, *callbacks, **options):
    torch.manual_seed(0)
    model = make()
    trainer(*callbacks, **options).fit(model, data(batches=14), data())
    return [*model.state_dict().values(), torch.get_rng_state(), torch.tensor(getattr(model, "calls", 0))]


def same(a, b):
    return len(a) == len(b) and all(map(torch.equal, a, b))


@pytest.mark.parametrize(
    "make", [lambda: Lit(nn.Sequential(Residual(), Residual())), Functional, DoubleBackward, Packing]
)
def test_weights_and_random_state_are_bit_identical(make):
    callback = MemoryVizCallback(verbose=False)
    options = {"limit_val_batches": 0 if make in (Functional, DoubleBackward) else 2}
    assert same(outcome(make, **options), outcome(make, callback, **options))
    assert callback.profile.peak_bytes > 0


@pytest.mark.parametrize("other", [Averaging, lambda: StochasticWeightAveraging(0.01, 1, device="cpu")])
def test_weight_averaging(other):
    callback = MemoryVizCallback(verbose=False, trace_every_n_steps=10)
    assert same(outcome(Lit, other(), max_epochs=2), outcome(Lit, other(), callback, max_epochs=2))
    assert held(callback.profile, category="retained") >= held(callback.profile, category="parameters")


def test_no_unpack_hook_runs_where_torch_hides_saved_tensors(monkeypatch):
    """Older torch is like that. Newer torch is made to look so: a fake."""
    monkeypatch.setattr(torch._C._autograd, "SavedTensor", object)
    options = {"limit_val_batches": 0}
    assert same(outcome(Packing, **options), outcome(Packing, MemoryVizCallback(verbose=False), **options))


def test_tensors_die_at_the_same_moment():
    def story(*callbacks):
        events = []

        class Told(Lit):
            def training_step(self, batch):
                weakref.finalize(batch[0].untyped_storage(), events.append, "batch")
                hidden = batch[0]
                for index, layer in enumerate(self.net):
                    events.append(f"run {index}")
                    hidden = layer(hidden)
                    weakref.finalize(hidden.untyped_storage(), events.append, f"output {index}")
                return hidden.square().mean()

            def on_before_optimizer_step(self, optimizer):
                events.append("update")
                weakref.finalize(self.net[0].weight.grad.untyped_storage(), events.append, "gradient")

            def on_train_batch_end(self, *args):
                events.append("end")

        gc.disable()
        try:
            trainer(*callbacks).fit(Told(), data(batches=14))
            return list(events)
        finally:
            gc.enable()

    assert story() == story(MemoryVizCallback(verbose=False))


def test_a_copy_made_in_mid_batch_carries_nothing_of_ours():
    copies = []

    class Copying(Lit):
        def training_step(self, batch):
            copies.extend([pickle.dumps(self.net), pickle.dumps(copy.deepcopy(self.net))])
            return self.loss(batch)

    fit(Copying())
    assert not any(b"memviz" in each for each in copies)


def test_a_partly_compiled_models_copy_has_no_hooks():
    copies = []

    class Copying(Lit):
        def training_step(self, batch):
            copies.extend([pickle.loads(pickle.dumps(self.net[0])), copy.deepcopy(self.net[0])])
            return self.loss(batch)

    model = Copying(nn.Sequential(nn.Linear(32, 32), torch.compile(nn.Linear(32, 8), backend="eager")))
    fit(model)
    x = torch.randn(2, 32)
    assert all(torch.equal(each(x), nn.functional.linear(x, each.weight, each.bias)) for each in copies)
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in [*model.modules(), *copies])


def wrapped(counter):
    net = Stack(12, 32, 64)
    net.blocks = nn.ModuleList(torch.compile(block, backend=counter, fullgraph=True) for block in net.blocks)
    return Lit(net)


def in_place(counter):
    model = Lit(Stack(12, 32, 64))
    for block in model.net.blocks:
        block.compile(backend=counter, fullgraph=True)
    return model


def forward_only(counter):
    model = Lit(Stack(2, 32, 64))
    model.net.forward = torch.compile(model.net.forward, backend=counter, fullgraph=True)
    return model


class Manual(Lit):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        self.manual_backward(self.loss(batch))
        self.optimizers().step()
        self.optimizers().zero_grad()


@pytest.mark.parametrize(
    ("make", "marked"),
    [
        (wrapped, {f"net.blocks.{index}" for index in range(12)}),
        (in_place, {f"net.blocks.{index}" for index in range(12)}),
        (forward_only, {"net"}),
        (lambda counter: torch.compile(Lit(), backend=counter), {""}),
        (lambda counter: torch.compile(Manual(), backend=counter), {""}),
    ],
)
@pytest.mark.slow
def test_compiled_code_is_not_compiled_again(make, marked, recwarn):
    def graphs(*callbacks):
        torch.compiler.reset()
        counter = CompileCounter()
        trainer(*callbacks).fit(make(counter), data(batches=7))
        return counter.frame_count

    callback = MemoryVizCallback(verbose=False, trace_every_n_steps=5)
    assert graphs(callback) == graphs() > 0
    rows = callback.profile.layers.query("category == 'activations'")
    inside = [any(not name or f"{layer}.".startswith(f"{name}.") for name in marked) for layer in rows.layer]
    assert list(rows.compiled) == inside and any(inside)
    assert not [each for each in recwarn if "lightning_memviz" in str(each.message)]


def test_a_compiled_function_that_calls_modules_is_compiled_once():
    torch.compiler.reset()
    counter, model = CompileCounter(), Lit()
    hidden = torch.compile(lambda x: model.net(x).square().mean(), backend=counter, fullgraph=True)
    model.loss = lambda batch: hidden(batch[0])
    assert fit(model, data(batches=7), viz={"trace_every_n_steps": 5}).profile.peak_bytes > 0
    assert counter.frame_count == 1


def stepped_aside(profile, reason):
    assert profile.batches.peak_bytes.isna().all() and profile.layers.at_peak_bytes.isna().all()
    assert profile.timeline.empty
    assert held(profile, category="parameters") == held(profile, category="gradients") == (32 * 64 + 64 * 8 + 72) * 4
    assert reason in findings(profile, "not_measured")[0].message
    assert "not measured" in profile.summary() and "not measured" in profile.to_html()


def test_lightnings_profiler_is_whole():
    profiler = PyTorchProfiler(dirpath=".", filename="theirs")
    profile = fit(loader=data(batches=8), profiler=profiler).profile
    stepped_aside(profile, "PyTorchProfiler")
    assert sum(event.name == "aten::addmm" for event in profiler.function_events) == 2 * 3  # its three active steps


@pytest.mark.parametrize("schedule", [None, torch.profiler.schedule(wait=1, warmup=1, active=2, repeat=1)])
def test_the_users_profiler_is_whole(schedule):
    def products(*callbacks):
        class Stepping(Callback):
            def on_train_batch_end(self, *args):
                theirs.step()

        with torch.profiler.profile(schedule=schedule) as theirs:
            trainer(Stepping(), *callbacks).fit(Lit(), data())
        return sum(event.name == "aten::addmm" for event in theirs.events())

    callback = MemoryVizCallback(verbose=False)
    assert products(callback) == products() > 0
    stepped_aside(callback.profile, "another profiler")


def test_a_profiler_that_has_stopped_is_no_obstacle():
    theirs = torch.profiler.profile()
    theirs.start()
    theirs.stop()
    assert fit().profile.batches.peak_bytes.notna().all()


@pytest.mark.parametrize("stop_at", [0, 1])
@pytest.mark.slow
def test_a_profiler_started_in_mid_batch(python, stop_at):
    """In its own process, as torch may not survive a mistake here."""
    script = f"""
import torch
from helpers.training import *
theirs = torch.profiler.profile()
class Profiling(Lit):
    def training_step(self, batch, batch_idx):
        if batch_idx == 0:
            theirs.start()
        loss = self.loss(batch)
        if batch_idx == {stop_at}:
            theirs.stop()
        return loss
profile = fit(Profiling()).profile
print(sum(event.name == "aten::addmm" for event in theirs.events()), list(profile.batches.peak_bytes.isna()))
"""
    assert python("-c", script).stdout.strip() == f"{2 + 2 * stop_at} {[True, bool(stop_at), False]}"


def ours(caught):
    return [str(each.message) for each in caught if "lightning_memviz" in str(each.message)]


@pytest.mark.parametrize("name", ["_prepare_profiler", "_disable_profiler", "_get_sequence_nr"])
def test_a_missing_private_call_leaves_the_tensor_scan(name, monkeypatch, recwarn):
    monkeypatch.delattr(torch._C._autograd, name)
    stepped_aside(fit().profile, "2.5 to 2.16 are supported")
    assert len(ours(recwarn)) == 1 and no_trace_of_us()


def test_a_device_that_reports_no_events_is_not_measured(monkeypatch):
    """A fake, as there is no Mac here: the scan and the counters are told that the job is on `mps`."""
    monkeypatch.setattr("lightning_memviz.capture.scan.result.HOST", "mps:0")
    monkeypatch.setattr("lightning_memviz.frameworks.lightning.adapter.LightningAdapter.device", torch.device("mps:0"))
    for name, size in (("current_allocated", 2**20), ("driver_allocated", 2**21), ("recommended_max", 2**30)):
        monkeypatch.setattr(torch.mps, f"{name}_memory", lambda size=size: size)
    profile = fit(log_every_n_steps=1).profile
    stepped_aside(profile, "the allocator of mps:0 reports no events")
    assert len(profile.findings) == 1 and set(profile.history.reserved_bytes) == {2**21}


def test_a_batch_with_too_many_events_is_given_up_and_later_ones_are_traced(monkeypatch):
    class LongAtFirst(Lit):
        def training_step(self, batch, batch_idx):
            for _ in range(1000 * (batch_idx == 0)):
                batch[0].neg()
            return self.loss(batch)

    monkeypatch.setattr("lightning_memviz.capture.sources.base.MAX_EVENTS", 1000)
    profile = fit(LongAtFirst()).profile
    assert list(profile.batches.peak_bytes.isna()) == [True, False, False]
    assert "limit of 1,000 events" in findings(profile, "not_measured")[0].message


def broken(*args, **kwargs):
    raise ZeroDivisionError("a bug of ours")


FAULTS = [
    "lightning_memviz.frameworks.lightning.adapter.LightningAdapter.default_folder",
    "lightning_memviz.capture.tracer.BackwardTracer",
    "lightning_memviz.capture.scan.scanner.TensorScanner.gradients",
    "lightning_memviz.runtime.traces.replay",
    "lightning_memviz.capture.growth.sampler.find_holders",
    "lightning_memviz.report.sentences.diagnose",
]


@pytest.mark.parametrize("fault", FAULTS)
def test_an_error_of_ours_is_one_warning(fault, lenient, monkeypatch, recwarn):
    monkeypatch.setattr(fault, broken)
    assert same(outcome(Lit), outcome(Lit, MemoryVizCallback(verbose=False)))
    (warning,) = ours(recwarn)
    assert "ZeroDivisionError: a bug of ours" in warning and no_trace_of_us()


def test_the_strict_switch_raises_it(monkeypatch):
    monkeypatch.setattr("lightning_memviz.runtime.traces.replay", broken)
    with pytest.raises(ZeroDivisionError):
        fit()
    assert no_trace_of_us()


def test_warnings_as_errors_do_not_end_the_run(lenient, monkeypatch, capsys):
    monkeypatch.setattr("lightning_memviz.runtime.traces.replay", broken)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message="lightning_memviz")
        fit()
    assert "a bug of ours" in capsys.readouterr().err


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_disk_that_refuses(code, lenient, monkeypatch, recwarn):
    """A fake: tests cannot fill a disk, and root may write anywhere."""

    def refuse(path, data):
        with open(path, "wb") as file:
            file.write(data[:10])
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr("pathlib.Path.write_bytes", refuse)
    callback = fit()
    (warning,) = ours(recwarn)
    assert os.strerror(code) in warning and len(callback.profile.batches) == 3
    assert not [path for path in contents_of(".") if path.name != ".memviz-run"]


def contents_of(folder):
    return [path for path in Path(folder).rglob("*") if path.is_file()]


@pytest.mark.parametrize("dirpath", ["a_file", "a_file/below", "nosuchscheme://bucket"])
def test_a_folder_that_cannot_be_made(dirpath, lenient, recwarn):
    Path("a_file").write_text("mine")
    assert len(fit(viz={"dirpath": dirpath}).profile.batches) == 3
    assert len(ours(recwarn)) == 1 and Path("a_file").read_text() == "mine"


def test_killed_during_step_three(python):
    script = """
import os
from helpers.training import *
class Killed(Lit):
    def training_step(self, batch, batch_idx):
        if batch_idx == 2:
            os.kill(os.getpid(), 9)
        return self.loss(batch)
fit(Killed(), viz={"dirpath": "out"})
"""
    python("-c", script, succeeds=False)
    assert list(load("out").batches.step) == [0, 1]


def test_exit_with_a_session_open_and_fork_within_one(python):
    script = """
import sys, torch
from helpers.training import *
from lightning_memviz import MemoryProfiler
class Asking(torch.utils.data.Dataset):
    __len__ = lambda self: 2
    __getitem__ = lambda self, index: torch._C._autograd._profiler_enabled()
model = mlp(32, 8)
profiler = MemoryProfiler(model, verbose=False).__enter__()
before = torch.zeros(1000)
print(list(DataLoader(Asking(), None, num_workers=1, multiprocessing_context="fork")), end=" ")
after = torch.zeros(2000)
del before, after
profiler.step()
row = profiler.profile.batches.iloc[0]
print((row.peak_bytes - row.start_bytes) // 1000)
"""
    assert python("-c", script).stdout.strip() == "[False, False] 12"


@pytest.mark.parametrize("last_words", ["pass", "profiler.step()"])
def test_nothing_is_recorded_once_python_exits(python, last_words):
    script = f"""
import atexit, sys, time, torch
@atexit.register  # before the package is imported, so it runs after the package's own handlers
def slow_handler():
    {last_words}
    for _ in range(50):
        (lambda: time.sleep(0.01))()
    print(torch._C._autograd._profiler_enabled(), sys.gettrace())
from lightning_memviz import MemoryProfiler
profiler = MemoryProfiler(torch.nn.Linear(4, 4), verbose=False).__enter__()
"""
    assert python("-c", script).stdout.strip() == "False None"


def test_users_counters_and_collector_are_left_alone(monkeypatch):
    for name in ("gc.collect", "gc.get_objects", "torch.cuda.reset_peak_memory_stats", "torch.cuda.synchronize"):
        monkeypatch.setattr(name, broken)
    monkeypatch.setattr("torch.cuda.memory_stats_as_nested_dict", broken)  # this rank has no GPU of its own
    assert len(fit(loader=data(batches=30), log_every_n_steps=5).profile.history) == 6


@pytest.mark.slow
def test_a_long_run_levels_off():
    model = mlp(4, 4)
    optimizer = torch.optim.SGD(model.parameters())
    sizes, options = [], {"trace_every_n_steps": 50, "log_every_n_steps": 1, "verbose": False}
    with MemoryProfiler(model, optimizer, "out", **options) as profiler:
        for step in range(20_000):
            model(torch.ones(4000 if step == 5000 else 4, 4)).sum().backward()
            profiler.step()
            if step in (9_999, 19_999):
                sizes.append((len(pickle.dumps(profiler._recorder._capture)), len(contents_of("out"))))
    assert sizes[1][0] < 1.5 * sizes[0][0] and sizes[1][1] <= sizes[0][1] + 1
    profile = load("out")
    steps = list(profile.batches.step)
    assert len(steps) == retention.MAX_TRACES and steps[:3] == [0, 1, 2] and 5000 in steps and steps[-1] == 19_950
    assert len(profile.history) <= retention.MAX_SAMPLES
    assert (profile.history.step.iloc[0], profile.history.step.iloc[-1]) == (0, 19_999)


def test_a_finished_model_with_a_class_of_its_own_is_not_kept():
    model = Lit(nn.Sequential(nn.Unflatten(1, (32, 1)), nn.utils.parametrizations.weight_norm(nn.Conv1d(32, 8, 1))))
    model.net[1].kept = [torch.ones(4)]
    weight = weakref.ref(model.net[1].parametrizations.weight.original1)
    fit(model)
    del model
    gc.collect()
    assert weight() is None


def test_a_finished_script_is_not_kept_by_its_classes():
    """A class leads to its methods, and they lead to the script's variables."""
    Path("script.py").write_text("""
import weakref
from helpers.training import *
class Slotted:
    __slots__ = ("tensor",)
    def __init__(self):
        self.tensor = torch.ones(4)
class Plain:
    def __init__(self):
        self.inner = Slotted()
class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x
    @staticmethod
    def backward(ctx, gradient):
        return 2 * ctx.saved_tensors[0] * gradient
class Own(Lit):
    def loss(self, batch):
        return Square.apply(self.net(batch[0])).mean()
model = Own()
model.kept = Plain()
weight = weakref.ref(model.net[0].weight)
profile = fit(model, data(batches=24)).profile
""")
    variables = runpy.run_path("script.py")
    weight, profile = variables["weight"], variables["profile"]
    del variables
    gc.collect()
    assert weight() is None and held(profile, tensor="kept.inner.tensor") == 16


@pytest.mark.slow
def test_a_very_deep_graph_does_not_overflow_the_stack(python):
    """One is kept on the module and never ends, and one goes through backward."""
    script = """
from helpers.training import *
class Deep(Lit):
    kept = torch.ones(1, requires_grad=True)
    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        for _ in range(8000):
            self.kept = self.kept.neg()
        for _ in range(100_000 * (batch_idx == 1)):
            loss = loss.view(())
        return loss
profile = fit(model := Deep(), data(batches=12), viz={"trace_steps": 12}).profile
del model.kept
print(profile.batches.peak_bytes.notna().sum())
"""
    assert python("-c", script).stdout.strip() == "11"


def test_a_dataset_of_a_million_items_is_not_walked():
    class Texts(torch.utils.data.Dataset):
        def __init__(self):
            self.rows = [{"text": "a"} for _ in range(1_000_000)]

        def __len__(self):
            return 16

        def __getitem__(self, index):
            return [torch.ones(32)]

    assert fit(loader=DataLoader(Texts(), 4)).profile.findings.empty

import math

import lightning as L
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_guard import AnomalyLocator, GuardPrecision
from lightning_guard.engine.readback import QueuedCopy
from lightning_guard.findings.errors import DegradedWarning
from lightning_guard.hosts.precision import logbook
from tests.remedies.clipping.models import Attach, Manual, Model, Recorder, fit, loader, weights
from tests.remedies.clipping.test_plugin import algorithms, clipping, manual_step, scaler, sgd
from tests.remedies.clipping.test_plugin import two_optimizers as two
from tests.support import assert_identical


def logged(module, *callbacks, every=1, **options):
    log = Recorder()
    options.setdefault("plugins", [] if callbacks else [GuardPrecision()])
    fit(module, *callbacks, logger=log, log_every_n_steps=every, **options)
    return log.steps


def first_gradient():
    """Return the entries of the first batch's gradient, without the rows that it never touched."""
    module, batch = Model(sparse=False), next(iter(loader()))
    module.loss(batch).backward()
    tables = [table.weight.grad[batch[0].unique()] for table in (module.first, module.second)]
    return torch.cat(
        [g.flatten() for g in (*tables, module.head.weight.grad, module.head.bias.grad)]
    )


@algorithms
@pytest.mark.parametrize("limit", [0.2, 1e3])
def test_the_figures_are_right(algorithm, limit):
    entries = first_gradient()
    norm = entries.norm().item()
    after, fraction = min(norm, limit), float(norm > limit)
    if algorithm == "value":
        after, fraction = (
            entries.clamp(-limit, limit).norm(),
            (entries.abs() > limit).float().mean(),
        )
    expected = {
        "norm_before": norm,
        "norm_after": float(after),
        "clipped_fraction": float(fraction),
    }
    if algorithm == "norm":
        expected |= {"norm_before_max": norm, "norm_after_max": after}
    assert logged(Model(), **clipping(algorithm, limit))[0] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("options", [{}, clipping()], ids=["unclipped", "clipped"])
@pytest.mark.parametrize("fused", [False, True])
def test_the_norm_is_unscaled(fused, options):
    plugins = [GuardPrecision("16-mixed", scaler=scaler())]
    steps = logged(Model(not fused, sgd(fused)), plugins=plugins, **options)
    assert steps[0]["norm_before"] == pytest.approx(first_gradient().norm().item(), rel=1e-2)


class Scripted(Model):
    """At each step, the head's weight and bias have gradients of these norms."""

    def __init__(self, norms, **options):
        super().__init__(sparse=False, **options)
        self.norms = norms

    def training_step(self, batch, batch_idx):
        weight, bias = self.norms[batch_idx]
        return weight * self.head.weight[0, 0] + bias * self.head.bias[0]


def peaks(steps):
    return {n: (tags["norm_before_max"], tags["norm_after_max"]) for n, tags in steps.items()}


@pytest.mark.parametrize("most_waiting", [2, 1024])
def test_a_spike_between_logging_steps_or_after_the_last_is_logged(most_waiting, monkeypatch):
    monkeypatch.setattr("lightning_guard.remedies.clipping.metrics._MOST_WAITING", most_waiting)
    module = Scripted([(norm, 0) for norm in (1234, math.inf, 2, 3, 5, 4, 77)])
    steps = logged(module, every=3, batches=7, **clipping("norm", 10))
    assert peaks(steps) == {2: (1234, 10), 5: (5, 5), 7: (77, 10)}
    assert steps[2]["norm_before"] == 2


@algorithms
def test_the_largest_norm_covers_every_group_or_is_left_out(algorithm):
    def groups(module):
        bias = {"params": [module.head.bias], **clipping(algorithm, 4)}
        return torch.optim.SGD([{"params": [module.head.weight]}, bias], lr=0.1)

    module = Scripted([(30, 40), (45, 0)], optimizer=groups)
    steps = logged(module, every=2, batches=2, **clipping("norm", 3))
    if algorithm == "norm":
        assert peaks(steps) == {1: (50, 5)}
    else:
        assert "norm_before_max" not in steps[1]


@pytest.mark.parametrize("scale", [None, 4.0])
def test_the_anomaly_check_logs_a_manual_steps_norm_before_any_clipping(scale):
    class Clipping(Scripted):
        def training_step(self, batch, batch_idx):
            self.zero_grad()
            self.manual_backward(super().training_step(batch, batch_idx))
            torch.nn.utils.clip_grad_norm_(self.parameters(), 10 * (scale or 1))
            self.optimizers().step()

    module = Clipping([(1, 0), (300, 400), (2, 0)])
    module.automatic_optimization = False
    plugins = [GuardPrecision("16-mixed", scaler=scaler(scale))] if scale else []
    step = logged(module, AnomalyLocator(), every=3, batches=3, plugins=plugins)[2]
    assert step["guard/anomaly/unclipped_norm_max"] == pytest.approx(500)
    assert step["guard/anomaly/gradient_norm_max"] == pytest.approx(10)


def test_only_logging_steps_are_measured(monkeypatch):
    measured = []
    note = logbook.Logbook.note
    monkeypatch.setattr(logbook.Logbook, "note", lambda *a: measured.append(note(*a)))
    assert list(logged(Model(), every=3, batches=7, **clipping())) == [2, 5]
    fit(Model(), plugins=[GuardPrecision()], log_every_n_steps=1, **clipping())  # no logger
    assert len(measured) == 2


@pytest.mark.parametrize("plugins", [[], [GuardPrecision()]])
def test_the_callback_logs_a_short_unclipped_run(plugins):
    norm = pytest.approx(first_gradient().norm().item())
    assert logged(Model(), Attach(), every=50, plugins=plugins) == {0: {"norm_before": norm}}


@pytest.mark.parametrize("options", [{}, clipping("value"), clipping("norm")], ids=str)
def test_logging_changes_no_bit(options):
    quiet = fit(Model(), Attach(), **options)
    logging = fit(Model(), Attach(), logger=Recorder(), log_every_n_steps=1, **options)
    assert_identical(weights(logging), weights(quiet))


def test_each_optimizer_has_its_own_tags():
    step = logged(Manual(manual_step("norm"), optimizer=two))[0]
    norms = torch.tensor([step["norm_before"], step["norm_before_optimizer_1"]])
    assert norms.norm() == pytest.approx(first_gradient().norm())


def test_an_optimizer_that_never_steps_on_a_logging_step():
    def step(module, batch):
        module.manual_backward(module.loss(batch))
        if module.trainer.fit_loop.batch_idx % 2 == 0:
            module.optimizers().step()

    steps = logged(Manual(step), every=4, batches=10)
    assert {step: list(tags) for step, tags in steps.items()} == {
        7: ["norm_before"],
        9: ["norm_before"],
    }


def test_a_slow_device_is_never_waited_for_during_training(monkeypatch):
    class Slow(QueuedCopy):
        polls = 0

        @property
        def has_arrived(self):
            self.polls += 1
            return self.polls > 1

    monkeypatch.setattr("lightning_guard.hosts.precision.logbook.QueuedCopy", Slow)
    assert list(logged(Model(), every=2, batches=6, **clipping())) == [1, 3, 5]


@algorithms
def test_measuring_reads_no_tensor_on_the_host(algorithm):
    class Reads(TorchDispatchMode, L.Callback):
        count = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            self.count += op is torch.ops.aten._local_scalar_dense.default
            return op(*args, **(kwargs or {}))

        def on_after_backward(self, *args):
            self.__enter__()

        def on_train_batch_end(self, *args):
            self.__exit__(None, None, None)

    reads = Reads()
    assert len(logged(Model(sparse=False), Attach(), reads, **clipping(algorithm))) == 4
    assert reads.count == 0


def test_a_failure_to_measure_costs_one_warning(monkeypatch):
    expected = weights(fit(Model(), Attach(), **clipping()))
    monkeypatch.setattr("lightning_guard.remedies.clipping.metrics.measure", None)
    with pytest.warns(DegradedWarning, match="could not measure"):
        trainer = fit(Model(), Attach(), logger=Recorder(), **clipping())
    assert_identical(weights(trainer), expected)


def test_logging_steps_recompile_nothing():
    class Compiled(Model):
        def training_step(self, batch):
            self.manual_backward(self.loss(batch))
            self.clip_gradients(self.optimizers(), 0.2, "value")
            self.optimizers().step()

    def backend(graph, inputs):
        compiled_at.append(module.global_step)
        return graph.forward

    compiled_at, module = [], Compiled(sparse=False)
    module.automatic_optimization = False
    steps = logged(torch.compile(module, backend=backend), Attach(), every=3, batches=7)
    assert list(steps) == [0, 2, 5]
    assert set(compiled_at) == {0}

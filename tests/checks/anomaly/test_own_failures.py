"""A failure of ours costs one part of the check, and never the test for NaN."""

from collections import namedtuple
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from lightning_guard import AnomalyLocator, GradientMeanCheck, GuardError
from lightning_guard.engine.exchange import Exchange
from lightning_guard.engine.ranks import Ranks
from tests.checks.anomaly.programs import (
    SIZE,
    Model,
    TwoOptimizers,
    fault,
    is_finite,
    make_loader,
    plain_loss,
    root_loss,
)
from tests.harmless.test_ranks import on_two_ranks
from tests.hosts.loop import programs as loops
from tests.support import Saboteur, in_fork, quiet_trainer

pytestmark = pytest.mark.filterwarnings("ignore::lightning_guard.findings.errors.GuardWarning")
ANOMALY = "lightning_guard.checks.anomaly"
ROW = 5 * SIZE + 1


def broken(*args, **kwargs):
    raise RuntimeError("injected")


@pytest.mark.parametrize(
    ("part", "cause"),
    [
        ("lightning_guard.engine.rerun.recorder.Recorder.changed_buffers", "bad_input"),
        (f"{ANOMALY}.detect.weight_scan.measure", "bad_input"),
        (f"{ANOMALY}.detect.weight_scan.non_finite", "bad_input"),
        (f"{ANOMALY}.detect.loss_history.measure", "bad_input"),
        (f"{ANOMALY}.explain.explainer.pack_bundle", "bad_input"),
        (f"{ANOMALY}.detect.evaluation.EvaluationDetector.after_step", "bad_input"),
        ("lightning_guard.engine.rerun.recorder.Recorder._record", "unknown"),
        ("lightning_guard.engine.rerun.sandbox.Sandbox.attempt", "unknown"),
        (f"{ANOMALY}.detect.spikes.SpikeDetector.judge", "unknown"),
        (f"{ANOMALY}.response.Response.handle", "unknown"),
        (f"{ANOMALY}.response.Recovery", "unknown"),
    ],
)
def test_a_nan_is_stopped_after_a_part_has_failed(part, cause, monkeypatch):
    class Validating(Model):
        def validation_step(self, batch, batch_idx):
            return plain_loss(self, *batch)

    monkeypatch.setattr(part, broken)
    module = Validating(norm=True)
    trainer = quiet_trainer(AnomalyLocator(), val_check_interval=2)
    with pytest.raises(GuardError) as caught:
        trainer.fit(module, make_loader(bad=[ROW]), make_loader(1))
    assert (caught.value.finding.cause, caught.value.finding.batch_idx) == (cause, 5)
    assert all(parameter.isfinite().all() for parameter in module.parameters())


@pytest.mark.parametrize("model", [Model, TwoOptimizers])
@pytest.mark.parametrize("is_late", [False, True])
def test_a_bad_gradient_is_stopped_whichever_earlier_call_has_failed(model, is_late):
    for number in range(4, 16):
        module = model(lambda m, x, y: (plain_loss(m, x, y) * x.min()).sqrt())
        with Saboteur(number, is_late):
            assert fault(module, make_loader(bad=[ROW], value=0)).batch_idx == 5
        assert is_finite(module)


@pytest.mark.parametrize("action", ["skip", "stop"])
def test_the_fallback_follows_the_policy(action, monkeypatch):
    monkeypatch.setattr(f"{ANOMALY}.detect.spikes.SpikeDetector.judge", broken)
    module, locator = Model(), AnomalyLocator(on_finding=action)
    (trainer := quiet_trainer(locator)).fit(module, make_loader(bad=[ROW]))
    assert [finding.cause for finding in locator.findings] == ["not_checked", "unknown"]
    assert trainer.global_step == (8 if action == "skip" else 6)
    assert is_finite(module)


def test_a_loop_keeps_its_test_too(monkeypatch):
    monkeypatch.setattr(f"{ANOMALY}.detect.spikes.SpikeDetector.judge", broken)
    model = loops.network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with pytest.raises(GuardError), loops.only_anomalies().watch(model, optimizer) as watch:
        loops.train(watch, loops.regression(model), optimizer, loops.loader(6, [13]))
    assert is_finite(model)


@pytest.mark.parametrize("window", [1, 2])
def test_both_ranks_stop_a_nan_after_the_exchange_has_failed_on_one(window):
    def run(rank):
        class Breaking(Model):
            def on_train_epoch_start(self):
                if rank == 0:
                    Exchange.through_tree = broken

        module = Breaking(root_loss)
        loader = make_loader(bad=[ROW] * rank, value=0)
        options = {"strategy": "ddp", "devices": 2, "use_distributed_sampler": False}
        fault(module, loader, accumulate_grad_batches=window, **options)
        assert is_finite(module)

    on_two_ranks(run)


def test_the_exchange_waits_as_long_as_the_users_process_group():
    def alone():
        store = dist.FileStore("store", 1)
        dist.init_process_group("gloo", store=store, rank=0, world_size=1)
        store.set_timeout(timedelta(seconds=1))
        with pytest.raises(TimeoutError, match="in 1 s"):
            Ranks(0, 2, "test").any(False)

    in_fork(alone)


@pytest.mark.parametrize(
    "extra",
    [torch.Size([2, 3]), torch.ones(2).max(0), namedtuple("Pair", "a b")(torch.ones(1), 2)],
    ids=lambda extra: type(extra).__name__,
)
def test_any_kind_of_tuple_may_be_in_the_batch(extra):
    def collate(rows):
        return *torch.utils.data.default_collate(rows), {"extra": extra}

    module = Model(lambda m, x, y, others: plain_loss(m, x, y))
    finding = fault(module, make_loader(bad=[ROW], collate_fn=collate))
    assert (finding.cause, finding.samples) == ("bad_input", [1])


def test_an_output_that_a_cuda_graph_has_taken_back_may_be_kept():
    class TakenBack(torch.Tensor):
        """Only CUDA builds of torch can invalidate real memory."""

        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            if function.__name__ in ("data_ptr", "untyped_storage", "clone", "_foreach_clone"):
                raise RuntimeError("overwritten by a subsequent run")
            return super().__torch_function__(function, types, args, kwargs)

    class Keeping(Model):
        def on_train_batch_end(self, *args):
            self.latest = torch.ones(3).as_subclass(TakenBack)

    assert fault(Keeping(), make_loader(bad=[ROW])).samples == [1]


def test_a_subclass_that_the_step_makes_is_traced():
    class Named(torch.Tensor):
        def __new__(cls, values):
            return super().__new__(cls, values)

    module = Model(lambda m, x, y: plain_loss(m, Named(x).log().as_subclass(torch.Tensor), y))
    assert fault(module, make_loader(bad=[ROW], value=-1)).op == "log"


def test_the_step_is_not_blamed_for_an_exception_of_ours(monkeypatch):
    monkeypatch.setattr("lightning_guard.checks.gradient.probe.prober.clone_batch", None)
    quiet_trainer(check := GradientMeanCheck()).fit(Model(), make_loader(1))
    assert "lightning_guard raised TypeError" in check.findings[0].summary

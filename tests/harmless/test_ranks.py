"""Nothing of ours, failing or not, keeps a rank of a healthy run waiting."""

import json
import os
import signal
import time
from functools import partial
from pathlib import Path

import lightning as L
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_guard import AnomalyLocator, GradientMeanCheck, Guard, MemoryTracker, read_findings
from lightning_guard.engine import signals
from lightning_guard.engine.ranks import Ranks
from tests.checks.anomaly.programs import Model, TwoOptimizers, make_loader
from tests.support import Notebook, Saboteur, assert_identical, in_rerun, quiet_trainer


class Validating:
    def validation_step(self, batch, batch_idx):
        self.log("validation_loss", self.loss(self, *batch), sync_dist=True)

    def test_step(self, batch, batch_idx):
        return self.loss(self, *batch)


class Automatic(Validating, Model):
    def configure_gradient_clipping(self, *args, **kwargs):
        pass


class Manual(Validating, TwoOptimizers):
    pass


class Gathering(Automatic):
    def training_step(self, batch, batch_idx):
        return self.all_gather(self.net(batch[0]), sync_grads=True).square().mean()


def on_two_ranks(function):
    """Run a function on two gloo ranks, each of which may make several Trainers."""

    def main(rank):
        os.environ.update(LOCAL_RANK=str(rank), GLOO_SOCKET_IFNAME="lo")
        dist.init_process_group("gloo", Path("meeting").resolve().as_uri(), rank=rank, world_size=2)
        function(rank)
        dist.barrier()

    torch.multiprocessing.start_processes(main, nprocs=2, start_method="fork")


def fit(module, *callbacks, **options):
    options = {"strategy": "ddp_find_unused_parameters_true", "max_epochs": 2} | options
    trainer = quiet_trainer(*callbacks, devices=2, **options)
    trainer.fit(module, make_loader(batches=4), make_loader(batches=2, seed=2))
    return module.state_dict()


@pytest.mark.filterwarnings("ignore::lightning_guard.findings.errors.DegradedWarning")
@pytest.mark.parametrize(
    ("kind", "model", "options"),
    [
        (AnomalyLocator, Automatic, {"accumulate_grad_batches": 2}),
        (AnomalyLocator, Manual, {}),
        (GradientMeanCheck, Gathering, {"accumulate_grad_batches": 2, "max_epochs": 1}),
        (MemoryTracker, Automatic, {}),
    ],
)
def test_a_failure_at_any_hook_of_one_rank_switches_the_check_off_on_both(kind, model, options):
    def run(rank):
        expected = fit(model(), **options)
        with Saboteur(None, False) as counter:
            fit(model(), kind(), **options)
        calls = [None, None]
        dist.all_gather_object(calls, counter.calls)
        noticed = []
        for number in range(1, min(calls) + 1):
            failing_rank, is_late = divmod(number % 4, 2)
            check = kind()
            with Saboteur(number if rank == failing_rank else None, is_late):
                assert_identical(fit(model(), check, **options), expected)
            noticed.append(any("injected" in finding.summary for finding in check.findings))
        Path(f"{rank}.json").write_text(json.dumps(noticed))

    on_two_ranks(run)
    first, second = (json.loads(Path(f"{rank}.json").read_text()) for rank in (0, 1))
    assert len(first) > 8
    # After its last message a rank has nothing left to learn the news from.
    assert all(first[: len(first) // 2] + second[: len(first) // 2])
    assert all(a or b for a, b in zip(first, second, strict=True))


def test_a_nested_output_on_one_rank_is_no_failure(tmp_path):
    class Nested(Automatic):
        def validation_step(self, batch, batch_idx):
            return torch.nested.nested_tensor(list(batch[0])) if self.global_rank else None

    on_two_ranks(lambda rank: fit(Nested(), Guard()))
    assert [finding.cause for finding in read_findings(tmp_path)] == ["verified"]


def test_no_group_is_made(tmp_path):
    def run(rank):
        dist.new_group = dist.distributed_c10d.new_group = None
        fit(Gathering(), Guard())

    on_two_ranks(run)
    assert [finding.cause for finding in read_findings(tmp_path)] == ["verified"]


def test_an_effect_on_one_rank_stops_the_probes_on_both(tmp_path):
    class Writing(Gathering):
        def training_step(self, batch, batch_idx):
            if self.global_rank == 1 and self.global_step == 0:
                os.mkdir("samples")
            return super().training_step(batch, batch_idx)

    on_two_ranks(lambda rank: fit(Writing(), Guard()))
    assert [(f.cause, f.batch_idx) for f in read_findings(tmp_path)] == [("verified", 1)]


def test_one_rank_can_save_while_the_other_is_busy():
    class Signalled(Automatic):
        def on_train_batch_start(self, batch, batch_idx):
            if self.global_step == 1:
                while self.global_rank == 1 and not Path("rescue.ckpt").exists():
                    time.sleep(0.01)
                self.trainer.save_checkpoint("rescue.ckpt")

    on_two_ranks(lambda rank: fit(Signalled(), Guard()))


def test_a_signal_to_save_reaches_ranks_that_probe_in_step(tmp_path):
    """Rank 1 gets its signal later, while it waits for rank 0, which is in its handler."""

    class Signalled(Gathering):
        def on_train_start(self):
            self.reruns = Notebook()
            signal.signal(signal.SIGALRM, lambda *_: self.trainer.save_checkpoint("rescue.ckpt"))

        def training_step(self, batch, batch_idx):
            if in_rerun():
                self.reruns.append(None)
                if len(self.reruns.read()) == 2:
                    # Through a partial, since a rerun that is seen to set a timer is refused.
                    delay = 0.5 if self.global_rank else 1e-6
                    partial(signal.setitimer, signal.ITIMER_REAL)(delay)
            return super().training_step(batch, batch_idx)

    on_two_ranks(lambda rank: fit(Signalled(), Guard()))
    assert Path("rescue.ckpt").exists()
    assert [finding.cause for finding in read_findings(tmp_path)] == ["verified"]


def test_a_rank_that_must_handle_a_signal_calls_a_meeting_off_for_both():
    def run(rank):
        ranks = Ranks(rank, 2, "test")
        signal.signal(signal.SIGUSR1, lambda *_: dist.barrier())
        if rank == 0:
            signal.raise_signal(signal.SIGUSR1)
        with signals.held(), signals.blocked():
            if rank == 1:
                signal.raise_signal(signal.SIGUSR1)
            assert not ranks.meet("here")
        assert ranks.gather(bytes(5_000_000 * rank)) == [b"", bytes(5_000_000)]

    on_two_ranks(run)


@pytest.mark.filterwarnings("ignore:lightning_guard (error|warning)")
@pytest.mark.parametrize("every", [{}, {"every_n_train_steps": 1}])
def test_damage_replaces_no_checkpoint_on_two_ranks(every):
    class Spoiling(L.Callback):
        def on_train_batch_end(self, trainer, module, *args):
            if trainer.global_step == 4:
                module.net[0].weight.data[0, 0] = torch.nan

    def run(rank):
        saver = ModelCheckpoint("saved", save_last=True, **every)
        locator = AnomalyLocator(on_finding="warn")
        fit(Automatic(), Spoiling(), locator, saver, enable_checkpointing=True, max_epochs=3)

    on_two_ranks(run)
    sound = {
        path.name: all(t.isfinite().all() for t in torch.load(path)["state_dict"].values())
        for path in Path("saved").iterdir()
    }
    assert sound.pop("last.ckpt")
    assert any(sound.values())

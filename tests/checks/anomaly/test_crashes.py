"""An exception that ends a run gets its data, and goes on unchanged."""

import multiprocessing
import os
import re
import signal
from contextlib import suppress
from pathlib import Path

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset, Subset

from lightning_guard import AnomalyLocator, Guard, read_findings, replay
from lightning_guard.cli.report import report
from tests.checks.learning.programs import (
    Model,
    Validated,
    cross_entropy,
    loader,
    points,
    quiet,
    recurrent,
)
from tests.checks.update.programs import code_at
from tests.simulated_device import DeviceTensor, on_simulated_device
from tests.support import alarms, quiet_trainer

pytestmark = quiet
SIZE, BAD_BATCH = 8, 5
ROW = BAD_BATCH * SIZE + 2


@pytest.fixture(autouse=True)
def no_workers_left():
    """Those of a failed iterator would each take five seconds to collect, in some later test."""
    yield
    for worker in multiprocessing.active_children():
        worker.terminate()
        worker.join()


def light(**options):
    return Guard(gradient=False, update=False, learning=False, memory=False, **options)


def in_trainer(guard, model, data):
    quiet_trainer(guard).fit(model, data)


def in_loop(guard, model, data):
    optimizer = model.configure_optimizers()
    with guard.watch(model, optimizer) as watch:
        for batch in watch.loader(data):
            watch.step(lambda batch: model.loss(model, *batch), batch).backward()
            optimizer.step()
            optimizer.zero_grad()


both_hosts = pytest.mark.parametrize("train", [in_trainer, in_loop])


def crash(kind, train, model, data, **options):
    heard = []
    with pytest.raises(kind):
        train(guard := light(notify=heard.append, **options), model, data)
    [finding] = alarms(guard.findings)
    assert (finding.cause, finding.severity, heard) == ("exception", "error", [finding])
    return finding


def labels_with(*bad, rows=80):
    x, y = points(rows)
    y[list(bad)] = 3
    return loader(x, y, size=SIZE, shuffle=False)


@both_hosts
@pytest.mark.parametrize("row", [3, ROW])
def test_a_label_out_of_range_needs_no_rerun(train, row):
    finding = crash(
        IndexError, train, Model(), labels_with(row), anomaly=AnomalyLocator(rerun=False)
    )
    assert finding.evidence["differs"] == ["`batch[1]` holds 3, and `cross_entropy` has 3 classes."]
    assert (finding.samples, finding.evidence["dataset_indices"]) == ([row % SIZE], [row])
    assert "F.cross_entropy" in code_at(finding)


def test_no_sample_is_named_where_all_fail_alike():
    finding = crash(IndexError, in_trainer, Model(), labels_with(*range(40, 48)))
    assert (finding.samples, finding.evidence["reason"]) == (None, "index")


def test_the_bundle_replays_the_exception_and_its_fix():
    finding = crash(IndexError, in_trainer, Model(), labels_with(ROW))
    assert replay(finding.evidence["bundle"], Model()).summary == finding.summary
    fixed = Model(lambda m, x, y: cross_entropy(m, x, y.clamp(max=2)))
    assert replay(finding.evidence["bundle"], fixed).cause == "resolved"


def test_after_a_device_side_assert_the_copy_on_the_cpu_is_used():
    def scenario(simulated):
        def fail(*args, **kwargs):
            raise RuntimeError("CUDA error: device-side assert triggered")

        def loss(model, x, y):
            if model.global_step == BAD_BATCH:
                DeviceTensor.__torch_dispatch__ = classmethod(fail)
                simulated.run_until = fail
            return cross_entropy(model, x, y)

        trainer = quiet_trainer(guard := light(), **simulated.trainer_options())
        with pytest.raises(RuntimeError, match="device-side assert"):
            trainer.fit(Model(loss, optimizer=torch.optim.SGD), labels_with(ROW))
        return guard.findings

    [finding] = on_simulated_device(scenario)
    assert finding.evidence["dataset_indices"] == [ROW]
    assert "holds 3" in finding.evidence["differs"][0]


@both_hosts
def test_a_sample_that_the_step_rejects_is_found_by_reruns(train):
    def loss(model, x, y):
        names = {0: "cat", 1: "dog", 2: "eel"}
        assert all(names[label] for label in y.tolist())
        return cross_entropy(model, x, y)

    finding = crash(KeyError, train, Model(loss), labels_with(ROW, ROW + 3))
    assert finding.evidence["dataset_indices"] == [ROW, ROW + 3]


def texts():
    rows = [torch.randint(1, 20, [40 if n == ROW else 4 + n % 9]) for n in range(80)]
    return DataLoader(rows, SIZE, collate_fn=lambda rows: [pad_sequence(rows, batch_first=True)])


def test_a_long_sample_is_named_although_all_are_padded_to_its_length():
    def loss(model, tokens):
        return (model.net(tokens) + torch.zeros(16, 1)[: tokens.shape[1]]).square().mean()

    finding = crash(RuntimeError, in_trainer, Model(loss, recurrent), texts())
    assert finding.evidence["dataset_indices"] == [ROW]
    assert finding.evidence["differs"] == [
        "`batch[0]` has a size of 40 on axis 1; all earlier ones had 11 to 12."
    ]


@both_hosts
def test_out_of_memory_in_backward_is_not_rerun(train):
    def full(gradient):
        if gradient.shape[1] > 20:
            os.write(calls[1], b".")
            raise torch.OutOfMemoryError("CUDA out of memory")

    def loss(model, tokens):
        (logits := model.net(tokens)).register_hook(full)
        return logits.square().mean()

    calls = os.pipe()
    finding = crash(torch.OutOfMemoryError, train, Model(loss, recurrent), texts())
    assert (finding.stage, os.read(calls[0], 9)) == ("backward", b".")
    facts = finding.evidence["facts"]
    assert facts["Batch"] == "`batch[0]` is [8, 40]. Those that fitted were up to [8, 12]."
    assert "MB of optimizer state" in facts["Memory"]


def test_a_short_last_batch_is_foreseen_and_then_explained():
    model = Model(lambda m, x, y: F.cross_entropy(m.net(x).view(SIZE, 3), y))
    with pytest.raises(RuntimeError):
        in_trainer(guard := Guard(), model, labels_with(rows=21))
    note, finding = guard.findings
    assert "last batch has only 5 samples" in note.summary
    assert "drop_last=True" in note.hint
    assert finding.evidence["differs"] == ["This batch has 5 rows; all earlier ones had 8."]
    assert finding.samples is None


def test_an_exception_in_validation():
    with pytest.raises(IndexError):
        quiet_trainer(guard := light()).fit(Validated(), labels_with(), labels_with(ROW))
    [finding] = guard.findings
    assert (finding.phase, finding.evidence["dataset_indices"]) == ("validation", [ROW])


def test_an_exception_that_the_loop_catches_is_none_of_ours():
    model, guard = Model(), light()
    with guard.watch(model, optimizer := model.configure_optimizers()) as watch:
        for batch in labels_with(ROW):
            with suppress(IndexError):
                watch.step(lambda batch: cross_entropy(model, *batch), batch).backward()
                optimizer.step()
    assert guard.findings == []


def test_a_handler_that_writes_a_file_does_not_hide_the_value():
    def loss(model, x, y):
        try:
            return (
                -torch.distributions.Poisson(model.net(x).exp(), validate_args=True)
                .log_prob(y[:, None])
                .mean()
            )
        except ValueError:
            Path("failure.txt").write_text("the loss has failed")
            raise

    x, y = points(80)
    y[ROW] = -2
    with pytest.raises(ValueError, match="support"):
        in_trainer(guard := light(), Model(loss), loader(x, y.float(), size=SIZE, shuffle=False))
    [finding] = guard.findings
    assert (finding.cause, finding.evidence["dataset_indices"]) == ("domain", [ROW])


def test_neither_does_a_step_that_always_writes_one():
    def loss(model, x, y):
        with open("log.txt", "a") as log:
            log.write(".")
        rates = model.net(x).exp()
        return (
            -torch.distributions.Exponential(rates, validate_args=True).log_prob(y[:, None]).mean()
        )

    x, y = points(80)
    y[ROW] = -2
    with pytest.raises(ValueError, match="support"):
        in_trainer(guard := light(), Model(loss), loader(x, y.float(), size=SIZE, shuffle=False))
    assert [(each.cause, each.samples) for each in guard.findings] == [("domain", [2])]
    assert Path("log.txt").read_text() == "." * (BAD_BATCH + 1)


class Files(Dataset):
    def __init__(self, read):
        self.read, (self.x, self.y) = read, points(90)

    def __len__(self):
        return 90

    def __getitem__(self, row):
        return self.read(row, self.x[row]), self.y[row]


def truncated(row, x):
    if row in (ROW, ROW + SIZE):
        raise OSError("image file is truncated")
    return x


@both_hosts
@pytest.mark.parametrize("workers", [0, 2])
def test_a_row_that_cannot_be_read(train, workers):
    data = DataLoader(Subset(Files(truncated), range(10, 90)), SIZE, num_workers=workers)
    finding = crash(OSError, train, Model(), data)
    assert finding.summary == "The dataset raised OSError: image file is truncated."
    assert "raise OSError" in code_at(finding)
    assert finding.evidence["dataset_indices"] == [ROW - 10]
    assert finding.evidence["underlying_dataset_indices"] == [ROW]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_sample_that_cannot_be_collated(workers):
    data = DataLoader(Files(lambda row, x: x[: 8 - (row == ROW)]), SIZE, num_workers=workers)
    finding = crash(RuntimeError, in_trainer, Model(), data)
    assert finding.evidence["dataset_indices"] == [ROW]
    assert finding.evidence["differs"] == ["Sample 2 has the form ([7], []); most have ([8], [])."]


def test_a_worker_that_is_killed():
    def read(row, x):
        return os.kill(os.getpid(), signal.SIGKILL) if row == ROW else x

    data = DataLoader(Files(read), SIZE, num_workers=1)
    finding = crash((RuntimeError, OSError, EOFError), in_trainer, Model(), data)
    assert finding.evidence["reason"] == "worker_died"
    assert "memory has run out" in finding.summary


def test_a_death_outside_any_step_is_notified_and_fails_the_report():
    class Uploading(L.Callback):
        def on_train_epoch_end(self, *args):
            raise ConnectionError("the bucket is gone")

    heard = []
    with pytest.raises(ConnectionError):
        quiet_trainer(light(notify=heard.append), Uploading()).fit(Model(), labels_with())
    assert [each.summary for each in heard] == [
        "The run died of ConnectionError: the bucket is gone."
    ]
    assert report(".", as_json=False) == 1


def test_the_verdict_names_the_rank_that_raised(capsys):
    data = labels_with(rows=160)
    model = Model(lambda m, x, y: cross_entropy(m, x, y + 9 * m.global_rank * (m.global_step == 3)))
    with pytest.raises(Exception, match=r"IndexError|Connection"):
        quiet_trainer(light(), strategy="ddp_fork", devices=2).fit(model, data)
    [finding] = alarms(read_findings(Path.cwd()))
    assert (finding.cause, finding.rank) == ("exception", 1)
    assert report(".", as_json=False) == 1
    text = " ".join(capsys.readouterr().out.split())
    assert re.search(
        r"died at global step 3 of IndexError: Target \d+ is out of bounds on rank 1", text
    )


def test_when_all_ranks_raise_one_of_them_is_explained():
    model = Model(lambda m, x, y: cross_entropy(m, x, y + 9 * (m.global_step == 3)))
    with pytest.raises(Exception, match="IndexError"):
        quiet_trainer(light(), strategy="ddp_fork", devices=2).fit(model, labels_with(rows=160))
    assert [each.cause for each in alarms(read_findings(Path.cwd()))] == ["exception"]


def test_no_row_is_named_if_the_dataset_has_changed_its_index():
    class Halving(Files):
        def __getitem__(self, row):
            row = row // 2
            return self.x[row] if row != 3 else 1 / 0, self.y[row]

    finding = crash(ZeroDivisionError, in_trainer, Model(), DataLoader(Halving(None), SIZE))
    assert "dataset_indices" not in finding.evidence
    assert finding.evidence["batch_dataset_indices"] == list(range(SIZE))


def test_an_error_that_is_not_about_the_data_blames_none():
    def loss(model, x, y):
        if model.global_step == BAD_BATCH:
            raise OSError("disk full")
        return cross_entropy(model, x[y < 3], y[y < 3])

    finding = crash(OSError, in_trainer, Model(loss), labels_with(ROW))
    assert (finding.samples, finding.evidence["reason"]) == (None, "step")


def test_a_step_that_cannot_be_rerun_says_so():
    def loss(model, x, y):
        Path("log.txt").write_text("a step")
        if 3 in y.tolist():
            raise KeyError("no such class")
        return cross_entropy(model, x, y)

    finding = crash(KeyError, in_trainer, Model(loss), labels_with(ROW))
    assert "log.txt" in finding.evidence["facts"]["No search"]

"""transformers' Trainer under `watch`."""

import linecache
import os
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from lightning_guard import Guard, GuardError, read_findings, replay
from lightning_guard.hosts.scalar_queue import ScalarQueue
from tests.hosts.loop.ranks import on_two_ranks
from tests.support import ROOT, alarms

transformers = pytest.importorskip("transformers")


from tests.hosts.transformers.programs import (  # noqa: E402
    Regressor,
    language_model,
    outcome,
    table,
    texts,
    trainer_for,
    translator,
)

pytestmark = [
    pytest.mark.filterwarnings("ignore::lightning_guard.GuardWarning"),
    pytest.mark.usefixtures("fresh_accelerator"),
]


def train(trainer, guard=None, **options):
    guard = guard or Guard()
    with guard.watch(trainer):
        trainer.train(**options)
    return [finding for finding in guard.findings if finding.cause != "verified"]


def with_lora():
    import peft

    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"])
    return trainer_for(
        peft.get_peft_model(language_model(), config), texts(), gradient_accumulation_steps=2
    )


def with_generation():
    return trainer_for(
        translator(),
        texts(16),
        eval_rows=texts(8, seed=1),
        kind=transformers.Seq2SeqTrainer,
        arguments=transformers.Seq2SeqTrainingArguments,
        predict_with_generate=True,
        generation_max_length=4,
    )


def with_a_batch_without_labels():
    rows = texts(16)
    rows[5]["labels"] = torch.full_like(rows[5]["labels"], -100)
    return trainer_for(
        language_model(), rows, per_device_train_batch_size=1, gradient_accumulation_steps=4
    )


HEALTHY = {
    "accumulation": lambda: trainer_for(
        language_model(),
        texts(52),
        eval_rows=texts(8, seed=1),
        gradient_accumulation_steps=3,
        num_train_epochs=2,
    ),
    "bf16": lambda: trainer_for(
        language_model(), texts(24), bf16=True, gradient_accumulation_steps=2
    ),
    "label smoothing": lambda: trainer_for(
        language_model(), texts(16), label_smoothing_factor=0.1, gradient_accumulation_steps=2
    ),
    "own model": lambda: trainer_for(
        Regressor(), table(), gradient_accumulation_steps=5, dataloader_num_workers=2
    ),
    "lora": with_lora,
    "generation": with_generation,
    "no labels": with_a_batch_without_labels,
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_run_is_quiet_and_bit_identical(name):
    outcomes, guard = [], Guard()
    for is_watched in (False, True):
        transformers.set_seed(0)
        trainer = HEALTHY[name]()
        before = set(vars(trainer))
        with guard.watch(trainer) if is_watched else nullcontext():
            trainer.train()
        outcomes.append((outcome(trainer), set(vars(trainer)) - before))
    assert outcomes[0] == outcomes[1]
    assert [finding.cause for finding in guard.findings] == ["verified"], guard.findings


def test_the_closing_line_has_the_loss_that_the_trainer_logs(capsys):
    trainer = trainer_for(
        language_model(), texts(), gradient_accumulation_steps=4, learning_rate=1e-4
    )
    train(trainer)
    assert trainer.state.log_history[0]["loss"] == pytest.approx(3.47, abs=0.05)
    assert "from 3.4" in capsys.readouterr().err


@pytest.mark.parametrize("row", [0, 17, 30, 47])
def test_a_nan_gets_its_line_and_its_row_before_the_update(row):
    trainer = trainer_for(Regressor(), table(bad_rows=[row]), gradient_accumulation_steps=3)
    with pytest.raises(GuardError) as raised:
        train(trainer)
    finding = raised.value.finding
    assert (finding.cause, finding.evidence["dataset_indices"]) == ("domain", [row])
    assert "features.log()" in linecache.getline(finding.file, finding.line)
    assert all(each.isfinite().all() for each in trainer.model.parameters())
    assert finding in read_findings("out")
    assert list(Path("out").glob("events.out.tfevents.*"))
    again = replay(finding.evidence["bundle"], trainer_for(Regressor(), table()))
    assert (again.cause, again.line) == ("domain", finding.line)


@pytest.mark.parametrize("options", [{"preset": "long_run"}, {"preset": "recover"}])
def test_bad_batches_are_dropped(options):
    trainer, guard = (
        trainer_for(Regressor(), table(bad_rows=[9, 20]), num_train_epochs=2),
        Guard(**options),
    )
    train(trainer, guard)
    assert trainer.state.global_step == 24
    assert sorted(guard.anomaly.dataset_indices["train"]) == [9, 20]
    assert all(each.isfinite().all() for each in trainer.model.parameters())


def test_damaged_weights_are_rolled_back():
    class Damage(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, **kwargs):
            if state.global_step == 30:
                model.net.weight.data[0, 0] = torch.nan

    trainer = trainer_for(Regressor(), table(), num_train_epochs=5, callbacks=[Damage()])
    train(trainer, guard := Guard(preset="recover"))
    assert (guard.anomaly.rollbacks, trainer.state.global_step) == (1, 60)
    assert all(each.isfinite().all() for each in trainer.model.parameters())


def test_stop_lets_the_trainer_end_in_its_own_way():
    trainer = trainer_for(Regressor(), table(bad_rows=[17]), num_train_epochs=3)
    with Guard(anomaly={"on_finding": "stop"}).watch(trainer):
        result = trainer.train()
    assert 0 < result.global_step <= 12
    assert all(each.isfinite().all() for each in trainer.model.parameters())


def test_a_nan_in_evaluation_gets_its_row():
    trainer = trainer_for(Regressor(), table(16), eval_rows=table(24, bad_rows=[11], seed=1))
    (finding,) = train(trainer)
    assert (finding.phase, finding.cause, finding.evidence["dataset_indices"]) == (
        "validation",
        "domain",
        [11],
    )


def test_an_exception_gets_its_row():
    rows = texts()
    rows[21]["input_ids"][1] = 99
    trainer, guard = trainer_for(language_model(), rows, gradient_accumulation_steps=2), Guard()
    with pytest.raises(IndexError):
        train(trainer, guard)
    assert (guard.findings[-1].cause, guard.findings[-1].evidence["dataset_indices"]) == (
        "exception",
        [21],
    )


def test_a_mean_that_nothing_divides_is_found():
    class OwnLoss(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            logits = model(input_ids=inputs["input_ids"]).logits
            return F.cross_entropy(logits[:, 1], inputs["labels"][:, 2])

    (finding,) = train(
        trainer_for(language_model(), texts(), kind=OwnLoss, gradient_accumulation_steps=4)
    )
    assert finding.cause == "wrong_scale"
    assert "model_accepts_loss_kwargs" in finding.hint


def test_the_learning_check_sees_through_accumulation():
    rows = [row | {"labels": row["input_ids"]} for row in texts(64)]
    trainer = trainer_for(
        language_model(), rows, eval_rows=rows[:16], gradient_accumulation_steps=2
    )
    assert {finding.cause for finding in train(trainer)} == {"padding_in_loss", "validation_leak"}


def resumed(rows, guard, **options):
    saving = {"save_strategy": "steps", "save_steps": 8, "gradient_accumulation_steps": 2}
    train(trainer_for(Regressor(), table(), num_train_epochs=2, **saving))
    trainer = trainer_for(Regressor(), rows, **saving | {"num_train_epochs": 2} | options)
    return train(trainer, guard, resume_from_checkpoint="out/checkpoint-8")


def test_a_resumed_run_is_quiet():
    assert resumed(table(), Guard()) == []


def test_a_resumed_run_knows_how_long_it_has_left(monkeypatch):
    batches_left, end_batch = [], ScalarQueue.end_batch

    def note(queue):
        if not queue._host.is_accumulating:
            batches_left.append(queue._host.seconds_left(1, None))
        end_batch(queue)

    monkeypatch.setattr(ScalarQueue, "end_batch", note)
    resumed(table(), Guard())
    assert batches_left[-4:] == [6, 4, 2, 0]  # steps 9 to 12 of 12, with two batches each


def test_a_resumed_run_knows_its_steps_and_rows():
    rows = set(range(0, 48, 5))
    finding, *_ = resumed(table(bad_rows=rows), guard := Guard(preset="long_run"))
    assert (finding.epoch, finding.global_step) == (1, 6 + finding.batch_idx // 2)
    assert finding.global_step >= 8
    assert set() < set(guard.anomaly.dataset_indices["train"]) <= rows


def test_a_schedule_that_is_stretched_by_a_resume_is_found():
    assert [each.cause for each in resumed(table(), Guard(), num_train_epochs=9)] == ["bad_resume"]


def test_under_deepspeed_it_says_that_nothing_was_checked():
    class Pretending(transformers.TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            trainer.is_deepspeed_enabled = True

        def on_epoch_begin(self, *args, **kwargs):
            trainer.is_deepspeed_enabled = False

    trainer = trainer_for(Regressor(), table(8), callbacks=[Pretending()])
    found = train(trainer)
    assert len(found) == 6
    assert all(each.cause == "not_checked" and "DeepSpeed" in each.summary for each in found)


def test_a_guard_that_failed_to_start_can_watch_again():
    class Spoiling(transformers.TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            trainer.optimizer = "no optimizer"

    trainer = trainer_for(Regressor(), table(8), callbacks=[Spoiling()])
    with pytest.raises(TypeError, match="must be a torch optimizer"):
        train(trainer, guard := Guard())
    assert train(trainer_for(Regressor(), table(8)), guard) == []


def test_a_guard_among_the_callbacks_is_shown_the_line():
    with pytest.raises(TypeError, match=r"with Guard\(\).watch\(trainer\): trainer.train\(\)"):
        trainer_for(Regressor(), table(), callbacks=[Guard()])


def on_a_rank(rank, make, guard):
    os.environ |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
    transformers.set_seed(0)
    trainer = make()
    assert trainer.args.world_size == 2
    with guard.watch(trainer) if guard else nullcontext():
        trainer.train()
    return outcome(trainer), guard and guard.findings


def test_two_ranks_are_quiet_and_bit_identical():
    def make():
        return trainer_for(
            language_model(), texts(), eval_rows=texts(8, seed=1), gradient_accumulation_steps=2
        )

    plain, watched = (on_two_ranks(on_a_rank, make, guard) for guard in (None, Guard()))
    assert [each[0] for each in watched] == [each[0] for each in plain]
    assert [finding.cause for finding in watched[0][1]] == ["verified"]


def test_two_ranks_skip_one_ranks_bad_row_together():
    def make():
        return trainer_for(Regressor(), table(bad_rows=[13]), gradient_accumulation_steps=2)

    first, second = on_two_ranks(on_a_rank, make, Guard(preset="long_run"))
    assert first[0][1] == second[0][1]
    (finding,) = alarms(first[1])
    assert (finding.cause, finding.evidence["dataset_indices"]) == ("domain", [13])


def test_run_guards_an_unedited_script_under_a_launcher():
    Path("train.py").write_text(
        "from tests.hosts.transformers.programs import *\n"
        "trainer_for(Regressor(), table(bad_rows=[13])).train()\n"
    )
    launch = [
        "torchrun",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=1",
        "train.py",
    ]
    command = [Path(sys.executable).with_name("lightning-guard"), "run", *launch]
    result = subprocess.run(
        command, env=os.environ | {"PYTHONPATH": str(ROOT)}, capture_output=True
    )
    assert result.returncode == 1, result.stderr
    (finding,) = alarms(read_findings("out"))
    assert (finding.cause, finding.evidence["dataset_indices"]) == ("domain", [13])


class TwoLosses(transformers.Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        loss, _ = self.compute_loss(model, inputs, True)
        self.accelerator.backward(loss / 6)
        return super().training_step(model, inputs, num_items_in_batch)


class Skipping(transformers.Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        if not hasattr(self, "has_skipped"):
            self.has_skipped = True
            return torch.zeros(())
        return super().training_step(model, inputs, num_items_in_batch)


class OwnLoader(transformers.Trainer):
    def get_train_dataloader(self):
        return torch.utils.data.DataLoader(self.train_dataset, 4)


@pytest.mark.parametrize("kind", [TwoLosses, Skipping, OwnLoader])
def test_a_subclass_gets_the_right_row(kind):
    trainer = trainer_for(
        Regressor(), table(bad_rows=[21]), kind=kind, gradient_accumulation_steps=3
    )
    with pytest.raises(GuardError) as raised:
        train(trainer)
    assert raised.value.finding.evidence["dataset_indices"] == [21]


def test_what_cannot_be_followed_gets_a_note():
    class OwnStep(transformers.Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            self.accelerator.backward(loss := model(**inputs)["loss"])
            return loss.detach()

    class Replace(transformers.TrainerCallback):
        def on_epoch_end(self, *args, model, **kwargs):
            trainer.optimizer = torch.optim.SGD(model.parameters(), lr=0)

    trainer = trainer_for(Regressor(), table(), eval_rows=table(8, seed=1), kind=OwnStep)
    assert "did not call `compute_loss`" in train(trainer)[0].summary
    trainer = trainer_for(Regressor(), table(), callbacks=[Replace()], num_train_epochs=2)
    assert "has been replaced" in train(trainer)[0].summary


def test_a_loss_that_is_divided_twice_is_found():
    trainer = trainer_for(language_model(), texts(8), gradient_accumulation_steps=2)
    trainer.loss_is_scaled_for_ga = False
    assert [each.evidence["reason"] for each in alarms(train(trainer))] == ["divided_twice"]


def test_a_mean_that_is_multiplied_by_the_ranks_is_found():
    class Accepting(Regressor):
        def forward(self, features, labels, **kwargs):
            return super().forward(features, labels)

    (_, findings), _ = on_two_ranks(on_a_rank, lambda: trainer_for(Accepting(), table(16)), Guard())
    assert [each.evidence["reason"] for each in alarms(findings)] == ["multiplied_by_devices"]

"""What the update check has in common with the others, and what it costs a device."""

import io
import pickle

import lightning as L
import pytest
import torch

from lightning_guard import (
    AnomalyLocator,
    GradientMeanCheck,
    Guard,
    GuardError,
    MemoryTracker,
    UpdateCheck,
)
from lightning_guard.board import heat_map_tiles
from lightning_guard.findings.outputs import Outputs
from tests.checks.update.programs import SHORT, Model, findings, fit, make_loader, plain_loss, quiet
from tests.simulated_device import on_simulated_device

pytestmark = quiet


def stuck():
    return Model(optimizer=lambda model: torch.optim.SGD(model.parameters(), lr=0))


def test_reactions():
    with pytest.raises(GuardError, match="not_moving"):
        fit(stuck(), UpdateCheck(on_finding="raise", patience=8))
    assert fit(stuck(), UpdateCheck(on_finding="stop", patience=8)).global_step == 10
    fit(stuck(), check := UpdateCheck(on_finding="raise", ignore=["not_moving"]))
    assert check.findings == []


@pytest.mark.parametrize(("steps", "first_judged"), [(8, None), (9, "end"), (56, 51)])
def test_it_has_judged_once_it_would_have_reported(steps, first_judged):
    class Asked(UpdateCheck):
        def _monitors(self, runner):
            self.monitors = list(super()._monitors(runner))
            return self.monitors

        @property
        def has_judged(self):
            return all(monitor.has_judged for monitor in self.monitors)

    class Asking(L.Callback):
        def on_train_batch_end(self, trainer, *_):
            moments[trainer.global_step] = check.has_judged, bool(check.findings)

        def on_train_end(self, *_):
            moments["end"] = check.has_judged, bool(check.findings)

    moments, check = {}, Asked()
    model = Model(lambda m, x, y: plain_loss(m, x, y) + m.side(m.body(x)).detach().sum())
    fit(model, check, Asking(), max_steps=steps)
    assert next((when for when, (has, _) in moments.items() if has), None) == first_judged
    assert all(has_found for has_judged, has_found in moments.values() if has_judged)


def cut_the_body(model):
    model.body.register_forward_hook(lambda module, inputs, output: output.detach())


def stop_the_rate(model):
    model.optimizers().param_groups[0]["lr"] = 0


def replace_the_head(model):
    model.head = torch.nn.Linear(16, 3)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (cut_the_body, "no_gradient"),
        (stop_the_rate, "not_moving"),
        (replace_the_head, "not_optimized"),
    ],
)
def test_a_fault_that_begins_just_after_a_look_is_found_in_time(spoil, cause):
    class Spoiling(L.Callback):
        def on_train_batch_end(self, trainer, model, *_):
            if trainer.global_step == 65:
                spoil(model)

    check = UpdateCheck(on_finding="stop")
    fit(Model(), check, Spoiling(), max_steps=200)
    [finding] = check.findings
    # Ranks may take 16 updates more to tell each other.
    assert (finding.cause, finding.global_step - 65 <= 100 - 16) == (cause, True)


def test_parameters_of_any_type_and_layout():
    def odd_ones():
        types = torch.float8_e4m3fn, torch.float64, torch.complex128
        tensors = [torch.zeros(3, 4, dtype=each).t() for each in types]
        return torch.nn.ParameterList([*tensors, torch.zeros(0), torch.zeros(())])

    assert findings(Model(odd=odd_ones), max_steps=SHORT) == []


def test_findings_survive_a_checkpoint_and_a_copy():
    fit(stuck(), guard := Guard(gradient=False), max_steps=10).save_checkpoint("last.ckpt")
    resumed = Guard()
    resumed.load_state_dict(torch.load("last.ckpt", weights_only=True)["callbacks"]["Guard"])
    assert [finding.cause for finding in guard.findings] == ["not_moving"]
    assert resumed.findings == pickle.loads(pickle.dumps(guard)).findings == guard.findings


def test_an_allow_list_without_this_check_still_opens_a_guard():
    torch.save(Guard(update=UpdateCheck(patience=99)), file := io.BytesIO())
    with torch.serialization.safe_globals(
        [Guard, AnomalyLocator, GradientMeanCheck, MemoryTracker]
    ):
        assert torch.load(io.BytesIO(file.getvalue()), weights_only=True).update.patience == 99


def test_an_exception_in_a_watched_step_leaves_nothing_behind():
    def loss(model, x, y):
        if torch.overrides._get_current_function_mode_stack():
            raise KeyError("watched")
        model.zero_grad()
        model.manual_backward(plain_loss(model, x, y))
        model.optimizers().step()

    before = torch.overrides.has_torch_function, torch.autograd._engine_run_backward
    with pytest.raises(KeyError, match="watched"):
        fit(Model(loss, manual=True), UpdateCheck())
    assert (torch.overrides.has_torch_function, torch.autograd._engine_run_backward) == before
    assert torch.overrides._get_current_function_mode_stack() == []


def test_the_map_holds_each_layers_relative_update(monkeypatch):
    class Reference(L.Callback):
        def on_before_optimizer_step(self, trainer, model, optimizer):
            self.before = model.head.weight.detach().clone()

        def on_train_batch_end(self, trainer, model, *_):
            self.size = (model.head.weight - self.before).norm() / self.before.norm()

    records = {}
    monkeypatch.setattr(Outputs, "record", lambda _, name, record: records.update({name: record}))
    model = Model(head=lambda: torch.nn.Linear(16, 3, bias=False))
    fit(model, UpdateCheck(), reference := Reference(), logger=True, max_steps=33)
    shown = heat_map_tiles.assemble(records, heat_map_tiles.UPDATES)
    last = dict(zip(shown["names"], heat_map_tiles.decode(shown["cells"])[-3:], strict=True))
    assert last["side"] == 0
    assert last["head"] == pytest.approx(reference.size.item(), rel=0.15)


@pytest.mark.parametrize("is_alone", [False, True])
def test_an_ordinary_step_makes_no_sync_of_its_own(is_alone):
    def scenario(simulated):
        readings = []

        class Meter(L.Callback):
            def on_train_batch_end(self, *_):
                readings.append(simulated.syncs)

        model = Model(optimizer=lambda model: torch.optim.SGD(model.parameters(), lr=0.1))
        ours = UpdateCheck() if is_alone else Guard(gradient=False)
        fit(
            model,
            ours,
            Meter(),
            loader=make_loader(800),
            max_steps=90,
            **simulated.trainer_options(),
        )
        return torch.tensor(readings).diff()[56:].tolist(), ours.findings

    syncs, found = on_simulated_device(scenario)
    assert found == []
    assert set(syncs) == {0 if is_alone else 1}

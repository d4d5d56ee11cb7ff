"""What a device cannot do, or cannot undo, costs neither the checks nor the run."""

import math

import lightning as L
import pytest
import torch
import torch._dynamo  # or each fork imports it
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_guard import AnomalyLocator, GradientMeanCheck, Guard, GuardError
from lightning_guard.compat import cudnn
from tests.simulated_device import on_simulated_device
from tests.support import Notebook, alarms, quiet_trainer

BAD_BATCH = 5


class Regressor(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))

    def loss(self, features, targets):
        return F.mse_loss(self.net(features.log()), targets)

    def training_step(self, batch, batch_idx):
        return self.loss(*batch)

    def validation_step(self, batch, batch_idx):
        return self.net(batch[0])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05)


class Rotary(Regressor):
    def __init__(self):
        super().__init__()
        self.register_buffer("turns", torch.polar(torch.ones(2), torch.rand(2)))

    def loss(self, features, targets):
        pairs = torch.view_as_complex(features.log().unflatten(1, (2, 2)))
        return F.mse_loss(self.net(torch.view_as_real(pairs * self.turns).flatten(1)), targets)


class Spectral(Regressor):
    """Its complex buffer changes in every step, and so does a complex weight."""

    def __init__(self):
        super().__init__()
        self.shift = nn.Parameter(torch.ones(2, dtype=torch.complex64))
        self.register_buffer("average", torch.zeros(2, dtype=torch.complex64))

    def loss(self, features, targets):
        pairs = torch.view_as_complex(features.log().unflatten(1, (2, 2))) + self.shift
        self.average.mul_(0.9).add_(pairs.detach().mean(0), alpha=0.1)
        return F.mse_loss(self.net(torch.view_as_real(pairs).flatten(1)), targets)


class PreciseOutputs(Regressor):
    def validation_step(self, batch, batch_idx):
        error = (self.net(batch[0]) - batch[1]).cpu().double()
        return {"error": error, "vast": error * 1e100, "prediction": self.net(batch[0])}


class PreciseLoss(Regressor):
    def loss(self, features, targets):
        return F.mse_loss(self.net(features.log()).cpu().double(), targets.cpu().double())


class PreciseWeight(Regressor):
    """A part of the model stays on the CPU, for the sake of float64."""

    def __init__(self):
        super().__init__()
        self.on_cpu = [nn.Parameter(torch.ones(1, dtype=torch.float64))]

    def loss(self, features, targets):
        return super().loss(features, targets * 1) * self.on_cpu[0].float().to(self.device).sum()

    def configure_optimizers(self):
        return torch.optim.SGD([*self.parameters(), *self.on_cpu], 0.01)


def loader(spoilt=False):
    features = torch.rand(32, 4) + 0.5
    features[4 * BAD_BATCH + 1, 0] *= -1 if spoilt else 1
    return DataLoader(TensorDataset(features, torch.randn(32, 1)), 4)


def like_mps(simulated):
    """Besides float64, refuse the norm of a complex tensor. Return the Trainer's arguments."""

    def refuse_complex(result, tensors, *args, **kwargs):
        if any(t.is_complex() for t in (tensors if isinstance(tensors, list) else [tensors])):
            raise RuntimeError("norm ops are not supported for complex yet")
        return result

    aten = torch.ops.aten
    norms = aten.linalg_vector_norm, aten._foreach_norm, aten.norm
    simulated.faults |= dict.fromkeys(norms, refuse_complex)
    return simulated.trainer_options()


@pytest.mark.parametrize("kind", [Rotary, Spectral, PreciseOutputs, PreciseLoss, PreciseWeight])
def test_the_checks_stay_on_beside_values_that_mps_cannot_take(kind):
    def scenario(simulated):
        options = like_mps(simulated) | {"num_sanity_val_steps": 1}
        quiet_trainer(guard := Guard(), **options).fit(kind(), loader(), loader())
        with pytest.raises(GuardError) as caught:
            quiet_trainer(AnomalyLocator(), **options).fit(kind(), loader(spoilt=True), loader())
        return guard.findings, caught.value.finding

    healthy, fault = on_simulated_device(scenario)
    assert alarms(healthy) == []
    assert (fault.cause, fault.op, fault.batch_idx, fault.samples) == ("domain", "log", 5, [1])


class Cudnn:
    """CUDA's generator and the dropout of cuDNN's RNNs, kept as torch's RNN.cpp keeps them.

    Each is a counter, in a notebook since no rerun can put the real ones back by itself.
    """

    def __init__(self, simulated):
        self.states = Notebook()
        self.states.append((0, None))
        backend = torch.get_device_module(simulated.device)
        backend.get_rng_state = lambda device: torch.tensor([self.states.read()[-1][0]])
        backend.set_rng_state = lambda state, device: self.states.append((int(state), None))
        cudnn._is_for_cudnn = lambda weight: True

    def draw(self):
        offset, mask = self.states.read()[-1]
        self.states.append((offset + 1, mask))
        return offset

    def next_mask(self):
        mask = self.states.read()[-1][1]
        mask = 100 * self.draw() if mask is None else mask + 1
        self.states.append((self.states.read()[-1][0], mask))
        return mask


class Recurrent(Regressor):
    def __init__(self, library, layers=2, fatal_mask=None):
        super().__init__()
        self.library, self.fatal_mask, self.masks = library, fatal_mask, []
        self.rnn = nn.GRU(4, 4, layers, dropout=0.5).requires_grad_(False)

    def loss(self, features, targets):
        self.masks.append(mask := self.library.next_mask())
        factor = math.nan if mask == self.fatal_mask else 1 + mask % 7 / 10
        return super().loss(features, targets) * factor

    def validation_step(self, batch, batch_idx):
        self.library.draw()
        return super().loss(*batch)


@pytest.mark.filterwarnings("ignore:lightning_guard warning", "ignore:dropout option")
@pytest.mark.parametrize("layers", [1, 2])
def test_no_rerun_changes_the_masks_of_a_healthy_run(layers):
    """The later gradient checks and the NaN in validation would each be a reason for one."""

    def scenario(simulated, is_guarded):
        module = Recurrent(Cudnn(simulated), layers)
        guard = Guard(gradient=GradientMeanCheck(every_n_steps=9), memory=False)
        options = simulated.trainer_options() | {"max_epochs": 2}
        quiet_trainer(*[guard] * is_guarded, **options).fit(module, loader(), loader(spoilt=True))
        return module.masks, [f.summary for f in guard.findings]

    masks, summaries = on_simulated_device(scenario, True)
    assert masks == on_simulated_device(scenario, False)[0] == list(range(16))
    assert summaries[0].startswith("The gradient is repeatable")
    assert ["cuDNN" in summary for summary in summaries[1:3]] == [True, True]


def test_masks_that_an_earlier_fit_has_seeded_are_no_alarm():
    def scenario(simulated):
        (library := Cudnn(simulated)).next_mask()
        check = GradientMeanCheck()
        quiet_trainer(check, **simulated.trainer_options()).fit(Recurrent(library), loader())
        return [finding.cause for finding in check.findings]

    assert on_simulated_device(scenario) == ["verified"]


def test_a_nan_that_follows_a_mask_is_not_blamed_on_the_hardware():
    def scenario(simulated):
        module = Recurrent(Cudnn(simulated), fatal_mask=3)
        with pytest.raises(GuardError) as caught:
            quiet_trainer(AnomalyLocator(), **simulated.trainer_options()).fit(module, loader())
        return caught.value.finding

    finding = on_simulated_device(scenario)
    assert (finding.cause, finding.batch_idx) == ("not_reproducible", 3)
    assert "other dropout masks: cuDNN" in finding.summary
    assert "hardware" not in finding.hint

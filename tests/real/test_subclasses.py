"""Batches, weights and optimizer states that are no plain tensors get every check."""

import time
from pathlib import Path

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from lightning_guard import AnomalyLocator, Guard, GuardError
from tests.support import alarms, assert_identical, quiet_trainer

pytestmark = [pytest.mark.real_models, pytest.mark.filterwarnings("ignore::UserWarning:torch")]


class Regressor(L.LightningModule):
    def __init__(self, optimizer=torch.optim.AdamW):
        super().__init__()
        self.stem, self.head = nn.Linear(128, 256, bias=False), nn.Linear(256, 64)
        self.optimizer = optimizer

    def training_step(self, batch, batch_idx):
        hidden = self.stem(batch["features"].log()).float().tanh()
        return F.mse_loss(self.head(hidden), batch["targets"])

    def configure_optimizers(self):
        return self.optimizer([p for p in self.parameters() if p.requires_grad], lr=1e-3)


def tensordict():
    from tensordict import TensorDict

    return Regressor(), lambda batch: TensorDict(batch, batch_size=[8])


def int8_weights():
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    quantize_((module := Regressor()).stem, Int8WeightOnlyConfig())
    return module, dict


def nf4_weights():
    from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import linear_nf4, to_nf4

    stem = (module := Regressor()).stem
    stem.weight = nn.Parameter(to_nf4(stem.weight.detach(), 64, 64), requires_grad=False)
    stem.forward = lambda features: linear_nf4(features, stem.weight)
    return module, dict


def optimizer_8bit():
    from torchao.optim import AdamW8bit

    return Regressor(AdamW8bit), dict


def optimizer_4bit():
    from torchao.optim import AdamW4bit

    return Regressor(AdamW4bit), dict


PROGRAMS = [tensordict, int8_weights, nf4_weights, optimizer_8bit, optimizer_4bit]


def fit(program, *callbacks, bad_batch=None):
    torch.manual_seed(0)
    module, wrap = program()
    batches = [
        {"features": 1 + torch.rand(8, 128), "targets": torch.rand(8, 64)} for _ in range(60)
    ]
    if bad_batch is not None:
        batches[bad_batch]["features"][3, 0] = -1
    loader = DataLoader(list(range(60)), None, collate_fn=lambda n: wrap(batches[n]))
    quiet_trainer(*callbacks).fit(module, loader)
    return module.head.state_dict()


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_healthy_run_is_verified_and_unchanged(program):
    assert_identical(fit(program, guard := Guard()), fit(program))
    assert [finding.cause for finding in guard.findings] == ["verified"]


@pytest.mark.filterwarnings("ignore:lightning_guard warning")
@pytest.mark.parametrize("action", ["skip", "rollback"])
@pytest.mark.parametrize("program", PROGRAMS)
def test_a_nan_gets_its_line_and_sample(program, action):
    guard = Guard(anomaly=AnomalyLocator(on_finding=action))
    weights = fit(program, guard, bad_batch=30)
    [finding] = alarms(guard.findings)
    assert (finding.op, finding.samples, finding.batch_idx) == ("log", [3], 30)
    assert all(each.isfinite().all() for each in weights.values())


def test_pyarrow_writes_each_file_once():
    import pyarrow
    import pyarrow.parquet

    class Writing(Regressor):
        def training_step(self, batch, batch_idx):
            if batch_idx in (0, 30):
                table = pyarrow.table({"first": batch["features"][0].tolist()})
                pyarrow.parquet.write_table(table, f"{time.time_ns()}.parquet")
            return super().training_step(batch, batch_idx)

    with pytest.raises(GuardError) as caught:
        fit(lambda: (Writing(), dict), Guard(), bad_batch=30)
    assert caught.value.finding.op == "log"
    assert len(list(Path().glob("*.parquet"))) == 2

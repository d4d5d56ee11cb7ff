"""What only a real accelerator's libraries can show."""

import pytest
import torch
from torch import nn

from lightning_guard import GradientMeanCheck, Guard, verify_gradients
from tests.checks.anomaly.programs import Model, make_loader
from tests.support import assert_identical, quiet_trainer, run_state

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


def test_cudas_rnn_dropout_keeps_its_masks():
    def loss(module, features, targets):
        return module.net(module.rnn(features.unsqueeze(0))[0]).square().mean()

    guard, states = Guard(gradient=GradientMeanCheck(every_n_steps=3)), []
    for callbacks in ([guard], []):
        module = Model(loss)
        module.rnn = nn.GRU(6, 6, num_layers=2, dropout=0.5)
        (trainer := quiet_trainer(*callbacks, accelerator="cuda")).fit(module, make_loader())
        states.append(run_state(trainer) | {"device": torch.cuda.get_rng_state()})
    assert_identical(*states)
    assert guard.findings[0].cause == "verified"
    assert "cuDNN" in guard.findings[1].summary


def test_a_triton_kernel_on_cuda_compiles_in_a_probe_and_gets_no_cpu_tensor(monkeypatch, tmp_path):
    triton = pytest.importorskip("triton")
    global tl
    tl = pytest.importorskip("triton.language")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))

    @triton.jit
    def doubling(source, target, count):
        places = tl.arange(0, 128)
        tl.store(target + places, 2 * tl.load(source + places, places < count), places < count)

    def loss(model, batch):
        doubling[(1,)](batch, doubled := torch.empty_like(batch), batch.numel())
        return model(doubled).square().mean()

    report = verify_gradients(nn.Linear(6, 1).cuda(), torch.randn(8, 6), loss)
    assert report, report
    assert "runs code outside torch" in report.finding.summary

"""Libraries that build the Trainer or the batches themselves train as they would without us."""

import lightning as L
import numpy as np
import pytest
import torch

from lightning_guard import ExactAccumulation, Guard, read_findings
from tests.real import programs
from tests.real.test_forecasters import fit_neuralforecast, fit_pytorch_forecasting, sales
from tests.support import assert_identical, quiet_trainer

pytestmark = [pytest.mark.real_models, pytest.mark.filterwarnings("ignore")]


def neuralforecast(name):
    return lambda callbacks, root: fit_neuralforecast(sales(), root, callbacks, name, max_steps=4)


def pytorch_forecasting(callbacks, root):
    return fit_pytorch_forecasting(sales(), callbacks)


def scvi_tools(name):
    def fit(callbacks, root):
        import anndata
        import scvi

        scvi.settings.seed = 0
        rng = np.random.default_rng(0)
        cells = anndata.AnnData(rng.poisson(2, (256, 40)).astype("float32"))
        cells.obs["kind"] = rng.choice(["a", "b", "unknown"], 256)
        kind = getattr(scvi.model, name)
        labels = {"labels_key": "kind", "unlabeled_category": "unknown"} if name == "SCANVI" else {}
        kind.setup_anndata(cells, **labels)
        model = kind(cells, n_hidden=16)
        options = {"accelerator": "cpu", "default_root_dir": root, "enable_progress_bar": False}
        model.train(2, batch_size=64, callbacks=callbacks, **options)
        return model.module

    return fit


def chemprop(callbacks, root):
    from chemprop import data, models, nn

    smiles = ["CCO", "c1ccccc1O", "CC(=O)N", "C", "CCCCCl", "OC1CCCC1", "N#CC=C", "CC(C)CO"] * 3
    points = [data.MoleculeDatapoint.from_smi(s, np.array([len(s) / 4])) for s in smiles]
    loader = data.build_dataloader(data.MoleculeDataset(points), batch_size=8, seed=0)
    model = models.MPNN(
        nn.BondMessagePassing(d_h=16), nn.MeanAggregation(), nn.RegressionFFN(input_dim=16)
    )
    quiet_trainer(*callbacks, max_epochs=3).fit(model, loader)
    return model


def lora(callbacks, root):
    module, loader = programs.lora_model()
    quiet_trainer(*callbacks).fit(module, loader)
    return module


@pytest.mark.parametrize(
    ("fit", "verdict"),
    [
        (neuralforecast("MLP"), "not_checked"),
        (neuralforecast("NHITS"), "not_checked"),
        (neuralforecast("LSTM"), "not_checked"),
        (pytorch_forecasting, "verified"),
        (scvi_tools("SCVI"), "batch_coupled"),
        (scvi_tools("SCANVI"), "batch_coupled"),
        (chemprop, "not_checked"),
        (lora, "verified"),
    ],
)
def test_a_library_trains_quietly_and_bit_identically(fit, verdict, tmp_path):
    states = []
    for callbacks in ([Guard()], []):
        L.seed_everything(0, verbose=False)
        states.append((fit(callbacks, tmp_path).state_dict(), torch.get_rng_state()))
    assert_identical(*states)
    assert [(f.cause, f.severity) for f in read_findings(tmp_path)] == [(verdict, "note")]


def test_exact_accumulation_on_padded_text():
    class Counting(programs.Finetuner):
        def training_step(self, batch, batch_idx):
            count = (batch["labels"][:, 1:] != -100).sum()
            return {"loss": self.model(**batch).loss, "count": count}

        def on_before_optimizer_step(self, optimizer):
            self.gradient = torch.cat([p.grad.flatten() for p in self.parameters()])

    def gradient(size, *callbacks):
        module, loader = programs.language_model()
        loader = torch.utils.data.DataLoader(loader.dataset, size, collate_fn=loader.collate_fn)
        module = Counting(module.model).eval()
        quiet_trainer(*callbacks, accumulate_grad_batches=12 // size).fit(module, loader)
        return module.gradient.double()

    whole, guard = gradient(12), Guard(exact_accumulation=True)
    assert (gradient(2, guard) - whole).norm() < 1e-5 * whole.norm()
    assert [finding.cause for finding in guard.findings] == ["verified"]
    assert (gradient(3, ExactAccumulation()) - whole).norm() < 1e-5 * whole.norm()
    assert (gradient(2) - whole).norm() > 0.05 * whole.norm()

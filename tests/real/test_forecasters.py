"""Two libraries that deal with a NaN loss themselves, each in its own way."""

import numpy as np
import pytest
import torch

from lightning_guard import Guard, read_findings
from tests.support import alarms, quiet_trainer

pytestmark = [pytest.mark.real_models, pytest.mark.filterwarnings("ignore")]

SERIES, LENGTH, BAD_SERIES = 12, 48, 7


def sales(fault=None):
    import pandas as pd

    days = np.arange(LENGTH)
    noise = np.random.default_rng(0).random((SERIES, LENGTH))
    values = (3 + np.sin(days / 3 + np.arange(SERIES)[:, None]) + noise / 5).astype("float32")
    if fault is not None:
        values[BAD_SERIES, 20:30] = fault
    columns = {"unique_id": np.arange(SERIES).repeat(LENGTH), "ds": np.tile(days, SERIES)}
    return pd.DataFrame(columns | {"y": values.flatten()})


def fit_neuralforecast(frame, root, callbacks=None, name="MLP", **options):
    from neuralforecast import NeuralForecast, models

    settings = {"h": 4, "input_size": 8, "batch_size": 4, "max_steps": 60, "logger": False}
    settings |= {"hidden_size": 32} if name == "MLP" else {}
    settings |= {"accelerator": "cpu", "default_root_dir": str(root), "enable_progress_bar": False}
    callbacks = [Guard()] if callbacks is None else callbacks
    forecast = NeuralForecast([getattr(models, name)(**settings | options, callbacks=callbacks)], 1)
    forecast.fit(frame)
    return forecast.models[0]


def fit_pytorch_forecasting(frame, callbacks=None, **options):
    from pytorch_forecasting import DecoderMLP, TimeSeriesDataSet

    data = TimeSeriesDataSet(
        frame,
        time_idx="ds",
        target="y",
        group_ids=["unique_id"],
        max_encoder_length=8,
        max_prediction_length=4,
        time_varying_known_reals=["ds"],
        time_varying_unknown_reals=["y"],
        target_normalizer=None,
    )
    model = DecoderMLP.from_dataset(data, hidden_size=32, norm=False, dropout=0, **options)
    trainer = quiet_trainer(*([Guard()] if callbacks is None else callbacks), max_steps=60)
    trainer.fit(model, data.to_dataloader(batch_size=16))
    return model


def test_neuralforecast_with_a_bad_row(tmp_path):
    from neuralforecast.losses.pytorch import DistributionLoss

    with pytest.raises(ValueError, match="support"):
        fit_neuralforecast(sales(-2), tmp_path, loss=DistributionLoss("Poisson"))
    (finding,) = alarms(read_findings(tmp_path))
    assert "has negative values, such as -2" in finding.hint
    assert finding.evidence["dataset_indices"] == [BAD_SERIES]
    assert "Your line" not in str(finding)


def test_pytorch_forecasting_with_a_bad_row(tmp_path):
    from pytorch_forecasting.metrics import MultiHorizonMetric

    class LogError(MultiHorizonMetric):
        def loss(self, prediction, target):
            return (self.to_prediction(prediction) - target.log()).abs()

    with pytest.raises(RuntimeError):
        fit_pytorch_forecasting(sales(-2), loss=LogError())
    finding, ending = alarms(read_findings(tmp_path))
    assert (finding.op, finding.evidence["handled_by_step"]) == ("log", True)
    assert (ending.cause, ending.stage) == ("exception", "backward")


def test_neuralforecast_with_too_high_a_rate(tmp_path):
    from neuralforecast.losses.pytorch import MSE

    options = {"learning_rate": 1, "optimizer": torch.optim.SGD, "loss": MSE()}
    model = fit_neuralforecast(sales(), tmp_path, **options)
    found = {(f.cause, f.samples) for f in alarms(read_findings(tmp_path))}
    assert found == {("divergence", None), ("no_gradient", None)}
    # The climb has killed the ReLUs, so the second finding is true as well.
    hidden = torch.tensor(sales().y.to_numpy()).view(-1, 8)
    for layer in model.mlp:
        hidden = layer(hidden).relu()
    assert not hidden.any()


def test_pytorch_forecasting_with_too_high_a_rate(tmp_path):
    from pytorch_forecasting.metrics import RMSE

    with pytest.raises(RuntimeError, match="does not require grad"):
        fit_pytorch_forecasting(sales(), learning_rate=30, optimizer="sgd", loss=RMSE())
    warning, ending, _ = alarms(read_findings(tmp_path))  # the last is the exception's
    assert (warning.cause, ending.cause, ending.samples) == ("divergence", "divergence", None)

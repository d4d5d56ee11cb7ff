"""A Guard's options, in the forms in which people write them."""

import pickle

import pytest
import torch

from lightning_guard import AnomalyLocator, Guard, GuardWarning
from lightning_guard.cli.settings import read_settings
from lightning_guard.hosts.presets import presets
from tests.cli.models import build, settings
from tests.hosts.loop.programs import loader, network, quiet, regression, train


@pytest.mark.filterwarnings("ignore:.*cannot set the Trainer")
@pytest.mark.parametrize("name", presets())
def test_a_preset_is_what_the_command_line_makes_of_it(name):
    assert settings(Guard(preset=name)) == settings(Guard(**read_settings([f"--config={name}"])[0]))


def test_arguments_apply_on_top_of_a_preset():
    guard = Guard(preset="long_run", anomaly={"on_finding": "raise"}, gradient=False)
    assert (guard.anomaly.on_finding, guard.anomaly.patience, guard.gradient) == ("raise", 25, None)
    assert Guard(preset="long_run", anomaly=AnomalyLocator()).anomaly.patience == 10


def test_a_preset_says_what_only_a_command_line_can_set():
    with pytest.warns(GuardWarning, match="gradient_clip_val"):
        Guard(preset="sparse")


def test_each_ignored_cause_goes_to_its_check():
    given = Guard(
        ignore=["spike", "duplicate_samples"], anomaly={"ignore": ["domain"]}, memory=False
    )
    for guard in (given, pickle.loads(pickle.dumps(given))):
        assert guard.anomaly.ignore == ("domain", "spike")
        assert (guard.update.ignore, guard.gradient.ignore) == (("duplicate_samples",), ())


@pytest.mark.parametrize(
    "flag", ["--guard.ignore=[spike]", "--guard.ignore=spike", "--guard.ignore+=spike"]
)
def test_the_flag(flag):
    guard = build(flag, "--guard.ignore+=native").guard
    assert (guard.anomaly.ignore, guard.memory.ignore) == (("spike",), ("native",))


@quiet
def test_the_silence_line_silences():
    def findings_of(guard):
        model = network()
        optimizer, mean = torch.optim.SGD(model.parameters(), 0.01), regression(model)
        with guard.watch(model, optimizer) as watch:
            train(watch, lambda batch: mean(batch) * len(batch[0]), optimizer, loader())
        return guard.findings

    (finding,) = findings_of(Guard(ignore="spike"))
    assert finding.evidence["silence"] == 'Guard(ignore=["spike", "sum_reduction"])'
    assert findings_of(eval(finding.evidence["silence"])) == []


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"ignore": ["duplicate_sample"]}, "Did you mean 'duplicate_samples'"),
        ({"preset": "recovery"}, "Did you mean 'recover'"),
        ({"anomaly": {"on_findings": "skip"}}, "Did you mean 'on_finding'"),
        ({"memory": {"on_finding": "skip"}}, "must be one of 'raise', 'stop', 'warn'"),
    ],
)
def test_a_mistake_gets_the_nearest_names(options, advice):
    with pytest.raises(ValueError, match=advice):
        Guard(**options)


def test_hydra_makes_a_guard_that_keeps_nothing_of_hydras():
    hydra = pytest.importorskip("hydra")
    config = {
        "_target_": "lightning_guard.Guard",
        "ignore": ["spike"],
        "gradient": {"batch_sizes": [2, 4], "ignore": ["sum_reduction"]},
        "memory": {"enabled": False},
    }
    guard = hydra.utils.instantiate(config)
    del config["_target_"]
    assert settings(guard) == settings(Guard(**config))
    assert guard.memory is None
    assert b"omegaconf" not in pickle.dumps(guard)

import multiprocessing
import os
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from torch import nn

from lightning_guard import AnomalyLocator, read_findings, replay
from tests.checks.anomaly.programs import (
    SIZE,
    Model,
    fault,
    half_precision,
    log_loss,
    make_loader,
    plain_loss,
    root_loss,
)
from tests.support import assert_identical, quiet_trainer

ROW = 2 * SIZE + 1


@pytest.fixture
def bundle():
    return Path(fault(Model(log_loss), make_loader(bad=[ROW], value=0)).evidence["bundle"])


def unlucky(module, features, targets):
    kept = torch.nn.functional.dropout(torch.ones(SIZE), 0.1)
    return (module.net(features).flatten() / kept).mean()


def replay_unlucky(path, results):
    torch.manual_seed(123)
    results.put(replay(path, Model(unlucky)))


def test_a_random_fault_recurs_in_another_process():
    finding = fault(Model(unlucky), make_loader(batches=30))
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    process = context.Process(target=replay_unlucky, args=(finding.evidence["bundle"], results))
    process.start()
    again = results.get(timeout=120)
    process.join()
    assert (again.cause, again.line, again.samples) == (
        finding.cause,
        finding.line,
        finding.samples,
    )


def test_a_fix_gives_a_resolved_note_and_the_module_is_left_as_it_was(bundle):
    module = Model(plain_loss).eval()
    before = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    random_state = torch.get_rng_state()
    note = replay(bundle, module)
    assert (note.severity, note.cause, note.batch_idx) == ("note", "resolved", 2)
    assert_identical(module.state_dict(), before)
    assert torch.get_rng_state().equal(random_state)
    assert not module.training
    assert module._trainer is None


def test_a_fix_in_an_attribute_is_not_overwritten():
    def loss(module, features, targets):
        return log_loss(module, features + module.eps, targets)

    module = Model(loss)
    module.eps = 0.0
    finding = fault(module, make_loader(bad=[ROW], value=0))
    module.eps = 1e-6
    assert replay(finding.evidence["bundle"], module).cause == "resolved"


def test_float16_autocast_is_replayed_as_float16():
    loader = make_loader(bad=[ROW], value=1e6)
    finding = fault(Model(norm=True), loader, plugins=half_precision(1.0))
    again = replay(finding.evidence["bundle"], Model(norm=True))
    assert (again.cause, again.evidence["dtype"]) == ("overflow", "float16")


def test_it_loads_with_weights_only_and_holds_only_the_batch(bundle):
    content = torch.load(bundle, weights_only=True)
    assert (content["version"], content["precision"]) == (1, "32-true")
    assert content["versions"]["torch"] == torch.__version__
    assert bundle.is_absolute()
    assert os.listdir(bundle.parent) == [bundle.name]


@dataclass
class Scan:
    pixels: torch.Tensor

    def normalised(self):
        return self.pixels.log()


def test_the_caller_rebuilds_a_custom_type():
    class Scanning(Model):
        def training_step(self, batch):
            return self.net(batch.normalised()).mean()

    batches = (Scan(features) for features, _ in make_loader(bad=[ROW], value=0))
    path = fault(Scanning(), batches).evidence["bundle"]
    with pytest.raises(ValueError, match=r"test_replay\.Scan.*rebuild_batch"):
        replay(path, Scanning())
    assert replay(path, Scanning(), rebuild_batch=lambda fields: Scan(**fields)).op == "log"


def flip_a_weight(data):
    inside = data.index(b"/data/0") + 200
    return data[:inside] + bytes([data[inside] ^ 255]) + data[inside + 1 :]


@pytest.mark.parametrize(
    "damage", [lambda data: data[: len(data) // 2], lambda data: b"", flip_a_weight]
)
def test_a_damaged_bundle(bundle, damage):
    bundle.write_bytes(damage(bundle.read_bytes()))
    with pytest.raises(ValueError, match="damaged"):
        replay(bundle, Model())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda content: content | {"version": 2}, "Upgrade lightning_guard"),
        (lambda content: content | {"extra": Scan(None)}, "could run code"),
        (lambda content: {"state_dict": {}}, "not a replay bundle"),
        (lambda content: {k: v for k, v in content.items() if k != "buffers"}, "lacks buffers"),
    ],
)
def test_another_kind_of_file(bundle, change, message):
    torch.save(change(torch.load(bundle)), bundle)
    with pytest.raises(ValueError, match=message):
        replay(bundle, Model())


def test_a_different_model(bundle):
    module = Model()
    module.net[3] = nn.Linear(8, 2)
    with pytest.raises(
        ValueError, match=r"different model.*net.3.weight is \[2, 8\] and not \[1, 8\]"
    ):
        replay(bundle, module)


@pytest.mark.parametrize("options", [{"max_bundles": 0}, {"max_bundle_mb": 1e-4}])
def test_bundles_can_be_off_or_too_large(options, tmp_path):
    finding = fault(Model(), make_loader(bad=[ROW]), AnomalyLocator(**options))
    assert "bundle" not in finding.evidence
    assert not (tmp_path / "guard" / "bundles").exists()


@pytest.mark.filterwarnings("ignore:lightning_guard warning")
def test_the_count_is_capped(tmp_path):
    loader = make_loader(bad=[1], value=0)
    loader.dataset.tensors[0][9, 2] = float("nan")
    locator = AnomalyLocator(on_finding="skip", max_bundles=1)
    quiet_trainer(locator).fit(Model(root_loss), loader)
    assert ["bundle" in finding.evidence for finding in locator.findings] == [True, False]


def test_a_remote_log_directory(tmp_path):
    root = f"memory://{tmp_path.name}"
    finding = fault(Model(), make_loader(bad=[ROW]), default_root_dir=root)
    assert finding.evidence["bundle"].startswith("memory://")
    assert read_findings(root) == [finding]
    assert replay(finding.evidence["bundle"], Model()).cause == "bad_input"

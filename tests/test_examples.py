"""Every example runs, and does what it says."""

import re
import runpy
import sys
import types

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import TensorDataset

from lightning_guard import GuardError, read_findings
from tests.checks.gradient.models import blamed_code
from tests.support import ROOT, alarms

EXAMPLES = ROOT / "examples"

pytestmark = pytest.mark.filterwarnings("ignore:lightning_guard (warning|error)")


def main_of(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name=name)["main"]


@pytest.mark.parametrize("name", sorted(path.stem for path in EXAMPLES.glob("*.py")))
def test_example(name, request):
    """A new example fails here until it has a `check_` function."""
    globals()[f"check_{name}"](main_of(name), request)


def shape_of(report):
    """Keep what every machine prints alike: rounding decides when and where a run goes NaN."""
    report = re.sub(r"\S*/(examples|guard)/", r"\1/", report)
    report = re.sub(r" \(the first of \d+ elements\)|bundles/\S+|index \[.*?\]", "", report)
    report = re.sub(r"(?m)^  (When|Sample|Rows).*", r"\1", report)
    return " ".join(re.sub(r"loss is \S+", "", report).split())


def check_find_a_nan(main, request):
    finding, accuracy = main([])
    shown = re.search(
        r"```text\n(lightning_guard error.*?)```", (ROOT / "README.md").read_text(), re.S
    )
    assert shape_of(shown[1]) == shape_of(str(finding))
    assert finding.evidence["fix_verified"] is True
    assert accuracy > 0.95


def check_too_high_a_rate(main, request):
    error, locator, accuracy = main()
    assert error.finding.cause == "divergence"
    assert locator.rollbacks >= 1
    assert accuracy > 0.9


def check_wonderful_loss(main, request):
    ([finding], nonsense), (findings, text) = main()
    assert finding.cause == "target_leak"
    assert (findings, text) == ([], "Beautiful is better than ")
    assert nonsense != text


def test_the_demo_asks_torchvision_for_cifar_and_vgg(monkeypatch):
    requests = []

    def cifar(folder, train, download, transform):
        requests.append((folder, train, download))
        labels = torch.arange(640 if train else 50) % 10
        images = F.one_hot(labels, 3 * 32 * 32).view(-1, 3, 32, 32).float()
        return TensorDataset(10 * images, labels)

    def get_model(name, num_classes):
        requests.append(name)
        return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 32 * 32, num_classes))

    stand_in = types.SimpleNamespace(
        datasets=types.SimpleNamespace(CIFAR10=cifar),
        models=types.SimpleNamespace(get_model=get_model),
        transforms=types.SimpleNamespace(ToTensor=object),
    )
    main = main_of("find_a_nan")
    monkeypatch.setitem(sys.modules, "torchvision", stand_in)
    _, accuracy = main(["--model", "vgg19", "--data", "cifar10", "--epochs", "2"])
    assert requests[:3] == [("data", True, True), ("data", False, True), "vgg19_bn"]
    assert accuracy > 0.9  # one pixel gives the class away, and guessing gets 0.1


def check_survive_bad_batches(main, request):
    locator, replays = main()
    found = [(finding.phase, finding.cause) for finding in locator.findings]
    assert found == [("train", "domain"), ("train", "spike"), ("validation", "bad_input")]
    assert locator.dataset_indices == {"train": [77, 512, 1300, 1800], "validation": [5]}
    assert replays == ["domain", "resolved"]


def check_backbone_never_trains(main, request):
    ([finding], stunted), (after_the_fix, accuracy) = main()
    assert finding.cause == "no_gradient"
    assert blamed_code(finding) == "features = self.backbone(images).detach()"
    assert {name.split(".")[0] for name in finding.evidence["parameters"]} == {"backbone"}
    assert after_the_fix == []
    assert accuracy > max(0.9, stunted + 0.1)


def check_sparse_embedding(main, request):
    model = main(items=500, width=8, steps=60)
    assert model.largest_entry == 1
    assert model.errors[-1] < 0.6 * model.errors[0]


def check_hogwild(main, request):
    errors, distance = main(rows=500, steps=200, start_method="fork")
    assert errors["serial"] < 0.1 * errors["untrained"]
    assert errors["hogwild"] == pytest.approx(errors["serial"], rel=0.2)
    assert distance < 0.1


def check_batch_size_four(main, request):
    small, larger, fixed = main()
    assert [small.cause, larger.cause, fixed.cause] == ["verified", "not_repeatable", "verified"]
    assert (larger.module, larger.evidence["first_bad_size"]) == ("conv", 8)
    assert blamed_code(larger).startswith("grad_weight += uncleared_memory")
    assert larger.evidence["table"][-1]["gradient_norm"] > 1e35


def check_parallel_agreement(main, request):
    results = main()
    assert all(gap < 1e-6 and cause == "verified" for gap, cause in results["plain mean"].values())
    drifted = {name: cause for name, (gap, cause) in results["class weights"].items() if gap > 1e-4}
    assert drifted == {"accumulated": "uneven_weighting", "two processes": "uneven_weighting"}


def check_cli_train(main, request):
    with pytest.raises(GuardError) as caught:
        main(["fit", "--trainer.accelerator=cpu"])
    assert (caught.value.finding.batch_idx, caught.value.finding.samples) == (3, [4])
    presets = [f"--config={ROOT / 'configs' / name}.yaml" for name in ("cpu", "long_run", "sparse")]
    assert main(["fit", *presets]).guard.anomaly.skipped_batches == 1


def grow_ram():
    return main_of("growing_ram")(megabytes=20)


def check_growing_ram(main, request):
    (finding,), after_the_fix = request.getfixturevalue("isolate")(grow_ram)
    assert "shuffled_passes" in finding.evidence["holder"]
    assert finding.evidence["bytes_per_epoch"] == pytest.approx(20e6, rel=0.1)
    assert after_the_fix == []


def check_tensorboard_tour(main, request):
    main()
    found = {finding.check for finding in alarms(read_findings("lightning_logs/version_0"))}
    assert found >= {"anomaly", "gradient"}


def check_plain_loop(main, request):
    guard, accuracy, replays = main()
    assert [finding.cause for finding in alarms(guard.findings)] == ["domain"]
    assert guard.anomaly.dataset_indices == {"train": [77, 512]}
    assert replays == ["domain", "resolved"]
    assert accuracy > 0.8


def check_fabric_loop(main, request):
    (forgetful, high), (mended, low) = main()
    assert "stale_gradient" in [finding.cause for finding in forgetful]
    assert [finding.cause for finding in mended] == ["verified"]
    assert low < min(high, 1)

import re
import runpy
import sys
import types

import pytest
import torch
from torch.utils.data import TensorDataset

from tests.support import ROOT


def example(name):
    return types.SimpleNamespace(**runpy.run_path(str(ROOT / "examples" / f"{name}.py")))


def shape_of(report):
    """Keep what every machine prints alike: rounding decides when and where a run goes NaN."""
    report = re.sub(r"\S*/(examples|guard)/", r"\1/", report)
    report = re.sub(r" \(the first of \d+ elements\)|bundles/\S+", "", report)
    return re.sub(r"(?m)^(  (When|Samples|Rows) ).*", r"\1", report).strip()


def test_the_demo_finds_the_nan_prints_the_readmes_report_and_then_learns():
    finding, accuracy = example("find_a_nan").main([])
    shown = re.search(
        r"```text\n(lightning_guard error.*?)```", (ROOT / "README.md").read_text(), re.S
    )
    assert shape_of(shown[1]) == shape_of(str(finding))
    assert accuracy > 0.95


def test_the_demo_asks_torchvision_for_cifar_and_vgg(monkeypatch):
    requests = []

    def cifar(folder, train, download, transform):
        requests.append((folder, train, download))
        return TensorDataset(torch.rand(64, 3, 32, 32), torch.randint(10, (64,)))

    def get_model(name, num_classes):
        requests.append(name)
        return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 32 * 32, num_classes))

    stand_in = types.SimpleNamespace(
        datasets=types.SimpleNamespace(CIFAR10=cifar),
        models=types.SimpleNamespace(get_model=get_model),
        transforms=types.SimpleNamespace(ToTensor=object),
    )
    demo = example("find_a_nan")
    monkeypatch.setitem(sys.modules, "torchvision", stand_in)
    _, accuracy = demo.main(["--model", "vgg19", "--data", "cifar10", "--epochs", "1"])
    assert requests[:3] == [("data", True, True), ("data", False, True), "vgg19_bn"]
    assert 0 <= accuracy <= 1


@pytest.mark.filterwarnings("ignore:lightning_guard warning")
def test_a_run_survives_bad_batches():
    locator, replays = example("survive_bad_batches").main()
    found = [(finding.phase, finding.cause) for finding in locator.findings]
    assert found == [("train", "domain"), ("train", "spike"), ("validation", "bad_input")]
    assert locator.dataset_indices == {"train": [77, 512, 1300, 1800], "validation": [5]}
    assert replays == ["domain", "resolved"]

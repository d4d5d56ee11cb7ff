"""The demo's torchvision path, with a few made-up images in CIFAR-10's own file format."""

import hashlib
import pickle
import runpy
import urllib.request

import numpy as np
import pytest
import torch
from torch import nn

from tests.support import ROOT

pytestmark = pytest.mark.real_models

IMAGES_A_FILE = 4


@pytest.fixture
def demo():
    return runpy.run_path(str(ROOT / "examples" / "find_a_nan.py"))


@pytest.fixture
def cifar_folder(tmp_path, monkeypatch):
    """Write the unpacked archive, and give torchvision its checksums so that it fetches nothing."""
    from torchvision.datasets import CIFAR10

    def write(name, content):
        data = pickle.dumps(content)
        (tmp_path / CIFAR10.base_folder / name).write_bytes(data)
        return hashlib.md5(data).hexdigest()

    def images():
        pixels = np.random.randint(256, size=(IMAGES_A_FILE, 3 * 32 * 32), dtype=np.uint8)
        return {"data": pixels, "labels": list(range(IMAGES_A_FILE))}

    (tmp_path / CIFAR10.base_folder).mkdir()
    for split in ("train_list", "test_list"):
        files = [[name, write(name, images())] for name, _ in getattr(CIFAR10, split)]
        monkeypatch.setattr(CIFAR10, split, files)
    checksum = write(CIFAR10.meta["filename"], {"label_names": list("abcdefghij")})
    monkeypatch.setitem(CIFAR10.meta, "md5", checksum)
    monkeypatch.setattr(urllib.request, "urlopen", lambda *_, **__: pytest.fail("a download"))
    return str(tmp_path)


@pytest.mark.parametrize(("model", "convolutions"), [("vgg16", 13), ("vgg19", 16)])
def test_vgg_classifies_cifar10(demo, cifar_folder, model, convolutions):
    training, validation = demo["load_data"]("cifar10", cifar_folder)
    assert (len(training), len(validation)) == (5 * IMAGES_A_FILE, IMAGES_A_FILE)
    images, labels = next(iter(torch.utils.data.DataLoader(training, IMAGES_A_FILE)))
    assert (images.shape[1:], labels.tolist()) == ((3, 32, 32), [0, 1, 2, 3])

    network = demo["make_network"](model, channels=3)
    assert sum(isinstance(layer, nn.Conv2d) for layer in network[-1].modules()) == convolutions
    with torch.no_grad():
        logits = network(images)
    assert logits.shape == (IMAGES_A_FILE, 10)
    assert demo["fixed_log_loss"](logits, labels).isfinite()

"""Deep pretrained networks, whose rounding is far from a toy model's. Needs transformers."""

import pytest
import torch
import torch.nn.functional as F

from lightning_guard import verify_gradients

pytestmark = [pytest.mark.real_models, pytest.mark.parametrize("autocast", [False, True])]

TEXTS = [
    " ".join(["Every", "batch", "has", "samples", "of", "other", "lengths"][:n])
    for n in (7, 3, 5, 2)
]


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


def cause(model, batch, loss_fn, autocast):
    in_precision = torch.autocast("cpu", enabled=autocast)(loss_fn)
    return verify_gradients(model.train(), batch, in_precision).finding.cause


def test_a_text_encoder_with_a_tokenizers_batch(transformers, autocast):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    batch = transformers.AutoTokenizer.from_pretrained(name)(
        TEXTS, padding=True, return_tensors="pt"
    )
    batch["labels"] = torch.tensor([0, 1, 1, 0])
    assert cause(model, batch, lambda m, b: m(**b).loss, autocast) == "verified"
    assert cause(model, batch, lambda m, b: m(**b).logits.sum(), autocast) == "sum_reduction"


def test_a_language_model_with_a_token_mean(transformers, autocast):
    name = "distilbert/distilgpt2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, pad_token="<|endoftext|>")
    batch = tokenizer(TEXTS, padding=True, return_tensors="pt")
    batch["labels"] = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    assert cause(model, batch, lambda m, b: m(**b).loss, autocast) == "verified"


def test_a_deep_relu_network_with_batch_norm(transformers, autocast):
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    batch = F.interpolate(torch.randn(16, 3, 16, 16), 64, mode="bilinear"), torch.arange(16)

    def loss(model, batch):
        return F.cross_entropy(model(batch[0]).logits, batch[1])

    assert cause(model, batch, loss, autocast) == "batch_coupled"

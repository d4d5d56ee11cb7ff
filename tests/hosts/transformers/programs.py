"""Tiny random models, and Trainers for them."""

import pytest
import torch

transformers = pytest.importorskip("transformers")

WORDS, LENGTH = 32, 12


def language_model():
    config = transformers.LlamaConfig(
        vocab_size=WORDS,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        attention_dropout=0.1,
        use_cache=False,
    )
    return transformers.LlamaForCausalLM(config)


def translator():
    config = transformers.T5Config(
        vocab_size=WORDS,
        d_model=16,
        d_kv=8,
        d_ff=32,
        num_layers=1,
        num_heads=2,
        decoder_start_token_id=0,
    )
    return transformers.T5ForConditionalGeneration(config)


def texts(count=48, seed=0):
    """Padded rows of very different lengths. Each counts upwards from a random token."""
    generator, rows = torch.Generator().manual_seed(seed), []
    for _ in range(count):
        first, second = torch.randint(1, WORDS, (2,), generator=generator)
        mask = torch.arange(LENGTH) < torch.randint(4, LENGTH + 1, (), generator=generator)
        tokens = (second + torch.arange(LENGTH)) % (WORDS - 1) + 1
        tokens[0] = first
        labels = tokens.where(mask, -100)
        rows.append({"input_ids": tokens * mask, "attention_mask": mask.long(), "labels": labels})
    return rows


class Regressor(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(4, 1)

    def forward(self, features, labels):
        prediction = self.net(features.log()).squeeze(1)  # a negative feature gives NaN
        return {"loss": torch.nn.functional.mse_loss(prediction.float(), labels)}


def table(count=48, bad_rows=(), seed=0):
    features = torch.rand(count, 4, generator=torch.Generator().manual_seed(seed)) + 0.5
    labels = features.log().sum(1)
    features[list(bad_rows), 0] = -1
    return [{"features": x, "labels": y} for x, y in zip(features, labels, strict=True)]


def trainer_for(
    model,
    rows,
    *,
    kind=transformers.Trainer,
    arguments=transformers.TrainingArguments,
    eval_rows=None,
    callbacks=None,
    **options,
):
    defaults = {
        "output_dir": "out",
        "use_cpu": True,
        "report_to": "none",
        "disable_tqdm": True,
        "per_device_train_batch_size": 4,
        "num_train_epochs": 1,
        "learning_rate": 1e-2,
        "save_strategy": "no",
        "logging_steps": 2,
        "dataloader_pin_memory": False,
        "eval_strategy": "epoch" if eval_rows else "no",
    }
    args = arguments(**defaults | options)
    return kind(model, args, train_dataset=rows, eval_dataset=eval_rows, callbacks=callbacks)


def outcome(trainer):
    """Return what watching must not change."""
    logs = [
        {key: value for key, value in entry.items() if "loss" in key or key == "grad_norm"}
        for entry in trainer.state.log_history
    ]
    weights = [each.flatten().tolist() for each in trainer.model.parameters()]
    return logs, weights, torch.get_rng_state().tolist()

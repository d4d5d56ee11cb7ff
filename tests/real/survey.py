"""Train other people's architectures under a default Guard, and print what it says of each.

    make survey

The models are shrunk and have random weights. They go through transformers' Trainer for 16 batches,
two for each update.
"""

import contextlib
import io
import multiprocessing
import sys
import tempfile
import warnings
from collections import Counter

import pytest
import torch

from lightning_guard import Guard, GuardError

transformers = pytest.importorskip("transformers")

WORDS, LENGTH, ROWS = 128, 16, 64
TASKS = {
    "AutoModelForCausalLM": (
        "bart bloom codegen falcon gemma gemma2 gpt2 gpt_bigcode gpt_neox gptj granite llama "
        "mamba mistral mixtral mpt olmo opt phi phi3 qwen2 qwen3 stablelm starcoder2 xglm"
    ),
    "AutoModelForMaskedLM": "albert bert deberta-v2 distilbert electra modernbert roberta",
    "AutoModelForSeq2SeqLM": "bart mt5 pegasus t5",
    "AutoModelForSequenceClassification": "bert distilbert gpt2 llama modernbert roberta",
    "timm": "convnext_atto efficientnet_b0 mobilenetv3_small_050 regnetx_002 resnet10t test_vit",
}
SMALL = {
    16: "head_dim d_kv",
    32: "hidden_size d_model dim n_embd embedding_size word_embed_proj_dim pooler_hidden_size",
    64: "intermediate_size d_ff ffn_dim hidden_dim encoder_ffn_dim decoder_ffn_dim",
    2: (
        "num_hidden_layers num_layers num_decoder_layers encoder_layers decoder_layers "
        "num_attention_heads num_key_value_heads encoder_attention_heads decoder_attention_heads"
    ),
    8: "rotary_dim",
    WORDS: "vocab_size",
    0: "pad_token_id decoder_start_token_id",
    1: "bos_token_id eos_token_id",
}


class ImageClassifier(torch.nn.Module):
    def __init__(self, name):
        import timm  # the suite collects this file too, without having it

        super().__init__()
        self.net = timm.create_model(name, num_classes=4)

    def forward(self, pixels, labels):
        return {"loss": torch.nn.functional.cross_entropy(self.net(pixels), labels)}


def shrunk(task, name):
    default = transformers.AutoConfig.for_model(name)
    is_setting = {
        *default.to_dict(),
        *default.attribute_map,
        "pad_token_id",
        "decoder_start_token_id",
    }
    sizes = {key: size for size, keys in SMALL.items() for key in keys.split() if key in is_setting}
    sizes |= {"num_attention_heads": 4} if name == "codegen" else {}  # it splits them in four
    return getattr(transformers, task).from_config(transformers.AutoConfig.for_model(name, **sizes))


def row(task, number):
    if task == "timm":
        return {"pixels": torch.randn(3, 160, 160), "labels": number % 4}
    mask = torch.arange(LENGTH) < torch.randint(6, LENGTH + 1, ())
    tokens = torch.randint(4, WORDS, (LENGTH,)) * mask
    labels = number % 2 if "Classification" in task else tokens.where(mask, -100)
    if "Masked" in task:
        is_hidden = mask & (torch.arange(LENGTH) % 3 == number % 3)
        tokens, labels = tokens.where(~is_hidden, 3), tokens.where(is_hidden, -100)
    return {"input_ids": tokens, "attention_mask": mask.long(), "labels": labels}


def findings_of(task, name):
    transformers.set_seed(0)
    model, guard = ImageClassifier(name) if task == "timm" else shrunk(task, name), Guard()
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.redirect_stderr(io.StringIO()),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        options = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
        args = transformers.TrainingArguments(
            folder, use_cpu=True, num_train_epochs=1, save_strategy="no", **options
        )
        trainer = transformers.Trainer(
            model, args, train_dataset=[row(task, n) for n in range(ROWS)]
        )
        with contextlib.suppress(GuardError), guard.watch(trainer):
            trainer.train()
    return guard.findings


def main():
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    transformers.Trainer  # noqa: B018 (is imported once, and not in every fork)
    totals = Counter()
    for task, names in TASKS.items():
        for name in (each for each in names.split() if each in (sys.argv[1:] or [each])):
            with multiprocessing.get_context("fork").Pool(1) as pool:
                findings = pool.apply(findings_of, (task, name))
            is_quiet = all(each.severity == "note" for each in findings)
            totals["quiet" if is_quiet else "with an alarm"] += 1
            totals["with a not_checked note"] += any(
                each.cause == "not_checked" for each in findings
            )
            print(task, name, *(each.cause for each in findings), flush=True)
            for each in findings:
                if each.cause not in ("verified", "batch_coupled"):
                    print(f"    {each.summary} {each.file}:{each.line}")
    print(dict(totals))


if __name__ == "__main__":
    main()

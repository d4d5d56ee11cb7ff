"""DistilGPT-2 under transformers' Trainer and TRL's, in scripts that know nothing of us."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from lightning_guard import read_findings

pytestmark = pytest.mark.real_models

BIN = Path(sys.executable).parent
SCRIPT = """
import hashlib, pathlib, sys
import datasets, peft, transformers, trl

NAME = "distilbert/distilgpt2"
WORDS = "the film was long and the actors were at their very best so see it twice".split()
rows = [{"text": " ".join(WORDS[n % 5 : 6 + n % 11] + [str(n)])} for n in range(32)]
data = datasets.Dataset.from_list(rows).train_test_split(8, seed=0)
options = dict(
    output_dir="out", use_cpu=True, bf16=False, per_device_train_batch_size=2, max_steps=3,
    gradient_accumulation_steps=2, eval_strategy="steps", eval_steps=2, save_strategy="no",
)
transformers.set_seed(0)
if sys.argv[1] == "trl":
    trainer = trl.SFTTrainer(
        NAME, trl.SFTConfig(**options), train_dataset=data["train"], eval_dataset=data["test"],
        peft_config=peft.LoraConfig(fan_in_fan_out=True, task_type="CAUSAL_LM"),
    )
else:
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME, pad_token="<|endoftext|>")
    data = data.map(lambda row: tokenizer(row["text"]))
    trainer = transformers.Trainer(
        transformers.AutoModelForCausalLM.from_pretrained(NAME),
        transformers.TrainingArguments(**options),
        transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
        data["train"], data["test"], processing_class=tokenizer,
    )
trainer.train()
weights = b"".join(p.detach().numpy().tobytes() for p in trainer.model.parameters())
logs = [{k: v for k, v in log.items() if "time" not in k and "second" not in k}
        for log in trainer.state.log_history]
result = f"{hashlib.sha256(weights).hexdigest()} {logs}"
pathlib.Path(f"{sys.argv[2]}{trainer.args.process_index}").write_text(result)
"""
TWO = ["torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
ACCELERATE = ["accelerate", "launch", "--num_processes=1"]


@pytest.mark.timeout(900)
@pytest.mark.parametrize(("kind", "launcher"), [("plain", ACCELERATE), ("trl", []), ("trl", TWO)])
def test_a_healthy_run_is_quiet_and_bit_identical(kind, launcher):
    Path("train.py").write_text(SCRIPT)
    os.environ |= {
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    plain = [BIN / launcher[0], *launcher[1:]] if launcher else [sys.executable]
    subprocess.run([*plain, "train.py", kind, "plain"], check=True)
    subprocess.run(
        [BIN / "lightning-guard", "run", *launcher, "train.py", kind, "guarded"], check=True
    )
    for rank in range(2 if launcher == TWO else 1):
        assert Path(f"guarded{rank}").read_text() == Path(f"plain{rank}").read_text()
    assert [finding.cause for finding in read_findings("out")] == ["verified"]

"""Use an installed copy as a newcomer would: the one line, the variable, the command and the tab.

`make test-wheel` and `make test-git` run this outside the checkout.
"""

import json
import os
import re
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import lightning_guard

BIN = Path(sys.executable).parent
PROGRAM = """
import lightning as L
import torch

class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(3, 1)
    def training_step(self, batch):
        return self.net(batch.log()).mean()
    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.cat([torch.ones(4, 3), torch.eye(4, 3)]), 4)
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)
"""
UNEDITED = """
import lightning as L
from model import Model

L.Trainer(devices=1, max_epochs=1).fit(Model())
print("The first fit has ended.")
"""
ONE_LINE = """
from lightning_guard import Guard

L.Trainer(callbacks=[Guard()], devices=1).fit(Model())
"""
WITH_TRANSFORMERS = """
import torch
from transformers import Trainer, TrainingArguments

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(3, 1)
    def forward(self, x):
        return {"loss": self.net(x.log()).mean()}

rows = [{"x": x} for x in torch.eye(4, 3)]
Trainer(Model(), TrainingArguments("out", use_cpu=True), train_dataset=rows).train()
"""


def fails_on_the_log(*command, **variables):
    options = {"env": os.environ | variables, "capture_output": True, "text": True, "timeout": 300}
    result = subprocess.run(command, **options)
    output = result.stdout + result.stderr
    assert result.returncode == 1, output
    assert "anomaly/domain" in output, output
    assert "model.py:10" in output, output
    return output


def check_the_tab():
    command = [BIN / "tensorboard", "--logdir=lightning_logs", "--host=127.0.0.1", "--port=0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(filter(None, (re.search(r"http://\S+/", line) for line in server.stderr)))[0]
            fetch = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
            for _ in range(60):
                tab = json.load(fetch(f"{url}data/plugins_listing"))["lightning_guard"]
                if tab["enabled"]:
                    break
                time.sleep(1)
            assert tab["enabled"]
            assert (
                b"render" in fetch(url + tab["loading_mechanism"]["module_path"].lstrip("/")).read()
            )
        finally:
            server.terminate()


def main():
    package = Path(lightning_guard.__file__).parent
    assert package.is_relative_to(sys.prefix), f"{package} is not the installed copy"
    assert (package / "py.typed").exists()
    Path("model.py").write_text(PROGRAM)
    Path("train.py").write_text(UNEDITED)
    Path("both.py").write_text(UNEDITED + ONE_LINE)  # one script, since importing torch is slow
    output = fails_on_the_log(sys.executable, "both.py", LIGHTNING_GUARD="long_run")
    assert "warning: anomaly/domain" in output, output  # the preset skips the batch
    assert "The first fit has ended." in output, output
    fails_on_the_log(BIN / "lightning-guard", "run", "train.py")
    fails_on_the_log(BIN / "lightning-guard", "fit", "--model=model.Model", "--trainer.devices=1")
    fails_on_the_log(BIN / "lightning-guard", "report", "lightning_logs")
    check_the_tab()
    print(f"The copy in {package} works.")


def check_transformers():
    Path("model.py").write_text(WITH_TRANSFORMERS)
    fails_on_the_log(BIN / "lightning-guard", "run", "model.py", HF_HUB_DISABLE_TELEMETRY="1")
    print("It guards transformers' Trainer.")


if __name__ == "__main__":
    check_transformers() if sys.argv[1:] == ["transformers"] else main()

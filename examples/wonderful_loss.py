"""A language model with a wonderful loss and no causal mask, and the same model with one.

It reads Python's own Zen. Without the mask, each position looks up the character that it is meant
to predict, so the loss falls towards 0 and the model cannot continue a sentence.

    python examples/wonderful_loss.py
"""

import codecs
import contextlib
import io
import logging
import tempfile
import warnings

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from lightning_guard import Guard

with contextlib.redirect_stdout(io.StringIO()):
    import this

TEXT = codecs.decode(this.s, "rot13").replace("\n", " ")
WIDTH, LENGTH = 48, 24


class LanguageModel(L.LightningModule):
    def __init__(self, is_causal):
        super().__init__()
        self.embed = nn.Embedding(128, WIDTH)
        self.positions = nn.Parameter(torch.randn(LENGTH, WIDTH))
        self.layer = nn.TransformerEncoderLayer(WIDTH, 4, 96, dropout=0.0, batch_first=True)
        self.head, self.is_causal = nn.Linear(WIDTH, 128), is_causal

    def forward(self, tokens):
        length = tokens.shape[1]
        mask = nn.Transformer.generate_square_subsequent_mask(length) if self.is_causal else None
        return self.head(self.layer(self.embed(tokens) + self.positions[:length], mask))

    def training_step(self, batch, batch_idx):
        logits = self(batch[:, :-1])
        return F.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)

    @torch.no_grad()
    def continued(self, text):
        while len(text) <= LENGTH:
            text += chr(self(torch.tensor([list(text.encode())]))[0, -1].argmax())
        return text


def train(log_dir, *, is_causal):
    L.seed_everything(0, verbose=False)
    windows = torch.tensor(list(TEXT.encode())).unfold(0, LENGTH + 1, 1)
    model, guard = LanguageModel(is_causal), Guard()
    trainer = L.Trainer(
        max_epochs=12,
        accelerator="cpu",
        callbacks=[guard],
        default_root_dir=log_dir,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, DataLoader(windows, batch_size=32, shuffle=True))
    text = model.continued("Beautiful")
    print(f"\nIt writes: {text!r}\n", flush=True)
    return guard.learning.findings, text


def main():
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", module="lightning")
    with tempfile.TemporaryDirectory() as scratch:
        print("Training without a causal mask ...\n", flush=True)
        before = train(scratch, is_causal=False)
        print("Training with one ...\n", flush=True)
        return before, train(scratch, is_causal=True)


if __name__ == "__main__":
    main()

"""Fill every panel of the Guard tab with a short run that has three bugs in it.

python examples/tensorboard_tour.py
tensorboard --logdir lightning_logs
"""

import lightning as L
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from lightning_guard import Guard, GuardError

PITCHES, FRAMES, FRAME_LENGTH, WIDTH = 8, 8, 512, 48


def tones(count):
    """Return noisy tones, their pitches, and which few of them to fade in."""
    pitch = torch.randint(PITCHES, (count,))
    phase = torch.arange(FRAMES * FRAME_LENGTH) * (pitch[:, None] + 1) * 0.1
    audio = 0.13 * phase.sin() + torch.randn(phase.shape)
    return TensorDataset(audio, pitch, torch.arange(count) % 150 == 149)


class Spectrogram(nn.Module):
    def forward(self, audio):
        frames = audio.unflatten(1, (FRAMES, FRAME_LENGTH))
        power = torch.fft.rfft(frames).abs().square()
        log_power = power.log()
        return log_power.mean(dim=1)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 2 * WIDTH)
        self.down = nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))


class PitchClassifier(L.LightningModule):
    """Sums its loss, keeps every batch, and in time masks a whole frame and takes its log."""

    def __init__(self):
        super().__init__()
        self.spectrogram = Spectrogram()
        self.embed = nn.Linear(FRAME_LENGTH // 2 + 1, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(5)))
        self.head = nn.Linear(WIDTH, PITCHES)
        self.heard = []

    def forward(self, audio):
        features = self.embed(self.spectrogram(audio) - 5.7)
        return self.head(self.blocks(features))

    def training_step(self, batch, batch_idx):
        audio, pitch, fade_in = batch
        silence = torch.arange(audio.shape[1], device=self.device) < 80 * self.current_epoch
        audio = audio.masked_fill(fade_in[:, None] & silence, 0)
        self.heard.append(audio)
        loss = F.cross_entropy(self(audio), pitch, reduction="sum")
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        audio, pitch, _ = batch
        self.log("val_loss", F.cross_entropy(self(audio), pitch))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=3e-4)


def main():
    L.seed_everything(0)
    train = DataLoader(tones(960), 32, shuffle=True, num_workers=1, persistent_workers=True)
    validation = DataLoader(tones(640), 32)
    trainer = L.Trainer(
        callbacks=[Guard()],
        max_epochs=10,
        gradient_clip_val=110.0,
        log_every_n_steps=2,
        accelerator="cpu",
        enable_checkpointing=False,
    )
    try:
        trainer.fit(PitchClassifier(), train, validation)
    except GuardError:
        print("The guard stopped the run. Now open: tensorboard --logdir lightning_logs")


if __name__ == "__main__":
    main()

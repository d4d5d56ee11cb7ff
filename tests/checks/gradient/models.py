"""A model with a part for every loss in these tests, and a batch for it."""

import linecache

import torch
from torch import nn


class Parts(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(10, 24), nn.ReLU(), nn.Linear(24, 12))
        self.head = nn.Linear(12, 4)
        self.score = nn.Linear(12, 1)
        self.embed = nn.Embedding(30, 12)
        self.words = nn.Linear(12, 30)
        self.lstm = nn.LSTM(12, 12)
        self.gru = nn.GRU(12, 12, num_layers=2, dropout=0.3, batch_first=True)
        self.attention = nn.TransformerEncoderLayer(12, 2, 24, dropout=0.1)
        self.norm = nn.BatchNorm1d(12, track_running_stats=False)
        self.register_buffer("positions", torch.randn(400, 1, 12))

    def forward(self, x):
        return self.head(self.body(x))


class Batch:
    """An object that holds tensors, as many data libraries use."""

    def __init__(self, size=16):
        self.x, self.other = torch.randn(size, 10), torch.randn(size, 10)
        self.label, self.value = torch.randint(4, (size,)), torch.randn(size)
        self.lengths = torch.randint(2, 8, (size,))
        self.mask = torch.arange(7) < self.lengths[:, None]
        self.tokens = torch.randint(1, 30, (size, 7)) * self.mask


def blamed_code(finding):
    return linecache.getline(finding.file or "", finding.line or 0).strip()

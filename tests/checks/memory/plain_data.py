"""A dataset for spawned workers, which start sooner without Lightning to import."""

import torch

OPEN = []  # no code names it, as with a library's registry


class Hoard(torch.utils.data.Dataset):
    def __init__(self):
        self.kept = []

    def __len__(self):
        return 10

    def __getitem__(self, index):
        self.kept.append(torch.ones(250_000))
        return index

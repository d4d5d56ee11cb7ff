"""ResNet-50 and a transformer of GPT-2's size, with random weights and data."""

import torch
import torch.nn.functional as F
from torch import nn


def convolution(inputs, outputs, kernel, stride=1):
    layer = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs))


class Bottleneck(nn.Module):
    def __init__(self, inputs, width, stride):
        super().__init__()
        self.body = nn.Sequential(
            convolution(inputs, width, 1),
            nn.ReLU(inplace=True),
            convolution(width, width, 3, stride),
            nn.ReLU(inplace=True),
            convolution(width, 4 * width, 1),
        )
        is_alike = stride == 1 and inputs == 4 * width
        self.shortcut = nn.Identity() if is_alike else convolution(inputs, 4 * width, 1, stride)

    def forward(self, x):
        return F.relu(self.body(x) + self.shortcut(x))


def resnet50(size):
    base = channels = 64 // size.shrink
    layers = [convolution(3, base, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    for stage, blocks in enumerate((3, 4, 6, 3)[: size.depth + 1]):
        for block in range(min(blocks, size.depth)):
            layers.append(Bottleneck(channels, base << stage, 2 if stage and not block else 1))
            channels = 4 * base << stage
    net = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000))
    return net.to(memory_format=torch.channels_last)


def images(size):
    samples, side = 128 // size.shrink, max(224 // size.shrink, 16)
    pixels = torch.randn(samples, 3, side, side).to(memory_format=torch.channels_last)
    return pixels, torch.randint(1000, (samples,))


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.attend = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        heads = self.attend(x).unflatten(-1, (3, 12, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.merge(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Gpt2(nn.Module):
    def __init__(self, size):
        super().__init__()
        width = 768 // size.shrink
        self.words = nn.Embedding(words_and_length(size)[0], width)
        self.places = nn.Parameter(0.01 * torch.randn(words_and_length(size)[1], width))
        self.blocks = nn.Sequential(*(Block(width) for _ in range(size.depth)), nn.LayerNorm(width))
        nn.init.normal_(self.words.weight, std=0.02)

    def forward(self, tokens):
        return F.linear(self.blocks(self.words(tokens) + self.places), self.words.weight)


def words_and_length(size):
    return 50304 // size.shrink**2, 1024 // size.shrink


def texts(size):
    words, length = words_and_length(size)
    tokens = torch.randint(words, (max(8 // size.shrink, 4), length + 1))
    return tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous()


MODELS = {
    "ResNet-50": (resnet50, images, lambda weights: torch.optim.SGD(weights, 0.01, momentum=0.9)),
    "GPT-2": (Gpt2, texts, lambda weights: torch.optim.AdamW(weights, 1e-4, fused=True)),
}
"""Each has the makers of its net, of a batch and of its optimizer."""

"""Lightning programs around other people's models, written as their tutorials write them.

Each function returns a module and a loader. With `faulty`, one sample of the second batch is bad,
unless its docstring says otherwise. The libraries are imported late, so that this file can be
collected without them.
"""

import lightning as L
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits, load_sample_images
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

SIZE = 4
BATCHES = 3
BAD_ROW = SIZE + 2

REVIEWS = [
    ("A warm and funny film.", 1),
    ("Far too long, and nothing happens.", 0),
    ("I loved it.", 1),
    ("The worst script of the year, by far.", 0),
    ("Dull.", 0),
    ("Two fine actors at their very best.", 1),
    ("It wastes a good idea.", 0),
    ("See it twice, and bring a friend.", 1),
    ("Not one joke works.", 0),
    ("A small, perfect story about home.", 1),
    ("I left early.", 0),
    ("Beautiful from start to end.", 1),
]


class Finetuner(L.LightningModule):
    """Trains a transformers model on the loss that it computes itself."""

    def __init__(self, model):
        super().__init__()
        self.model = model.train()

    def training_step(self, batch, batch_idx):
        loss = self.model(**batch).loss
        self.log("loss", loss, batch_size=SIZE)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=2e-5)


def language_model(faulty=False):
    """The loss covers only the answers, and the faulty batch's were all cut off."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "distilbert/distilgpt2"
    tokenizer = AutoTokenizer.from_pretrained(name, pad_token="<|endoftext|>")

    def collate(rows):
        batch = tokenizer([REVIEWS[row][0] for row in rows], padding=True, return_tensors="pt")
        batch["labels"] = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
        prompt_length = 64 if faulty and BAD_ROW in rows else 1
        batch["labels"][:, :prompt_length] = -100
        return batch

    loader = DataLoader(range(len(REVIEWS)), SIZE, collate_fn=collate)
    return Finetuner(AutoModelForCausalLM.from_pretrained(name)), loader


def text_classifier(faulty=False):
    """One layer of the faulty model has activations that are too large for float16."""
    from transformers import (
        AutoModelForSequenceClassification,
        AutoTokenizer,
        DataCollatorWithPadding,
    )

    name = "distilbert/distilbert-base-uncased"
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForSequenceClassification.from_pretrained(name)
    if faulty:
        ffn = model.distilbert.transformer.layer[3].ffn
        ffn.lin1.weight.data *= 300
        ffn.lin2.weight.data *= 300
    rows = [{**tokenizer(text), "label": label} for text, label in REVIEWS]
    return Finetuner(model), DataLoader(rows, SIZE, collate_fn=DataCollatorWithPadding(tokenizer))


def speech_model(faulty=False):
    """The bad clip's transcript has more letters than the clip has frames."""
    from transformers import AutoModelForCTC, AutoProcessor

    name = "facebook/wav2vec2-base-960h"
    processor = AutoProcessor.from_pretrained(name)
    model = AutoModelForCTC.from_pretrained(name, ctc_loss_reduction="mean")
    model.freeze_feature_encoder()
    words = ["YES", "NO", "LEFT", "RIGHT", "STOP", "GO", "UP", "DOWN", "ON", "OFF", "ONE", "TWO"]
    if faulty:
        words[BAD_ROW] = "THIS TRANSCRIPT BELONGS TO A MUCH LONGER CLIP"

    def collate(rows):
        times = [torch.arange(7000 + 100 * row) / 16000 for row in rows]
        clips = [(t * (900 + 9000 * t + len(t))).sin().numpy() for t in times]
        batch = processor(audio=clips, sampling_rate=16000, padding=True, return_tensors="pt")
        text = processor.tokenizer([words[row] for row in rows], padding=True, return_tensors="pt")
        batch["labels"] = text.input_ids.masked_fill(text.attention_mask == 0, -100)
        return batch

    return Finetuner(model), DataLoader(range(len(words)), SIZE, collate_fn=collate)


class ImageClassifier(L.LightningModule):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def training_step(self, batch, batch_idx):
        images, labels = batch
        return F.cross_entropy(self.network(images), labels, label_smoothing=0.1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-3, momentum=0.9)


def vision_model(faulty=False):
    """The bad image decoded as black, so standardising it divides 0 by 0."""
    import timm

    photos = [torch.tensor(photo).permute(2, 0, 1) / 255 for photo in load_sample_images().images]
    labels = torch.arange(SIZE * BATCHES) % 2
    crops = [photos[n][:, 150:214, 40 * row : 40 * row + 64] for row, n in enumerate(labels)]
    if faulty:
        crops[BAD_ROW] = torch.zeros(3, 64, 64)
    images = torch.stack([(crop - crop.mean()) / crop.std() for crop in crops])
    network = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=2)
    return ImageClassifier(network), DataLoader(TensorDataset(images, labels), SIZE)


class GraphClassifier(L.LightningModule):
    def __init__(self):
        from torch_geometric.nn import GCN

        super().__init__()
        self.gcn = GCN(in_channels=5, hidden_channels=16, num_layers=2)
        self.head = nn.Linear(16, 2)

    def training_step(self, batch, batch_idx):
        from torch_geometric.nn import global_mean_pool
        from torch_geometric.utils import degree

        features = batch.x / degree(batch.edge_index[0], batch.num_nodes).unsqueeze(1)
        nodes = self.gcn(features, batch.edge_index)
        return F.cross_entropy(self.head(global_mean_pool(nodes, batch.batch)), batch.y)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-2)


def graph_model(faulty=False):
    """The graphs are rings, and the bad one also has an isolated node."""
    from torch_geometric.data import Data
    from torch_geometric.loader import DataLoader as GraphLoader
    from torch_geometric.utils import to_undirected

    def ring(row):
        nodes = torch.arange(5 + row)
        edges = to_undirected(torch.stack([nodes, nodes.roll(1)]))
        features = torch.randn(len(nodes) + (faulty and row == BAD_ROW), 5)
        return Data(x=features, edge_index=edges, y=torch.tensor([row % 2]))

    return GraphClassifier(), GraphLoader([ring(row) for row in range(SIZE * BATCHES)], SIZE)


class GAN(L.LightningModule):
    """Lightning's basic GAN, with the first paper's loss, on 8 x 8 digits."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.generator = nn.Sequential(
            *(nn.Linear(16, 64), nn.BatchNorm1d(64), nn.LeakyReLU(0.2, inplace=True)),
            *(nn.Linear(64, 64), nn.Tanh()),
        )
        self.discriminator = nn.Sequential(
            *(nn.Linear(64, 64), nn.LeakyReLU(0.2, inplace=True), nn.Linear(64, 1), nn.Sigmoid())
        )

    def training_step(self, batch, batch_idx):
        (images,) = batch
        optimizer_g, optimizer_d = self.optimizers()
        noise = torch.randn(len(images), 16).type_as(images)

        self.toggle_optimizer(optimizer_g)
        self.generated = self.generator(noise)
        loss_g = -torch.log(self.discriminator(self.generated)).mean()
        self.manual_backward(loss_g)
        optimizer_g.step()
        optimizer_g.zero_grad()
        self.untoggle_optimizer(optimizer_g)

        self.toggle_optimizer(optimizer_d)
        real = torch.log(self.discriminator(images))
        fake = torch.log(1 - self.discriminator(self.generated.detach()))
        loss_d = -(real + fake).mean()
        self.manual_backward(loss_d)
        optimizer_d.step()
        optimizer_d.zero_grad()
        self.untoggle_optimizer(optimizer_d)
        self.log_dict({"loss_g": loss_g, "loss_d": loss_d})

    def configure_optimizers(self):
        parts = (self.generator, self.discriminator)
        return [torch.optim.Adam(part.parameters(), 2e-4, betas=(0.5, 0.999)) for part in parts]


def gan(faulty=False):
    """The faulty run's learning rate is so high that the discriminator saturates."""
    images = torch.tensor(load_digits().data[: 16 * 12], dtype=torch.float32) / 8 - 1
    module = GAN()
    if faulty:
        parts = (module.generator, module.discriminator)
        module.configure_optimizers = lambda: [torch.optim.Adam(p.parameters(), 0.1) for p in parts]
    return module, DataLoader(TensorDataset(images), 16)


def lora_model(faulty=False):
    """Adapters on a frozen language model. It has no fault."""
    from peft import LoraConfig, get_peft_model

    module, loader = language_model()
    config = LoraConfig(r=4, lora_dropout=0.05, target_modules=["c_attn"], fan_in_fan_out=True)
    return Finetuner(get_peft_model(module.model, config)), loader

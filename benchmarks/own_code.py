"""Models and datasets as users write them. Every contender, anyrank too, runs this same code."""

import os
import re
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

PHOTOS = Path(__file__).resolve().parents[1] / "outputs/bench/photos"
_MAX_TOKENS, _VOCABULARY = 128, 4096


class Rows(Dataset):
    def __init__(self, size: int = 100_000) -> None:
        self.features = torch.randn(size, 64, generator=torch.Generator().manual_seed(size))
        self.labels = self.features[:, :10].argmax(1)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return self.features[index], self.labels[index]


def mlp(width: int = 256, depth: int = 2) -> nn.Module:
    layers: list[nn.Module] = []
    for sizes in pairwise([64, *[width] * depth, 10]):
        layers += [nn.Linear(*sizes), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


class Focal(nn.Module):
    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        losses = nn.functional.cross_entropy(logits, labels, reduction="none")
        return ((1 - (-losses).exp()).square() * losses).mean()


def published(name: str, split: str) -> Any:
    """Only the arrays come from anyrank, whose reader knows more layouts than torchvision's."""
    from anyrank.data.images.published import load_published

    root = Path(os.environ.get("ANYRANK_DATA", "~/.cache/anyrank")).expanduser()
    train, test = load_published(name, root, download=True, mirror=None, timeout_s=540)
    return train if split == "train" else test


def write_photos(count: int = 12_000) -> None:
    """CIFAR-10 images, enlarged to JPEG files of 160 × 160."""
    from PIL import Image

    images, labels = published("cifar10", "train")
    for number in range(count):
        path = PHOTOS / str(labels[number]) / f"{number}.jpg"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(images[number]).resize((160, 160)).save(path, quality=90)


def photos() -> Any:
    from torchvision import datasets, transforms

    steps = [transforms.RandomResizedCrop(128), transforms.RandomHorizontalFlip()]
    steps += [transforms.ToTensor(), transforms.Normalize([0.45] * 3, [0.22] * 3)]
    return datasets.ImageFolder(PHOTOS, transforms.Compose(steps))


def resnet18() -> nn.Module:
    from torchvision import models

    return models.resnet18(num_classes=10)


class Paragraphs(Dataset):
    """Python's language reference, as its help() has it, with a token for each word and sign."""

    def __init__(self) -> None:
        from pydoc_data.topics import topics

        numbers: dict[str, int] = {}
        self.rows = []
        for paragraph in "\n\n".join(topics.values()).split("\n\n"):
            words = re.findall(r"\w+|[^\w\s]+", paragraph)[:_MAX_TOKENS]
            if len(words) >= 8:
                tokens = [numbers.setdefault(word, len(numbers)) for word in words]
                self.rows.append([1 + token % (_VOCABULARY - 1) for token in tokens])

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> dict[str, list[int]]:
        return {"input_ids": self.rows[index]}


def pad(samples: list[dict[str, list[int]]]) -> dict[str, Tensor]:
    rows = [torch.tensor(sample["input_ids"]) for sample in samples]
    tokens = nn.utils.rnn.pad_sequence(rows, batch_first=True)
    labels = tokens.masked_fill(tokens == 0, -100)
    return {"input_ids": tokens, "attention_mask": (tokens != 0).long(), "labels": labels}


def gpt2() -> nn.Module:
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_positions": _MAX_TOKENS, "n_embd": 256, "n_layer": 4, "n_head": 4}
    config = GPT2Config(vocab_size=_VOCABULARY, bos_token_id=0, eos_token_id=0, **sizes)
    config.use_cache = False
    return GPT2LMHeadModel(config)

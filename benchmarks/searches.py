"""Searches of 27 configs, each run of which trains for a few seconds. They need MNIST and CIFAR-10.

The tables are R's data sets of those names (modeldata, Ecdat, openintro, and ISLP's Bikeshare
without its partial counts), California's housing census, and ELENA's phonemes.
Halving's rule was chosen on `TUNING`, and then judged once on `ASIDE`.
"""

from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

CONTEXT, CHARACTERS = 32, 128


def characters(split: str) -> TensorDataset:
    """Python's language reference in blocks, each with the characters that follow its own."""
    lines = dict.fromkeys("".join(topics.values()).splitlines())  # Its topics overlap.
    text = torch.tensor(list(" ".join(" ".join(lines).split()).encode("ascii", "ignore")))
    blocks = text.unfold(0, CONTEXT + 1, CONTEXT + 1)
    blocks = blocks[(torch.arange(len(blocks)) % 24 == 0) == (split == "val")]
    return TensorDataset(blocks[:, :-1], blocks[:, 1:])


class Transformer(nn.Module):
    def __init__(self, width: int = 32, dropout: float = 0.0) -> None:
        super().__init__()
        self.embedding = nn.Embedding(CHARACTERS, width)
        self.places = nn.Parameter(torch.randn(CONTEXT, width))
        self.attention = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, width)
        )
        self.head = nn.Sequential(
            nn.LayerNorm(width), nn.Dropout(dropout), nn.Linear(width, CHARACTERS)
        )

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embedding(tokens) + self.places
        q, k, v = self.attention(x).unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        x = x + F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        return self.head(x + self.mlp(x))


class SmallNet(nn.Sequential):
    """For MNIST, in `benchmarks.sweeps`."""

    def __init__(self, dropout: float = 0.0) -> None:
        super().__init__(
            *(nn.Conv2d(1, 8, 5, stride=2), nn.ReLU(), nn.Conv2d(8, 16, 3, stride=2), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(400, 128), nn.ReLU(), nn.Dropout(dropout)),
            nn.Linear(128, 10),
        )


def next_character_loss(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def _table(file: str, target: str) -> str:
    return f"data=table data.path=TABLES/{file} data.target={target} data.val_fraction=0.2"


def _images(name: str, size: int) -> str:
    held_out = f"data.val_fraction={1000 / (size + 1000)} data.test_size=10"
    return f"data={name} data.train_size={size + 1000} {held_out} trainer.eval_batch_size=250"


_LANGUAGE = (
    f"data=custom data.train._target_={__name__}.characters +data.train.split=train "
    f"data.val._target_={__name__}.characters +data.val.split=val model=custom "
    f"model._target_={__name__}.Transformer task=custom "
    f"task._target_={__name__}.next_character_loss trainer.eval_batch_size=128"
)
TUNING = {
    "housing": f"{_table('housing.csv.gz', 'median_house_value')} model.members=2 "
    "data.train_size=6000 trainer.max_epochs=20 trainer.batch_size=200 "
    "optimizer.lr=0.003,0.015,0.06 model.dropout=0,0.1,0.3 optimizer.weight_decay=0,0.06,0.6",
    "mnist": f"{_images('mnist', 2400)} model=convnet model.widths=[8,16,32] trainer.max_epochs=4 "
    "trainer.batch_size=32 optimizer.lr=0.003,0.015,0.08 optimizer.weight_decay=0,0.1,1 "
    "data.crop_padding=0,1,3",
    "language": f"{_LANGUAGE} trainer.batch_size=12 trainer.max_steps=500 "
    "scheduler.warmup_fraction=0.05 optimizer.lr=0.003,0.015,0.08 +model.dropout=0,0.05,0.2 "
    "optimizer.weight_decay=0,0.1,0.5",
    "phoneme": f"{_table('phoneme.csv.gz', 'sound')} model=mlp scheduler=cosine "
    "trainer.max_epochs=30 trainer.batch_size=160 optimizer.lr=0.002,0.01,0.05 "
    "model.dropout=0,0.1,0.3 optimizer.weight_decay=0,0.03,0.3",
    "mnist_steps": f"{_images('mnist', 4000)} model=mlp model.widths=[64,64] optimizer=sgd "
    "scheduler=step trainer.max_epochs=10 trainer.batch_size=64 optimizer.lr=0.01,0.04,0.15 "
    "scheduler.gamma=0.5,0.8,1 model.dropout=0,0.15,0.4",
    "churn": f"{_table('churn.csv', 'churn')} model.members=2 trainer.max_epochs=20 "
    "trainer.batch_size=200 optimizer.lr=0.003,0.015,0.06 model.dropout=0,0.15,0.4 "
    "model.column_dropout=0,0.05,0.2",
    "cifar": f"{_images('cifar10', 2000)} model=convnet model.widths=[8,16,32] optimizer=sgd "
    "scheduler=cosine trainer.max_epochs=5 trainer.batch_size=32 optimizer.lr=0.02,0.08,0.3 "
    "optimizer.weight_decay=0,0.001,0.01 data.crop_padding=0,2,4",
    # Here the highest rate looks best during the warm-up, and is far too high after it.
    "mnist_wide": f"{_images('mnist', 4000)} model=mlp model.widths=[64,64] scheduler=onecycle "
    "trainer.max_epochs=10 trainer.batch_size=64 optimizer.lr=0.001,0.01,0.1 "
    "model.dropout=0,0.1,0.3 data.crop_padding=0,1,2",
}
ASIDE = {
    "bikes_wide": f"{_table('bikes.csv', 'bikers')} task=regression model=mlp "
    "model.widths=[64,64] scheduler=cosine scheduler.warmup_fraction=0.2 trainer.max_epochs=15 "
    "trainer.batch_size=160 optimizer.lr=0.002,0.02,0.2 model.dropout=0,0.05,0.2 "
    "optimizer.weight_decay=0,0.03,0.3",
    "deliveries": f"{_table('deliveries.csv', 'time_to_delivery')} model.members=2 "
    "trainer.max_epochs=12 trainer.batch_size=200 optimizer.lr=0.002,0.01,0.05 "
    "model.dropout=0,0.1,0.3 optimizer.weight_decay=0,0.1,1",
    "computers": f"{_table('computers.csv', 'price')} task=regression model=mlp scheduler=wsd "
    "trainer.max_epochs=25 trainer.batch_size=160 optimizer.lr=0.001,0.005,0.025 "
    "model.dropout=0,0.05,0.2 model.widths=[32,32],[128,128],[64,64,64]",
    "email": f"{_table('email.csv', 'spam')} model.members=2 trainer.max_epochs=20 "
    "trainer.batch_size=128 optimizer.lr=0.002,0.01,0.05 model.dropout=0,0.15,0.4 "
    "optimizer.weight_decay=0,0.1,1",
    "cifar_mlp": f"{_images('cifar10', 5000)} model=mlp model.widths=[48,48] scheduler=linear "
    "trainer.max_epochs=6 trainer.batch_size=64 optimizer.lr=0.0003,0.001,0.004 "
    "model.dropout=0,0.1,0.3 data.crop_padding=0,1,4",
    "mnist_sgd": f"{_images('mnist', 3000)} model=convnet model.widths=[8,16,32] optimizer=sgd "
    "scheduler=cosine scheduler.warmup_fraction=0.05 trainer.max_epochs=4 trainer.batch_size=32 "
    "optimizer.lr=0.02,0.1,0.5 optimizer.weight_decay=0,0.001,0.01 data.crop_padding=0,1,2",
    "language_wsd": f"{_LANGUAGE} scheduler=wsd trainer.batch_size=12 trainer.max_steps=500 "
    "optimizer.lr=0.002,0.008,0.03 +model.width=16,32,48 optimizer.weight_decay=0,0.1,0.5",
}


def overrides_of(name: str, tables: str) -> list[str]:
    fixed = "trainer.device=cpu trainer.threads=1 trainer.precision=fp32 trainer.plot=false"
    search = f"{(TUNING | ASIDE)[name]} {fixed} optimized_metric=val/loss"
    return [word.replace("TABLES", tables) for word in search.split()]

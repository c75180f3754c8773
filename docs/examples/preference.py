"""Preference tuning against a frozen reference model: DPO (Rafailov and others, 2023)."""

from language import Sums, tokenize
from torch.nn import functional as F

import anyrank


class Preferences(Sums):
    """The right sum is preferred to one with a digit too many."""

    def __getitem__(self, index):
        chosen = super().__getitem__(index)
        return {"chosen": chosen, "rejected": {"text": chosen["text"] + "0"}}


def tokenize_both(samples):
    return {side: tokenize([sample[side] for sample in samples]) for side in samples[0]}


def log_probability(model, batch):
    logits = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits
    predicted = logits[:, :-1].transpose(1, 2).float()
    return -F.cross_entropy(predicted, batch["labels"][:, 1:], reduction="none").sum(1)


class DPO(anyrank.Task):
    def __init__(self, reference, beta=0.1):
        self.reference, self.beta = reference, beta

    def step(self, model, batch):
        gains = {
            side: log_probability(model, batch[side]) - log_probability(self.reference, batch[side])
            for side in ("chosen", "rejected")
        }
        margin = self.beta * (gains["chosen"] - gains["rejected"])
        return {"loss": -F.logsigmoid(margin), "margin": margin}  # One value per sample.

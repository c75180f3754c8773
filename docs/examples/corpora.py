"""Two corpora that come with Python, cut into blocks of characters."""

import argparse
import inspect
from pydoc_data.topics import topics

import torch


class Blocks:
    """A twentieth of the text is held out, from its end."""

    def __init__(self, corpus, held_out=False, length=64):
        text = {"prose": "".join(topics.values()), "code": inspect.getsource(argparse)}[corpus]
        tokens = torch.tensor(list(text.encode("ascii", "ignore")))
        blocks = tokens[: len(tokens) // length * length].view(-1, length)
        cut = len(blocks) * 19 // 20
        self.blocks = blocks[cut:] if held_out else blocks[:cut]

    def __len__(self):
        return len(self.blocks)

    def __getitem__(self, index):
        return {"input_ids": self.blocks[index], "labels": self.blocks[index]}

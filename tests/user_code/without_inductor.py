"""With this imported, torch.compile traces both passes but generates no code, which is slow."""

import itertools
from functools import partial
from pathlib import Path

import torch
from torch._dynamo import lookup_backend

_numbers = itertools.count(1)


def counting(graph, inputs, **_options):
    Path("graphs").write_text(str(next(_numbers)))
    return lookup_backend("aot_eager")(graph, inputs)


torch.compile = partial(torch.compile, backend=counting)

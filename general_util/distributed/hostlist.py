"""SLURM's compressed lists, parsed here because containers often lack scontrol."""

import itertools
import math
import re

from ..errors import UserError

MAX_HOSTS = 100_000
_ITEM = re.compile(r"(?:[^\[\],\s]|\[\d+(?:-\d+)?(?:,\d+(?:-\d+)?)*\])+")


def expand_hostlist(text: str) -> list[str]:
    """`n[008-009],m1` becomes n008, n009, m1, in the order of `scontrol show hostnames`."""
    if not text.strip(", ") or _ITEM.sub("", text).strip(", "):
        raise UserError(f"cannot parse the SLURM host list {text[:200]!r}.\nSet MASTER_ADDR.")
    hosts: list[str] = []
    for item in _ITEM.findall(text):
        pieces = re.split(r"\[(.*?)\]", item)
        groups = [_ranges(group) for group in pieces[1::2]]
        count = math.prod(sum(span.stop - span.start for span, _ in group) for group in groups)
        if len(hosts) + count > MAX_HOSTS:
            raise UserError(f"the SLURM host list names over {MAX_HOSTS:,} hosts.")
        numbers = [[str(n).zfill(width) for span, width in group for n in span] for group in groups]
        # SLURM counts the last group fastest, then the others from the first on.
        for choice in itertools.product(*numbers[-2::-1], *numbers[-1:]):
            pieces[1::2] = [*choice[-2::-1], *choice[-1:]]
            hosts.append("".join(pieces))
    return hosts


def _ranges(group: str) -> list[tuple[range, int]]:
    ranges = []
    for part in group.split(","):
        first, _, last = part.partition("-")
        if len(part) > 40 or int(last or first) < int(first):
            raise UserError(f"the SLURM host list has an impossible range, [{part[:50]}].")
        ranges.append((range(int(first), int(last or first) + 1), len(first)))
    return ranges


def expand_task_counts(text: str) -> list[int]:
    """`2(x3),1` becomes 2, 2, 2, 1: the tasks on each node."""
    counts: list[int] = []
    for part in text.split(","):
        match = re.fullmatch(r"(\d{1,9})(?:\(x(\d{1,9})\))?", part)
        if not match or len(counts) + int(match[2] or 1) > MAX_HOSTS:
            raise UserError(f"cannot parse SLURM's tasks per node, {text[:200]!r}.")
        counts += [int(match[1])] * int(match[2] or 1)
    return counts

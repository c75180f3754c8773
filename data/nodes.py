"""From the nodes under data.train, data.val and data.test to a user's datasets."""

import zlib
from typing import Any

from ..general_util.accelerator import CPU
from ..general_util.seeding import Stream, derive
from ..trainer.config.schema import Node
from ..trainer.config.targets import build, offers_taken


def number_of(name: str) -> int:
    """Keeps the draws of one split or source apart from those of the others."""
    return zlib.crc32(name.replace(".", "/").encode()) if set(name) & set("./") else len(name)


def takes_lanes(node: Node, key: str) -> bool:
    return len(offers_taken(node, f"data.{key}", {"lane": 0, "lanes": 1})) == 2


def build_dataset(node: Node, key: str, lane: int = 0, lanes: int = 1) -> Any:
    """`key` is the node's under `data`, such as train or val.wiki."""
    offered = {"lane": lane, "lanes": lanes} if takes_lanes(node, key) else {}
    # A dataset that makes or splits its samples at random must do so alike everywhere.
    CPU.seed_everything(derive(0, Stream.SPLIT, number_of(key)))
    return build(node, f"data.{key}", **offered)

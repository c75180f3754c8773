"""The paths among the keys for text, which a stored run must find from any working directory."""

import os

from .data_sources import SOURCES
from .schema import Node

HUGGINGFACE = "anyrank.trainer.weights.huggingface.load"


def make_text_paths_absolute(config: Node) -> None:
    data, model = config["data"], config["model"]
    is_ours = isinstance(model, dict) and model.get("_target_") == HUGGINGFACE
    for node, key in ((data, "tokenizer"), (model if is_ours else {}, "path")):
        # Anything else is a name on the hub.
        if isinstance(node.get(key), str) and os.path.isdir(os.path.expanduser(node[key])):
            node[key] = os.path.abspath(os.path.expanduser(node[key]))
    if not any(source.is_text for name, source in SOURCES.items() if name == data.get("name")):
        return
    for split in (data.get(name) for name in ("train", "val", "test")):
        for node in split.values() if isinstance(split, dict) else ():
            is_file = isinstance(node, dict) and not node.get("_target_")
            if is_file and isinstance(node.get("path"), str):
                node["path"] = os.path.abspath(os.path.expanduser(node["path"]))

"""The datasets that a config names, and which keys about their order go together."""

import math
import re

from ...general_util.errors import UserError, suggestion
from .schema import DataSettings, Node, Settings

HUGGINGFACE = "anyrank.trainer.loop.huggingface.load"
MAX_NAMED = 1000
SAMPLER_KEYS = ("sampler", "batch_sampler")


def is_set(node: Node | None) -> bool:
    return bool(node and node.get("_target_"))


def named_nodes(data: DataSettings, split: str) -> dict[str, Node]:
    """Those of data.SPLIT.NAME, sorted, since the order of keys makes no other experiment."""
    node = getattr(data, split) or {}
    if is_set(node):
        return {}
    named = {name: item for name, item in node.items() if isinstance(item, dict) and item}
    names = sorted(name for name in named if is_set(named[name]) or data.source.is_text)
    return {name: named[name] for name in names}


def held_out_nodes(data: DataSettings) -> dict[str, Node]:
    """By the name of the split: val and test, or val/NAME and test/NAME."""
    nodes = {}
    for split in ("val", "test"):
        if is_set(node := getattr(data, split)):
            nodes[split] = node
        nodes |= {f"{split}/{name}": item for name, item in named_nodes(data, split).items()}
    return nodes


def sampler_key(data: DataSettings) -> str | None:
    return next((key for key in SAMPLER_KEYS if is_set(getattr(data, key))), None)


def check_data_nodes(settings: Settings) -> None:
    data, sources = settings.data, named_nodes(settings.data, "train")
    if data.source.is_code and not (sources or is_set(data.train)):
        raise UserError("data.train._target_ is not set.\nAdd data.train._target_=module.Dataset")
    for split in ("train", "val", "test"):
        names = named_nodes(data, split)
        if len(names) > MAX_NAMED:
            raise UserError(f"data.{split} names over {MAX_NAMED:,} datasets.\nJoin some of them.")
        for name in names:
            if not re.fullmatch(r"[^\W_][\w-]*", str(name)) or str(name).startswith("ema_"):
                raise UserError(
                    f"data.{split}.{name} cannot be part of a metric's name.\nUse letters, digits, "
                    "- and _, and do not begin with ema_."
                )
    _check_weights(data.weights or {}, list(sources))
    _check_samplers(data, bool(sources))
    trainer = settings.trainer
    if (key := sampler_key(data)) and not (trainer.max_epochs or trainer.max_steps):
        raise UserError(
            f"data.{key} is drawn for the whole run at its start, so trainer.max_tokens alone "
            "cannot end that.\nAdd a trainer.max_epochs that is enough."
        )
    if (data.lanes or 1) > settings.trainer.batch_size:
        raise UserError(
            f"data.lanes={data.lanes} exceeds trainer.batch_size={settings.trainer.batch_size}, "
            "and each lane fills a part of every batch.\nUse fewer lanes."
        )


def _check_weights(weights: dict[str, float], sources: list[str]) -> None:
    for name, weight in weights.items():
        if name not in sources:
            advice = suggestion(name, sources) if sources else f"Set data.train.{name}._target_."
            raise UserError(f"data.weights.{name} is for no source of a mixture.\n{advice}")
        if not 0 <= weight < math.inf:
            raise UserError(f"data.weights.{name} must be at least 0, not {weight}.")
    if weights and (missing := [name for name in sources if name not in weights]):
        raise UserError(
            f"data.weights.{missing[0]} is not set.\nGive every source a weight, or none of them."
        )
    if weights and not any(weights.values()):
        raise UserError("all data.weights are 0.\nGive a source a weight above 0.")


def _check_samplers(data: DataSettings, is_mixture: bool) -> None:
    for key in SAMPLER_KEYS:
        if not is_set(node := getattr(data, key)) and set(node or ()) - {"_target_"}:
            raise UserError(f"data.{key} has arguments but no _target_.\nSet data.{key}._target_.")
    if not (chosen := sampler_key(data)):
        return
    for other, is_given in (
        ("data.batch_sampler", chosen == "sampler" and is_set(data.batch_sampler)),
        ("data.shuffle=true", data.shuffle),
        ("data.drop_last", chosen == "batch_sampler" and data.drop_last),
        ("a mixture in data.train", is_mixture),
    ):
        if is_given:
            raise UserError(f"data.{chosen} and {other} both decide the order.\nLeave one out.")

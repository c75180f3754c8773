"""data=text and data=tokens: files of chats, of pairs, of labelled or plain text, or of ids."""

import os
import re
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, cast

from ...data.mixture import Mixture
from ...data.samples import AllIndices, DatasetSamples
from ...data.splits import DataInfo, Splits
from ...data.survey import Survey, survey_dataset
from ...data.tables.files import Dialect
from ...data.text.cache import tokenised, tokenizer_checksum
from ...data.text.chat import Template
from ...data.text.datasets import Padding, TokenBlocks, TokenisedText, token_files
from ...data.text.describing import describe_file, describe_sample
from ...data.text.encoding import SIDES, Encoder, Format
from ...data.text.rows import read_rows
from ...data.text.spacing import SpacedIndices
from ...general_util.errors import UserError, suggestion
from ...general_util.files import json_sha256
from ...general_util.logger import get_child_logger
from ..config.data_nodes import is_set, named_nodes
from ..config.data_sources import TOKEN_TYPES
from ..config.schema import DataSettings, Node
from ..tasks.kinds import task_kind
from .nodes import build_dataset, number_of
from .source import Source
from .tokenizer import models_config, named_tokenizer

log = get_child_logger("data")
_DEFAULT_LENGTH, _MAX_LISTED_SAMPLES = 1024, 2**20
_FILE_KEYS = ("path", "text", "dtype")


def dialect_of(data: DataSettings) -> Dialect:
    return Dialect(data.encoding, data.delimiter, data.skip_rows)


class Text(Source):
    fingerprints_by_survey = True

    def load(self, known: DataInfo | None) -> tuple[Splits, DataInfo]:
        earlier, nodes = known or self.stored, self._nodes(known)
        kinds = dict.fromkeys("train" if name.startswith("train") else name for name in nodes)
        cut = self.val_cut(kinds)
        if known and not (cut or self.is_other):
            nodes = {name: node for name, node in nodes.items() if not name.startswith("train")}
        self._checksums: dict[str, str] = {}
        self._form = self._format(nodes, known)
        sets = {name: self._open(name, node) for name, node in nodes.items()}
        if known and self.is_other and "train" in sets:
            before = (known.checksums or {}).get("train: tokens")
            if self._checksums["train"] != before:
                log.info(f"All of {self.data.path} is evaluated, as test.")
                sets, self._checksums = {"test": sets["train"]}, {}
        classes = self._classes(sets, nodes, earlier)
        notes = [] if known else list(self._notes(sets, nodes))
        facts = self._facts(list(sets.values()))
        if mixed := [name for name in sets if name.startswith("train/")]:
            sources = {name.removeprefix("train/"): sets.pop(name) for name in mixed}
            sets = {"train": Mixture(sources), **sets}
        collate = Padding(facts.get("pad_token_id") or 0, has_masks=self.data.name == "text")
        splits = {
            name: DatasetSamples(
                own, AllIndices(len(own)), self.data.num_workers, None, collate, is_lazy=True
            )
            for name, own in sets.items()
        }
        is_cut_out = self._cut_large(splits, cut)
        outputs = len(classes) if classes else 1 if self._form.task == "regression" else None
        checksums = {f"{name}: tokens": own for name, own in self._checksums.items()}
        info = DataInfo(None, outputs, classes, None, None, json_sha256(checksums), "int64")
        info = replace(info, text=facts, notes=notes, checksums=checksums)
        return dict(splits), replace(info, val_is_cut_out=is_cut_out)

    def survey(self, split: str, samples: Any, info: DataInfo, is_training: bool) -> Survey:
        return survey_dataset(samples, number_of(split), repeats=True)

    def prepare(self, splits: dict[str, Any], uncut: Splits, info: DataInfo) -> Splits:
        return splits

    @cached_property
    def _tokenizer(self) -> Any:
        return named_tokenizer(self.settings)

    @cached_property
    def _tokenizers_checksum(self) -> str:
        return tokenizer_checksum(self._tokenizer)

    @cached_property
    def _config(self) -> Any:
        return models_config(self.settings)

    @property
    def _cache(self) -> Path:
        default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "anyrank"
        root = self.data.root or os.environ.get("ANYRANK_DATA") or default
        return Path(root).expanduser() / "tokenised"

    def _nodes(self, known: DataInfo | None) -> dict[str, Node]:
        """Each file, by the name of its split or of its source: train, or train/NAME."""
        data, nodes = self.data, dict[str, Node]()
        if self.transform or self.eval_transform:
            raise UserError(
                f"data={data.name} prepares its samples itself, and takes no data.transform or "
                "data.eval_transform.\nLeave them out. data.batch_transform gets each batch."
            )
        if known and not known.text:
            raise UserError("this run was not trained on text.\nChoose data that fits.")
        for split, key in (("train", "path"), ("val", "val_path"), ("test", "test_path")):
            named, path = named_nodes(data, split), getattr(data, key)
            if is_set(getattr(data, split)) or (path and named and not self.is_other):
                raise UserError(
                    f"data.{split} is for several named sets, in place of data.{key}.\nUse "
                    f"either data.{key}=FILE, or +data.{split}.NAME.path=FILE for each."
                )
            nodes |= {split: {"path": path}} if path else {f"{split}/{n}": named[n] for n in named}
        if not known and not any(name.startswith("train") for name in nodes):
            raise UserError(f"data={data.name} needs a file.\nAdd data.path=FILE")
        for name, node in nodes.items():
            key = f"data.{name.replace('/', '.')}"
            for own in () if is_set(node) else set(node) - set(_FILE_KEYS):
                raise UserError(f"{key}.{own} is not a setting.\n{suggestion(own, _FILE_KEYS)}")
            if not is_set(node) and not isinstance(node.get("path"), str):
                raise UserError(f"{key} names no file.\nAdd +{key}.path=FILE")
            if not is_set(node) and node.get("dtype") not in (None, *TOKEN_TYPES):
                raise UserError(f"{key}.dtype must be one of {', '.join(TOKEN_TYPES)}.")
        return nodes

    def _holds_ids(self, node: Node) -> bool:
        path = Path(node["path"])
        return self.data.name == "tokens" or path.suffix in (".npy", ".bin")

    def _format(self, nodes: dict[str, Node], known: DataInfo | None) -> Format:
        data, kind = self.data, task_kind(self.settings.task)
        if isinstance(data.target, list):
            raise UserError("data=text takes one column in data.target.\nName only one.")
        stored = known.text if known and known.text else {}
        length = data.max_length or stored.get("max_length") or self._default_length()
        form = Format(stored.get("task", "causal_lm"), length, data.text, data.target)
        if stored:
            return form
        is_pair = kind == "seq2seq" or getattr(self._config, "is_encoder_decoder", False)
        if kind == "binary" or (kind in ("classification", "regression") and not data.target):
            raise UserError(
                f"task={kind} does not fit this data.\nFor labelled text, use data=text "
                "data.target=COLUMN with task=classification or task=regression."
            )
        if data.target and kind not in ("causal_lm", "seq2seq"):
            return replace(form, task="regression" if kind == "regression" else "classification")
        if is_pair:
            return replace(form, task="seq2seq")
        first = next(iter(nodes.values()))
        if not (is_set(first) or self._holds_ids(first) or data.text):
            rows: Any = read_rows(Path(first["path"]), dialect_of(data), [])
            with closing(rows):
                row = next(rows, None)
            if row and set(SIDES) <= set(row.cells):
                if kind != "custom":
                    raise UserError(
                        f"{first['path']} has chosen and rejected answers, which no built-in task "
                        "takes.\nName a task of your own, such as the DPO of docs/fine-tuning.md."
                    )
                return replace(form, task="preference")
        return form

    def _default_length(self) -> int:
        limits = [getattr(self._config, "max_position_embeddings", None)]
        limits += [self._tokenizer.model_max_length] if self.data.name == "text" else []
        return min([_DEFAULT_LENGTH, *(own for own in limits if isinstance(own, int) and own > 1)])

    def _open(self, name: str, node: Node) -> Any:
        if is_set(node) or self._holds_ids(node):
            if self._form.task != "causal_lm":
                raise UserError(
                    f"{node.get('path') or node['_target_']} is taken for running tokens, and the "
                    f"run is for {self._form.task}.\nUse a decoder with task=causal_lm."
                )
            if is_set(node):
                return _users_dataset(node, name.replace("/", "."))
            paths = token_files(Path(node["path"]))
            blocks = TokenBlocks(paths, node.get("dtype") or self.data.dtype, self._form.max_length)
            self._checksums[name] = blocks.checksum()
            return blocks
        form = replace(self._form, text=node.get("text") or self._form.text)
        path, encoder = Path(node["path"]), Encoder(self._tokenizer, form)
        dialect = dialect_of(self.data)
        folder, summary = tokenised(path, dialect, encoder, self._tokenizers_checksum, self._cache)
        if not summary["samples"]:
            raise UserError(
                f"none of the {summary['rows']:,} rows of {path} has anything to learn within "
                f"{form.max_length:,} tokens.\nGive them answers or targets, or raise "
                "data.max_length."
            )
        self._checksums[name] = summary["checksum"]
        return TokenisedText(folder, summary, form.task)

    def _classes(
        self, sets: dict[str, Any], nodes: dict[str, Node], earlier: DataInfo | None
    ) -> list[str] | None:
        if self._form.task != "classification":
            return None
        trained = [own for name, own in sets.items() if name.startswith("train")]
        names = sorted({name for own in trained for name in own.summary["classes"]})
        if all(re.fullmatch(r"-?\d{1,18}", name) for name in names):
            names.sort(key=int)
        classes = earlier.classes if earlier and earlier.classes else names
        is_guessed = task_kind(self.settings.task) == "auto" and not earlier
        are_amounts = all(re.fullmatch(r"-?[\d.]+", n) for n in names) and "." in "".join(names)
        is_free = len(names) > max(100, sum(map(len, trained)) // 2)
        if len(classes) < 2 or (is_guessed and (are_amounts or is_free)):
            raise UserError(
                f"{self._form.target!r} has {len(classes):,} distinct values, such as "
                f"{classes[0][:40]!r}, so it does not look like classes.\nUse task=regression for "
                "amounts, task=seq2seq or causal_lm for texts, or task=classification."
            )
        for name, own in sets.items():
            own.class_numbers = {label: number for number, label in enumerate(classes)}
            for stray in sorted(set(own.summary["classes"]) - set(classes)):
                raise UserError(
                    f"{nodes.get(name, nodes.get('train', {}))['path']} has the class "
                    f"{stray[:80]!r}, which the run's training file lacks.\nCorrect those rows, or "
                    "remove them."
                )
        return classes

    def _notes(self, sets: dict[str, Any], nodes: dict[str, Node]) -> Iterator[str]:
        for name, own in sets.items():
            if isinstance(own, TokenisedText | TokenBlocks):
                yield describe_file(nodes[name]["path"], own, self._form)
            if isinstance(own, TokenisedText) and name.startswith("train"):
                yield describe_sample(own, self._form, self._tokenizer)

    def _facts(self, sets: list[Any]) -> dict[str, Any]:
        texts = [own.summary for own in sets if isinstance(own, TokenisedText)]
        blocks = [own.highest for own in sets if isinstance(own, TokenBlocks)]
        tokens, samples = (sum(own[key] for own in texts) for key in ("tokens", "samples"))
        facts = {"task": self._form.task, "max_length": self._form.max_length}
        facts["highest_id"] = max([0, *blocks, *(own["highest"] for own in texts)])
        facts["mean_length"] = tokens // samples if samples else self._form.max_length
        longest = [own["longest"] for own in texts] + [self._form.max_length] * len(blocks)
        facts["longest"] = min(max(longest, default=0), self._form.max_length)
        if self.data.name == "tokens" and not self.data.tokenizer:
            return facts
        tokenizer, has_chats = self._tokenizer, any(own["has_chats"] for own in texts)
        pads = [tokenizer.pad_token_id, tokenizer.eos_token_id, 0]
        if has_chats:
            template = Template(tokenizer)
            facts |= {"stop_token": template.stop_token, "stop_text": template.end}
        return facts | {
            "tokenizer": self._tokenizers_checksum[:32],
            "vocab_size": len(tokenizer),
            "pad_token_id": next(own for own in pads if own is not None),
            "has_chats": has_chats,
        }

    def _cut_large(self, splits: dict[str, DatasetSamples], cut: Any) -> bool:
        """Cuts val out where the usual lists of indices would grow with the corpus."""
        whole = splits.get("train")
        if not whole or len(whole) <= _MAX_LISTED_SAMPLES or self.data.train_size:
            return False
        if not (cut and isinstance(cut, float)) or any(n.startswith("val") for n in splits):
            return False
        if isinstance(whole.dataset, Mixture):
            return False
        total, size = len(whole), max(int(len(whole) * cut), 1)
        splits["train"] = replace(whole, indices=SpacedIndices(total - size, total, False))
        splits["val"] = replace(whole, indices=SpacedIndices(size, total, True))
        return True


def _users_dataset(node: Node, key: str) -> Any:
    dataset = build_dataset(node, key)
    is_indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__") and len(dataset)
    if not is_indexed or "input_ids" not in cast(Any, getattr(dataset[0], "keys", dict))():
        raise UserError(
            f"data.{key} is no map-style dataset of tokens.\nMake each sample a dict with "
            '"input_ids", and with "labels" if only a part of them is learnt.'
        )
    return dataset

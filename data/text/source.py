"""data=text and data=tokens: files of chats, of pairs, of labelled or plain text, or of ids."""

import datetime
import os
import re
from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import numpy as np

from ...general_util.errors import UserError, suggestion
from ...general_util.files import json_sha256
from ...general_util.logger import get_child_logger
from ...trainer.config.data_nodes import is_set, named_nodes
from ...trainer.config.data_sources import TOKEN_TYPES
from ...trainer.config.schema import DataSettings, Node
from ...trainer.config.task_kinds import task_kind
from ..mixture import Mixture
from ..nodes import build_dataset, number_of
from ..rows import FileOptions
from ..samples import AllIndices, DatasetSamples
from ..source import Source
from ..splits import DataInfo, Splits, names_of
from ..survey import Survey, survey_dataset
from ..tables.columns import CATEGORIES
from ..tables.labels import classes_of, read_labels
from .cache import tokenised, tokenizer_checksum
from .chat import Template, asks_for_date
from .datasets import (
    Padding,
    SpacedIndices,
    TokenBlocks,
    TokenisedText,
    describe_file,
    describe_sample,
    split_in_name,
    token_files,
)
from .encoding import SIDES, Encoder, Format
from .tokenizer import find_tokenizer, models_config, runs_copy

log = get_child_logger("data")
LONGEST_SAMPLE = 8192
"""Unless data.max_length says more, so that one stray row cannot exhaust the memory."""
_BLOCK_LENGTH, _MAX_LISTED_SAMPLES, _MAX_CUT_SHARE = 1024, 2**20, 0.25
_FILE_KEYS = ("path", "text", "dtype")


def file_options(data: DataSettings) -> FileOptions:
    return FileOptions(data.encoding, data.delimiter, data.skip_rows)


def length_limit(config: Any, tokenizer: Any) -> int | None:
    """How many tokens the model reads, if its config or its tokenizer says."""
    config = config.get_text_config() if hasattr(config, "get_text_config") else config
    limits = [getattr(config, "max_position_embeddings", None)]
    limits.append(getattr(tokenizer, "model_max_length", None))  # 1e30 stands for none.
    return min((n for n in limits if isinstance(n, int) and 1 < n < 2**32), default=None)


class Text(Source):
    fingerprints_by_survey = True

    def load(self, known: DataInfo | None) -> tuple[Splits, DataInfo]:
        self._known, earlier = known, known or self.stored
        self._earlier_facts = (earlier.text if earlier else None) or {}
        # A fork onto other data has no fingerprint, and settles its format anew.
        self._settled = self._earlier_facts if known or (earlier and earlier.fingerprint) else {}
        nodes = self._with_token_files(self._nodes(known))
        kinds = dict.fromkeys("train" if name.startswith("train") else name for name in nodes)
        cut = self.val_cut(kinds)
        if known and not (cut or self.is_other):
            nodes = {name: node for name, node in nodes.items() if not name.startswith("train")}
        self._checksums: dict[str, str] = {}
        self._form = self._format(nodes)
        sets = {name: self._open(name, node) for name, node in nodes.items()}
        if known and self.is_other and "train" in sets:
            before = (known.checksums or {}).get("train: tokens")
            if self._checksums["train"] != before:
                log.info(f"All of {self.data.path} is evaluated, as test.")
                sets, self._checksums = {"test": sets["train"]}, {}
        classes = self._classes(sets, nodes, earlier)
        for name in [name for name in sets if not len(sets[name])]:
            raise UserError(
                f"no row of the {name} file has a label.\nFill {self._form.target!r} in."
            )
        notes = [] if known else list(self._notes(sets, nodes, classes))
        self._texts = [dataset for dataset in sets.values() if isinstance(dataset, TokenisedText)]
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

    def survey(self, split: str, samples: Any, info: DataInfo) -> Survey:
        return survey_dataset(samples, number_of(split), repeats=True)

    def groups_of(self, samples: Any) -> np.ndarray | None:
        """The pieces of a long row stay on one side of val, if there are rows enough to cut."""
        dataset = samples.dataset
        if not isinstance(dataset, TokenisedText) or not dataset.summary["split_rows"]:
            return None
        rows: np.ndarray = dataset.row_numbers[samples.dataset_indices(np.arange(len(samples)))]
        is_even = np.unique(rows, return_counts=True)[1].max() * (self.data.folds or 5) <= len(rows)
        return rows if is_even else None

    def prepare(self, splits: dict[str, Any], uncut: Splits, info: DataInfo) -> Splits:
        is_built_in = task_kind(self.settings.task) in ("auto", "causal_lm", "seq2seq")
        if not is_built_in or self.settings.task.get("generate") is None:
            return splits
        for dataset in self._texts:
            dataset.gives_answers = True
        return {
            name: replace(split, collate=replace(split.collate, has_answers=name != "train"))
            for name, split in splits.items()
        }

    @cached_property
    def _copy(self) -> Any:
        return runs_copy(self.settings, self._earlier_facts)

    @cached_property
    def _tokenizer(self) -> Any:
        """None for token files of a model that has none."""
        if self._copy is not None:
            return self._copy
        # Training compares the tokens themselves with the run's.
        return find_tokenizer(self.settings, None, self._known.text if self._known else None)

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

    def _with_token_files(self, nodes: dict[str, Node]) -> dict[str, Node]:
        """Gives each node of ids its "files". A folder's val and test files are held out."""
        files = {
            name: token_files(Path(node["path"]))
            for name, node in nodes.items()
            if not is_set(node) and self._holds_ids(node)
        }
        if self._settled.get("splits_by_file_name", True):
            is_cut = bool(self.data.val_fraction or self.data.folds)
            given = {name.partition("/")[0] for name in nodes} | ({"val"} if is_cut else set())
            files = _with_held_out_files(files, given)
        sources = {
            name: nodes.get(name) or nodes[re.sub("^[a-z]+", "train", name)] for name in files
        }
        return nodes | {name: {**sources[name], "files": files[name]} for name in files}

    def _format(self, nodes: dict[str, Node]) -> Format:
        data, kind, settled = self.data, task_kind(self.settings.task), self._settled
        if isinstance(data.target, list):
            raise UserError("data=text takes one column in data.target.\nName only one.")
        if settled:
            form = Format.of(settled, text=data.text, target=data.target)
            if data.max_length in (None, form.max_length):
                return form
            lengths = form.document_length and data.max_length
            return replace(
                form, max_length=data.max_length, document_length=lengths, splits_answers=False
            )
        form = self._new_format(data.target)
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
        if is_set(first) or self._holds_ids(first) or data.text:
            return form
        if not set(SIDES) <= set(form.read(Path(first["path"]), file_options(data)).names):
            return form
        if kind != "custom":
            raise UserError(
                f"{first['path']} has chosen and rejected answers, which no built-in task takes.\n"
                "Name a task of your own, such as the DPO of docs/fine-tuning.md."
            )
        return replace(form, task="preference")

    def _new_format(self, target: str | None) -> Format:
        data, date = self.data, None
        tokenizer = self._tokenizer if data.name == "text" else None
        if tokenizer is not None and asks_for_date(tokenizer):
            date = self._earlier_facts.get("date") or self.date or datetime.date.today().isoformat()
        limit = length_limit(self._config, tokenizer) or LONGEST_SAMPLE
        block = data.max_length or min(limit, _BLOCK_LENGTH)
        # The tokenizer's limit is not that of a model of the user's own.
        is_longer = self._config is not None and tokenizer is not None and not data.max_length
        length = min(limit, LONGEST_SAMPLE) if is_longer else block
        form = Format("causal_lm", length, data.text, target, date=date)
        return replace(form, document_length=block, splits_answers=not data.max_length)

    def _open(self, name: str, node: Node) -> Any:
        if is_set(node) or self._holds_ids(node):
            if self._form.task != "causal_lm":
                raise UserError(
                    f"{node.get('path') or node['_target_']} is taken for running tokens, and the "
                    f"run is for {self._form.task}.\nUse a decoder with task=causal_lm."
                )
            if is_set(node):
                return _users_dataset(node, name.replace("/", "."))
            length = self._form.document_length or self._form.max_length
            blocks = TokenBlocks(node["files"], node.get("dtype") or self.data.dtype, length)
            self._checksums[name] = blocks.checksum
            return blocks
        form = replace(self._form, text=node.get("text") or self._form.text)
        # The run's own files have no plain prompts if it wraps them, and so keep their cache entry.
        path = Path(node["path"])
        folder, summary = self._tokenised(path, replace(form, wraps_prompts=False))
        if form.wraps_prompts and "pair" in summary["kinds"]:
            folder, summary = self._tokenised(path, form)
        if not summary["samples"]:
            raise UserError(
                f"none of the {summary['rows']:,} rows of {path} has anything to learn within "
                f"{form.max_length:,} tokens.\nGive them answers or targets, or raise "
                "data.max_length."
            )
        is_asked = self.data.max_length or self._settled or not name.startswith("train")
        if not is_asked and summary["cut_rows"] > _MAX_CUT_SHARE * summary["rows"]:
            raise UserError(
                f"{summary['cut_rows']:,} of the {summary['rows']:,} rows of {path} have more than "
                f"{form.max_length:,} tokens, and the model would not see all of their text.\nUse "
                "a model that reads more and raise data.max_length, or set "
                f"data.max_length={form.max_length} to cut them off there."
            )
        self._checksums[name] = summary["checksum"]
        return TokenisedText(folder, summary, form.task)

    def _tokenised(self, path: Path, form: Format) -> tuple[Path, dict[str, Any]]:
        encoder, options = Encoder(self._tokenizer, form), file_options(self.data)
        return tokenised(path, options, encoder, self._tokenizers_checksum, self._cache)

    def _classes(
        self, sets: dict[str, Any], nodes: dict[str, Node], earlier: DataInfo | None
    ) -> list[str] | None:
        if self._form.task != "classification":
            return None
        target = str(self._form.target)
        classes = earlier.classes if earlier and earlier.classes else self._new_classes(sets)
        numbers = {label: number for number, label in enumerate(classes)}
        for name, dataset in sets.items():
            labels = dataset.summary["labels"]
            column = read_labels(target, labels, kind=CATEGORIES, known=classes)
            found = column.places_in(classes)[column.values]
            found = np.array([numbers.get(*pair) for pair in zip(labels, found, strict=True)])
            for stray in np.flatnonzero((found < 0) & ~column.is_missing):
                raise UserError(
                    f"{nodes.get(name, nodes.get('train', {}))['path']} has the class "
                    f"{labels[stray][:80]!r}, which the run's training file lacks.\nCorrect those "
                    "rows, or remove them."
                )
            dataset.number_classes(found)
        return classes

    def _new_classes(self, sets: dict[str, Any]) -> list[str]:
        trained = [sets[name] for name in names_of("train", sets)]
        labels = [label for dataset in trained for label in dataset.summary["labels"]]
        is_guessed = task_kind(self.settings.task) == "auto"
        column = read_labels(
            str(self._form.target), labels, kind=None if is_guessed else CATEGORIES
        )
        names = classes_of(column) if column.kind == CATEGORIES else labels
        is_free = len(names) > max(100, sum(map(len, trained)) // 2)
        if len(names) < 2 or column.kind != CATEGORIES or (is_guessed and is_free):
            raise UserError(
                f"{self._form.target!r} has {len(names):,} distinct values, such as "
                f"{labels[0][:40]!r}, so it does not look like classes.\nUse task=regression for "
                "amounts, task=seq2seq or causal_lm for texts, or task=classification."
            )
        return _in_order_of(self._heads_classes(), names)

    def _heads_classes(self) -> list[str]:
        """What the outputs of the classifier that the run starts from mean, if there is one."""
        if self.initial and self.initial.classes:
            return self.initial.classes
        kinds = getattr(self._config, "architectures", None) or ()
        has_head = any(kind.endswith("ForSequenceClassification") for kind in kinds)
        if not has_head or self.settings.model.get("pretrained") is False:
            return []
        return [str(name) for _, name in sorted(self._config.id2label.items())]

    def _notes(
        self, sets: dict[str, Any], nodes: dict[str, Node], classes: list[str] | None
    ) -> Iterator[str]:
        for name, dataset in sets.items():
            if isinstance(dataset, TokenisedText):
                yield describe_file(nodes[name]["path"], dataset, self._form)
            elif isinstance(dataset, TokenBlocks):
                first, *others = nodes[name]["files"]
                named = f"{first} and {len(others):,} more" if others else str(first)
                yield describe_file(named, dataset, self._form)
            if isinstance(dataset, TokenisedText) and name.startswith("train"):
                yield describe_sample(dataset, self._form, self._tokenizer, classes)

    def _facts(self, sets: list[Any]) -> dict[str, Any]:
        form, texts = self._form, [dataset.summary for dataset in self._texts]
        blocks = [dataset for dataset in sets if isinstance(dataset, TokenBlocks)]
        tokens, samples = (sum(text[key] for text in texts) for key in ("tokens", "samples"))
        facts = asdict(form) | {"tokenizer_name": self.data.tokenizer}
        facts["splits_by_file_name"] = self._settled.get("splits_by_file_name", True)
        facts["highest_id"] = max([0, *(b.highest for b in blocks), *(t["highest"] for t in texts)])
        facts["mean_length"] = (
            tokens // samples if samples else form.document_length or form.max_length
        )
        longest = [text["longest"] for text in texts] + [int(b.lengths[0]) for b in blocks]
        facts["longest"] = min(max(longest, default=0), form.max_length)
        if self._copy is not None:  # Its folder is named by this.
            facts["tokenizer"] = self._earlier_facts["tokenizer"]
        elif self._tokenizer is not None:
            facts["tokenizer"] = self._tokenizers_checksum[:32]
        if self.data.name == "tokens" and not self.data.tokenizer:
            return facts
        tokenizer, kinds = self._tokenizer, {kind for text in texts for kind in text["kinds"]}
        if "chat" in kinds:
            template = Template(tokenizer, form.date)
            facts |= {"stop_token": template.stop_token, "stop_text": template.end}
        # A pad token is often added to the tokenizer alone, and any other pads as well.
        size = getattr(
            self._config and self._config.get_text_config(), "vocab_size", len(tokenizer)
        )
        pads = [
            self._settled.get("pad_token_id"),
            tokenizer.pad_token_id,
            tokenizer.eos_token_id,
            0,
        ]
        return facts | {
            "vocab_size": len(tokenizer),
            "pad_token_id": next(token for token in pads if token is not None and token < size),
            "has_chats": "chat" in kinds,
            "wraps_prompts": "chat" in kinds and "pair" not in kinds,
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


def _with_held_out_files(files: dict[str, list[Path]], given: set[str]) -> dict[str, list[Path]]:
    """A folder gives each split the files that are named for it. `given` splits get no others."""
    files = {
        name: [path for path in paths if split_in_name(path) == name.partition("/")[0]] or paths
        if not name.startswith("train")
        else paths
        for name, paths in files.items()
    }
    trained = names_of("train", files)
    held_out = {path.resolve() for name in files if name not in trained for path in files[name]}
    for name in trained:
        # A file that is all there is to train on stays, and the check of overlap speaks of it.
        others = [path for path in files[name] if path.resolve() not in held_out] or files[name]
        files[name] = [path for path in others if split_in_name(path) == "train"] or others
        for path in others:
            if path not in files[name] and (split := split_in_name(path)) not in given:
                files.setdefault(name.replace("train", split, 1), []).append(path)
    return files


def _in_order_of(head: list[str], names: list[str]) -> list[str]:
    """The classes, numbered so that a trained head's outputs keep their meaning."""
    places: dict[str, int] = {}
    for matches in (
        str.__eq__,
        lambda name, label: _letters(name) == _letters(label),
        # pos for positive. With as many classes, transformers keeps the head in any case.
        lambda name, label: (
            len(head) == len(names)
            and name.isalpha()
            and (
                _letters(label).startswith(_letters(name))
                or _letters(name).startswith(_letters(label))
            )
        ),
    ):
        for name in [name for name in names if name not in places]:
            free = [
                n
                for n, label in enumerate(head)
                if n not in places.values() and matches(name, label)
            ]
            places |= {name: free[0]} if len(free) == 1 else {}
    unmatched = [name for name in names if name not in places]
    if unmatched and len(head) != len(names):
        return names  # The head is a new one.
    by_place = {place: name for name, place in places.items()}
    return [
        by_place.get(n) or (unmatched.pop(0) if unmatched else label)
        for n, label in enumerate(head)
    ]


def _letters(name: str) -> str:
    return re.sub(r"[\s_]+", "", name.casefold())


def _users_dataset(node: Node, key: str) -> Any:
    dataset = build_dataset(node, key)
    is_indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__") and len(dataset)
    if not is_indexed or "input_ids" not in cast(Any, getattr(dataset[0], "keys", dict))():
        raise UserError(
            f"data.{key} is no map-style dataset of tokens.\nMake each sample a dict with "
            '"input_ids", and with "labels" if only a part of them is learnt.'
        )
    return dataset

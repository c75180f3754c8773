"""data=text and data=tokens: files of chats, of pairs, of labelled or plain text, or of ids."""

import datetime
import itertools
import re
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, cast

import numpy as np

from ...general_util import UserError, json_sha256, log
from ...trainer.config import Node, is_set, task_kind
from ...trainer.config.data_sources import TOKEN_TYPES
from ...trainer.config.schema import named_nodes
from ..hash_samples import Survey, keys_of_origins, survey_dataset
from ..held_out import Labels
from ..order import Mixture, sources_of
from ..read_samples import AllIndices, DatasetSamples
from ..rows import read_table, refuse_lost_column, suffix_of
from ..source import Source, build_dataset, number_of
from ..splits import DataInfo, Splits, names_of
from ..tables.columns import PLAIN_NUMBER, as_list, read_frame
from ..tables.labels import classes_of, in_order_of_head, read_classes
from ..tables.targets import LabelFile, labels_at, read_labels
from . import tokenizer as tokenizers
from .chat import Template
from .datasets import (
    SPLIT_WORDS,
    SUFFIXES,
    Padding,
    TokenBlocks,
    TokenisedText,
    token_files,
    tokenised,
    with_held_out_files,
)
from .encoding import LABELLED, SIDES, Encoder, Format

LONGEST_SAMPLE = 8192
"""Unless data.max_length says more, so that one stray row cannot exhaust the memory."""
_BLOCK_LENGTH, _MAX_LISTED_SAMPLES, _MAX_CUT_SHARE = 1024, 2**20, 0.25
_LEAST_PLAIN_SPREAD, _LARGEST_PLAIN_AMOUNT, _TELLING_ROWS = 0.1, 10, 10_000


class Text(Source):
    def load(self) -> tuple[Splits, DataInfo]:
        settings, known, earlier = self.settings, self.known, self.earlier
        self._earlier_facts = (earlier.text if earlier else None) or {}
        # A fork onto other data has no fingerprint, and chooses its format anew.
        self._kept_facts = self._earlier_facts if known or (earlier and earlier.fingerprint) else {}
        self._split_words = self._kept_facts.get("split_words", SPLIT_WORDS)
        nodes = self._with_token_files(self._nodes())
        self._text, self._target = _one_or_list(self.data.text), _one_or_list(self.data.target)
        self._label_files: dict[Path, LabelFile] = {}
        cut = self.val_cut({name.partition("/")[0] for name in nodes})
        if known and not (cut or self.is_other):
            nodes = {name: node for name, node in nodes.items() if not name.startswith("train")}
        self._config = tokenizers.models_config(settings)
        self._copy = tokenizers.stored_tokenizer(settings, self._earlier_facts)
        # Resuming compares the tokens themselves, so only evaluating checks the tokenizer.
        expected = known.text if known else None
        self._tokenizer = self._copy or tokenizers.find_tokenizer(settings, None, expected)
        self._tokenizer_hash = self._tokenizer and tokenizers.tokenizer_checksum(self._tokenizer)
        self._form = self._stored_format() if self._kept_facts else self._new_format(nodes)
        self._block_length = self._form.document_length or self._form.max_length
        sets = {name: self._open(name, node) for name, node in nodes.items()}
        files = {name: sets[name] for name in sets if not is_set(nodes[name])}
        checksums = {f"{name}: tokens": file.checksum for name, file in files.items()}
        before = (known.checksums or {}).get("train: tokens") if known else None
        if known and self.is_other and "train" in files and files["train"].checksum != before:
            log.info(f"All of {self.data.path} is evaluated, as test.")
            files, sets, checksums = {"test": sets["train"]}, {"test": sets["train"]}, {}
        self._texts = [file for file in files.values() if isinstance(file, TokenisedText)]

        classes, notes = None, []
        if self._form.task == "classification":
            classes = (earlier and earlier.classes) or self._new_classes(sets)
        for text in self._texts if self._form.task in LABELLED and not self._label_files else ():
            text.settle_labels(classes)
        for text in self._texts if self._standardises_amount() else ():
            text.take_labels(self._label_file(text.path))
        self.labels = self._training_labels(sets)
        for name, file in {} if known else files.items():
            notes.append(file.describe())
            if file in self._texts and name.startswith("train"):
                notes.append(file.describe_first(self._tokenizer, classes))
        facts = self._facts(list(files.values()))

        if mixed := [name for name in sets if name.startswith("train/")]:
            sources = {name.removeprefix("train/"): sets.pop(name) for name in mixed}
            sets = {"train": Mixture(sources), **sets}
        collate = Padding(facts.get("pad_token_id") or 0, has_masks=self.data.name == "text")
        splits = {name: self.samples_of(sets[name], collate=collate, is_lazy=True) for name in sets}
        info = DataInfo(
            num_outputs=len(classes) if classes else 1 if self._form.task == "regression" else None,
            classes=classes,
            input_dtype="int64",
            text=facts,
            notes=notes,
            fingerprint=json_sha256(checksums),
            checksums=checksums,
            val_is_cut_out=self._cut_large(splits, cut),
        )
        labelled = next(iter(self._label_files.values()), None)
        return dict(splits), labelled.described(info) if labelled else info

    def survey(self, split: str, samples: Any, info: DataInfo) -> Survey:
        survey = survey_dataset(samples, number_of(split), repeats=True)
        parts = _by_source(samples)
        are_files = [isinstance(part.dataset, TokenisedText | TokenBlocks) for part in parts]
        if all(are_files):
            survey.keys |= keys_of_origins(samples, _origins_of)
        elif any(are_files) and split != "train":  # Cutting val would need a key for each sample.
            places = np.flatnonzero(np.repeat(are_files, [len(part) for part in parts]))
            survey.keys |= keys_of_origins(samples.subset(places), _origins_of)
        if not (self.data.group and isinstance(samples.dataset, TokenisedText)):
            return survey
        labels = self._groups_and_times(samples.dataset, None)
        return survey.with_groups(labels.at(samples.indices).group_keys)

    def labels_of(self, samples: Any) -> Labels:
        """The pieces of a long row stay on one side of val, if there are rows enough to cut."""
        labels, dataset = super().labels_of(samples), samples.dataset
        if not isinstance(dataset, TokenisedText) or not dataset.summary.rows["split"]:
            return labels
        rows = dataset.row_numbers(np.asarray(samples.indices))
        is_even = np.unique(rows, return_counts=True)[1].max() * (self.data.folds or 5) <= len(rows)
        return labels._replace(groups=rows) if is_even and labels.groups is None else labels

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

    def _nodes(self) -> dict[str, Node]:
        """Each file, by the name of its split or of its source: train, or train/NAME."""
        data, nodes = self.data, dict[str, Node]()
        if self.known and not self.known.text:
            raise UserError("this run was not trained on text.\nChoose data that fits.")
        for split, key in (("train", "path"), ("val", "val_path"), ("test", "test_path")):
            named, path = named_nodes(data, split), getattr(data, key)
            if is_set(getattr(data, split)) or (path and named and not self.is_other):
                raise UserError(
                    f"data.{split} is for several named sets, in place of data.{key}.\nUse "
                    f"either data.{key}=FILE, or +data.{split}.NAME.path=FILE for each."
                )
            nodes |= {split: {"path": path}} if path else {f"{split}/{n}": named[n] for n in named}
        if not self.known and not names_of("train", nodes):
            raise UserError(f"data={data.name} needs a file.\nAdd data.path=FILE")
        for name, node in nodes.items():
            has_path = isinstance(node.get("path"), str) and set(node) <= {"path", "text", "dtype"}
            if not (is_set(node) or (has_path and node.get("dtype") in (None, *TOKEN_TYPES))):
                raise UserError(
                    f"data.{name.replace('/', '.')} has {', '.join(node)}.\nGive it a path, and "
                    f"optionally a column as text, or a dtype of {', '.join(TOKEN_TYPES)}."
                )
        return nodes

    def _with_token_files(self, nodes: dict[str, Node]) -> dict[str, Node]:
        """Gives each node of ids its "files". A folder's val and test files are held out."""
        paths = {name: Path(node["path"]) for name, node in nodes.items() if not is_set(node)}
        are_ids = self.data.name == "tokens"
        files = {n: token_files(p) for n, p in paths.items() if are_ids or p.suffix in SUFFIXES}
        is_cut = self.data.val_fraction or self.data.folds
        given = {name.partition("/")[0] for name in nodes} | ({"val"} if is_cut else set())
        return nodes | {
            name: (nodes.get(name) or nodes[re.sub("^[a-z]+", "train", name)]) | {"files": found}
            for name, found in with_held_out_files(files, given, self._split_words).items()
        }

    def _stored_format(self) -> Format:
        length = self.data.max_length
        form = Format.of(self._kept_facts, text=self._text, target=self._target)
        if length in (None, form.max_length):
            return form
        block = form.document_length and length
        return replace(form, max_length=length, document_length=block, splits_answers=False)

    def _new_format(self, nodes: dict[str, Node]) -> Format:
        data, date = self.data, None
        tokenizer = self._tokenizer if data.name == "text" else None
        if tokenizer is not None and "strftime_now" in str(tokenizer.chat_template):
            date = self._earlier_facts.get("date") or self.date or datetime.date.today().isoformat()
        limit = tokenizers.length_limit(self._config, tokenizer) or LONGEST_SAMPLE
        block = data.max_length or min(limit, _BLOCK_LENGTH)
        # The tokenizer's limit need not be that of a model which the user wrote.
        is_longer = self._config is not None and tokenizer is not None and not data.max_length
        length = min(limit, LONGEST_SAMPLE) if is_longer else block
        task = self._task(next(iter(nodes.values())))
        return Format(task, length, self._text, self._target, block, not data.max_length, date=date)

    def _task(self, first: Node) -> str:
        data, kind = self.data, task_kind(self.settings.task)
        if isinstance(self._target, list) and "path" in first:
            return self._label_file(Path(first["path"])).encoding.task
        if kind == "binary" or (kind in ("classification", "regression") and not data.target):
            raise UserError(
                f"task={kind} does not fit this data.\nFor labelled text, use data=text "
                "data.target=COLUMN with task=classification or task=regression. task=binary "
                "is for several labels, as in data.target=[A,B]."
            )
        if data.target and kind not in ("causal_lm", "seq2seq"):
            has_amounts = kind == "auto" and "path" in first and self._has_amounts(first["path"])
            return "regression" if kind == "regression" or has_amounts else "classification"
        if kind == "seq2seq" or getattr(self._config, "is_encoder_decoder", False):
            return "seq2seq"
        has_usual_rows = not (is_set(first) or "files" in first or data.text or data.target)
        names = Format("", 0).read(Path(first["path"]), data).names if has_usual_rows else []
        if not set(SIDES) <= set(names):
            return "causal_lm"
        if kind != "custom":
            raise UserError(
                f"{first['path']} has chosen and rejected answers, which no built-in task takes.\n"
                "Name a task of your own, such as the DPO of docs/guides/language-models.md."
            )
        return "preference"

    def _has_amounts(self, path: str) -> bool:
        """As in a table, fractions are no classes. The first rows tell, before any is tokenised."""
        rows = Format("", 0, self._text, self._target).read(Path(path), self.data)
        cells = [row.cells.get(self._target) for row in itertools.islice(rows, _TELLING_ROWS)]
        return _are_amounts(classes_of(read_classes([str(cell or "") for cell in cells])))

    def _label_file(self, path: Path) -> LabelFile:
        """Of targets that are read as a table's. The first file decides what they are."""
        if path not in (files := self._label_files):
            first = next((found.encoding for found in files.values()), None)
            files[path] = read_labels(self, path, encoding=first)
        return files[path]

    def _standardises_amount(self) -> bool:
        """One amount is learnt as it is, unless it is far too large or too fine for a new head."""
        if self._form.task != "regression" or isinstance(self._target, list):
            return False
        has_amount = self.initial and self.initial.num_outputs == 1
        if before := self.earlier or (self.initial if has_amount else None):
            return bool(before.labels)
        amounts = self._texts[0].targets.astype(float)
        is_large = np.sqrt(np.square(amounts).mean()) > _LARGEST_PLAIN_AMOUNT
        is_fine = 0 < amounts.std() < _LEAST_PLAIN_SPREAD
        return (is_large or is_fine) and len(self._pretrained_head()) != 1

    def _pretrained_head(self) -> list[str]:
        """What the model's outputs mean, if it is a classifier already."""
        kinds = getattr(self._config, "architectures", None) or ()
        has_head = any(kind.endswith("ForSequenceClassification") for kind in kinds)
        if not has_head or self.settings.model.get("pretrained") is False:
            return []
        return [str(name) for _, name in sorted(self._config.id2label.items())]

    def _training_labels(self, sets: dict[str, Any]) -> Labels:
        data, trained, targets = self.data, names_of("train", sets), None
        if trained and self._form.task in LABELLED:
            targets = np.concatenate([sets[name].targets for name in trained])
        if not (trained and (data.group or data.time)):
            return Labels(targets)
        if not isinstance(sets.get("train"), TokenisedText):
            raise UserError("data.group and data.time need one file of rows.\nUse data.path=FILE.")
        return self._groups_and_times(sets["train"], data.time)._replace(targets=targets)

    def _groups_and_times(self, text: TokenisedText, time: str | None) -> Labels:
        """A file that is only scored need not have the column of groups."""
        data = self.data
        if self.known and suffix_of(text.path) == ".txt":
            return Labels()
        file = read_table(text.path, data, as_list(data.group) + as_list(time))
        if self.known and not time and not file.find(str(data.group)):
            return Labels()
        frame = read_frame(file, {}, {}, data.group, {})
        rows = np.searchsorted(frame.numbers[:-1], text.row_numbers(slice(None)))
        return labels_at(None, file, frame, rows, time)

    def _open(self, name: str, node: Node) -> Any:
        if not (is_set(node) or "files" in node):
            return self._open_text(name, Path(node["path"]), node.get("text") or self._form.text)
        if self._form.task != "causal_lm":
            raise UserError(
                f"{node.get('path') or node['_target_']} is taken for running tokens, and the "
                f"run is for {self._form.task}.\nUse a decoder with task=causal_lm."
            )
        if not is_set(node):
            dtype = node.get("dtype") or self.data.dtype
            return TokenBlocks(node["files"], dtype, self._block_length)
        dataset = build_dataset(node, key := name.replace("/", "."))
        is_map = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__") and len(dataset)
        if not is_map or "input_ids" not in cast(Any, getattr(dataset[0], "keys", dict))():
            raise UserError(
                f"data.{key} is no map-style dataset of tokens.\nMake each sample a dict with "
                '"input_ids", and with "labels" if only a part of them is learnt.'
            )
        return dataset

    def _open_text(self, name: str, path: Path, column: Any) -> TokenisedText:
        data, form = self.data, replace(self._form, text=column)
        if isinstance(column, list) and (len(column) != 2 or form.task not in LABELLED):
            raise UserError(
                "data.text takes one column, or two with a data.target of classes or amounts.\n"
                "Join the other columns into one."
            )
        # `wraps_prompts` is found out after the run's files are tokenised. It changes no token
        # of a file without plain prompts, so such a file keeps its first cache entry.
        for tried in (replace(form, wraps_prompts=False), form):
            encoder = Encoder(self._tokenizer, tried)
            text = tokenised(path, data, encoder, self._tokenizer_hash)
            if not (form.wraps_prompts and "pair" in text.summary.kinds):
                break
        count, cut = text.summary.rows["read"], text.summary.rows["cut"]
        was_checked = self._kept_facts and not self.is_other
        for empty in () if data.allow_changed or was_checked else text.summary.empty_columns:
            refuse_lost_column(path, empty, count)
        if isinstance(form.target, list):
            text.take_labels(self._label_file(path))
        if not len(text):
            raise UserError(
                f"none of the {count:,} rows of {path} has anything to learn within "
                f"{form.max_length:,} tokens.\nGive them answers or targets, or raise "
                "data.max_length."
            )
        is_asked = data.max_length or self._kept_facts or not name.startswith("train")
        if not is_asked and cut > _MAX_CUT_SHARE * count:
            raise UserError(
                f"{cut:,} of the {count:,} rows of {path} have more than {form.max_length:,} "
                "tokens, and the model would not see all of their text.\nUse a model that reads "
                f"more and raise data.max_length, or set data.max_length={form.max_length} to cut "
                "them off there."
            )
        return text

    def _new_classes(self, sets: dict[str, Any]) -> list[str]:
        target, trained = str(self._form.target), [sets[name] for name in names_of("train", sets)]
        labels = [label for dataset in trained for label in dataset.summary.labels]
        initial = (self.initial and self.initial.classes) or []
        names = classes_of(read_classes(labels, initial))
        is_free_text = len(names) > max(100, sum(map(len, trained)) // 2)
        is_guessed = task_kind(self.settings.task) == "auto"
        if len(names) < 2 or (is_guessed and (_are_amounts(names) or is_free_text)):
            raise UserError(
                f"{target!r} has {len(names):,} distinct values, such as {labels[0][:40]!r}, so it "
                "does not look like classes.\nUse task=regression for amounts, task=seq2seq or "
                "causal_lm for texts, or task=classification."
            )
        if initial and not self.settings.init_skip and (new := set(names) - set(initial)):
            raise UserError(
                f"the weights of init_from know no class {min(new)[:80]!r} of {target!r}.\n"
                "Name the model's last layer in init_skip."
            )
        return in_order_of_head(initial or self._pretrained_head(), names)

    def _facts(self, files: list[TokenisedText | TokenBlocks]) -> dict[str, Any]:
        """What the run stores as `DataInfo.text`."""
        form, texts = self._form, [dataset.summary for dataset in self._texts]
        tokens, samples = sum(t.tokens for t in texts), sum(t.samples for t in texts)
        longest = [t.longest for t in texts] + [self._block_length] * (len(files) - len(texts))
        facts = asdict(form) | {
            "tokenizer_name": self.data.tokenizer,
            "split_words": self._split_words,
            "highest_id": max((file.highest for file in files), default=0),
            "mean_length": tokens // samples if samples else self._block_length,
            "longest": min(max(longest, default=0), form.max_length),
        }
        if self._copy is not None:  # The folder of the run's copy is named by this.
            facts["tokenizer"] = self._earlier_facts["tokenizer"]
        elif self._tokenizer is not None:
            facts["tokenizer"] = self._tokenizer_hash[:32]
        if self.data.name == "tokens" and not self.data.tokenizer:
            return facts
        tokenizer, kinds = self._tokenizer, {kind for text in texts for kind in text.kinds}
        if "chat" in kinds:
            template = Template(tokenizer, form.date)
            facts |= {"stop_token": template.stop_token, "stop_text": template.end}
        # A pad token is often added to the tokenizer alone, and any other pads as well.
        config = self._config and self._config.get_text_config()
        size = getattr(config, "vocab_size", len(tokenizer))
        kept = self._kept_facts.get("pad_token_id")
        pads = kept, tokenizer.pad_token_id, tokenizer.eos_token_id, 0
        return facts | {
            "vocab_size": len(tokenizer),
            "pad_token_id": next(token for token in pads if token is not None and token < size),
            "has_chats": "chat" in kinds,
            "wraps_prompts": "chat" in kinds and "pair" not in kinds,
        }

    def _cut_large(self, splits: dict[str, DatasetSamples], cut: Any) -> bool:
        """Cuts val out where the usual lists of indices would grow with the corpus."""
        whole = splits.get("train")
        if not whole or len(whole) <= _MAX_LISTED_SAMPLES or isinstance(whole.dataset, Mixture):
            return False
        is_stratified = self.labels.strata() is not None and self.stratifies(len(whole))
        is_chosen = is_stratified or self.data.group or self.data.time or self.data.train_size
        if is_chosen or not (cut and isinstance(cut, float)) or names_of("val", splits):
            return False
        total, size = len(whole), max(int(len(whole) * cut), 1)
        splits["train"] = replace(whole, indices=SpacedIndices(total - size, total, False))
        splits["val"] = replace(whole, indices=SpacedIndices(size, total, True))
        return True


def _by_source(samples: DatasetSamples) -> list[DatasetSamples]:
    return [part for part in sources_of(samples).values() if len(part)] or [samples]


def _origins_of(samples: DatasetSamples) -> np.ndarray:
    return np.concatenate([part.dataset.origins(part.indices) for part in _by_source(samples)])


def _are_amounts(names: list[str]) -> bool:
    return all(map(PLAIN_NUMBER.fullmatch, names)) and any(float(name) % 1 for name in names)


def _one_or_list(names: str | list[str] | None) -> Any:
    return names if len(listed := as_list(names)) > 1 else next(iter(listed), None)


@dataclass(frozen=True)
class SpacedIndices(AllIndices):
    """`size` of `total` indices. Those from the other end of each gap are exactly the rest."""

    total: int
    from_end: bool

    def __getitem__(self, places: Any) -> Any:
        places = np.asarray(places, np.int64)
        if self.from_end:
            return -(-(places + 1) * self.total // self.size) - 1
        return places * self.total // self.size

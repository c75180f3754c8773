"""From rows to tokens. A token that is read but not learnt is held as ~id, which is negative."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ...general_util.errors import suggestion
from .chat import Stretch, Template, checked_messages
from .rows import BadRow, Row

SIDES = ("chosen", "rejected")


@dataclass(frozen=True)
class Format:
    """All that decides a file's tokens, beside its content and the tokenizer."""

    task: str
    """causal_lm, seq2seq, preference, classification or regression."""
    max_length: int
    text: str | None = None
    target: str | None = None

    @property
    def columns(self) -> list[str]:
        return [name for name in (self.text, self.target) if name]


class Draft(NamedTuple):
    """A sequence that is yet to be tokenised."""

    text: str
    learnt: list[Stretch]
    """Characters."""
    is_chat: bool = False


class Encoded(NamedTuple):
    sequences: list[np.ndarray]
    """One, or else the chosen and the rejected."""
    cut: int
    """The tokens that max_length has cut off."""
    target: str | float | None = None


def ids_of(tokens: np.ndarray) -> np.ndarray:
    return np.where(tokens < 0, ~tokens, tokens)


class Encoder:
    def __init__(self, tokenizer: Any, form: Format) -> None:
        self.tokenizer, self.form = tokenizer, form
        self.has_met_chats = False

    @cached_property
    def template(self) -> Template:
        self.has_met_chats = True
        return Template(self.tokenizer)

    @cached_property
    def _opening(self) -> list[int]:
        """What the tokenizer puts before plain text."""
        (bare,), framed = self._plain(["a"]), self.tokenizer("a")["input_ids"]
        return list(framed[: framed.index(bare[0])]) if bare and bare[0] in framed else []

    def _plain(self, texts: list[str]) -> list[list[int]]:
        return list(self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"])

    def encode(self, rows: Sequence[Row]) -> list[Encoded]:
        if self.form.task in ("causal_lm", "preference"):
            drafts = _each(self._drafts, rows)
            tokens = iter(self._tokenised([draft for own in drafts for draft in own]))
            return [self._shortened([next(tokens) for _ in own]) for own in drafts]
        inputs = self._framed(_each(self._input, rows), "text")
        if self.form.task != "seq2seq":
            pairs = zip(inputs, _each(self._target, rows), strict=True)
            return [Encoded([~ids], cut, target) for (ids, cut), target in pairs]
        column = self.form.target or "completion"
        outputs = self._framed(_each(lambda cells: _text(cells, column), rows), "text_target")
        return [
            Encoded([np.concatenate([~source, target])], first + second)
            for (source, first), (target, second) in zip(inputs, outputs, strict=True)
        ]

    def encode_inputs(self, rows: Sequence[Row]) -> list[Encoded]:
        """For predicting: what the model reads, whether or not the rows hold the answers."""
        if self.form.task not in ("causal_lm", "preference"):
            inputs = self._framed(_each(self._input, rows), "text")
            return [Encoded([~ids], cut) for ids, cut in inputs]
        drafts, most = _each(self._prompt, rows), self.form.max_length
        encoded = []
        for draft, ids in zip(drafts, self._plain([own.text for own in drafts]), strict=True):
            ids = ids if draft.is_chat else self._opening + ids
            # The end of a prompt is what the model goes on from.
            encoded.append(Encoded([~np.array(ids[-most:], np.int32)], max(len(ids) - most, 0)))
        return encoded

    def _framed(self, texts: list[str], role: str) -> list[tuple[np.ndarray, int]]:
        """With the tokenizer's special tokens around each, which survive a cut."""
        most, found = self.form.max_length, []
        whole = self.tokenizer(**{role: texts}, verbose=False)["input_ids"]
        for text, ids in zip(texts, whole, strict=True):
            if cut := max(len(ids) - most, 0):
                ids = self.tokenizer(**{role: text}, truncation=True, max_length=most)["input_ids"]
            found.append((np.array(ids, np.int32), cut))
        return found

    def _input(self, cells: dict[str, Any]) -> str:
        usual = ("prompt", "text") if self.form.task == "seq2seq" else ("text",)
        names = [self.form.text] if self.form.text else usual
        if list(cells) == ["text"]:  # As the lines of a .txt are.
            names = ["text"]
        return _text(cells, next((name for name in names if name in cells), names[0]), "data.text")

    def _target(self, cells: dict[str, Any]) -> str | float | None:
        """None for a row that has none."""
        name = str(self.form.target)
        if name not in cells:
            raise _lacking(cells, name, "data.target")
        if (value := cells[name]) is None or not str(value).strip():
            return None
        if isinstance(value, list | dict):
            raise BadRow(f"has several values in {name!r}.\nGive each row one class or number.")
        if self.form.task == "classification":
            is_whole = isinstance(value, float) and value.is_integer()
            return str(int(value) if is_whole else value).strip()
        try:
            if math.isfinite(number := float(value)):
                return number
        except (TypeError, ValueError):
            pass
        raise BadRow(f"has {str(value)[:40]!r} in {name!r}.\nFor task=regression, write a number.")

    def _drafts(self, cells: dict[str, Any]) -> list[Draft]:
        if self.form.task == "preference":
            return [self._answered(cells, "prompt", side) for side in SIDES]
        if self.form.target:
            return [self._answered(cells, self.form.text or "text", self.form.target)]
        if not self.form.text and cells.get("messages") is not None:
            messages = checked_messages(cells["messages"], "messages")
            return [Draft(*self.template.masked(messages, cells.get("tools"), 0), True)]
        if not self.form.text and any(cells.get(k) is not None for k in ("prompt", "completion")):
            return [self._answered(cells, "prompt", "completion")]
        if not self.form.text and "text" not in cells:
            raise BadRow(
                f"has only {_listed(cells)}.\nGive each row messages, a prompt and a completion, "
                "chosen and rejected, or text. data.text and data.target name other columns."
            )
        name = self.form.text or "text"
        text = "" if cells.get(name, 0) is None else _text(cells, name, "data.text")
        return [Draft(text, [(0, len(text))] if text.strip() else [])]

    def _answered(self, cells: dict[str, Any], question: str, answer: str) -> Draft:
        is_implied = answer in SIDES and cells.get(question) is None
        if not isinstance(cells.get(answer), list):
            prompt = "" if is_implied else _text(cells, question)
            whole = prompt + _text(cells, answer)
            return Draft(whole, [(len(prompt), len(whole))])
        messages = checked_messages(cells[answer], answer)
        first = len(messages) - 1
        if not (answer in SIDES and messages[0]["role"] != "assistant"):  # It is no whole chat.
            before = checked_messages(cells.get(question), question)
            messages, first = before + messages, len(before)
        return Draft(*self.template.masked(messages, cells.get("tools"), first), True)

    def _prompt(self, cells: dict[str, Any]) -> Draft:
        names = [*filter(None, [self.form.text]), "messages", "prompt", "text"]
        name = next((name for name in names if cells.get(name) is not None), None)
        if name is None:
            raise BadRow(f"has only {_listed(cells)}.\nGive each row one of {', '.join(names)}.")
        if name != "messages" and not isinstance(cells[name], list):
            if not (text := _text(cells, name)):
                raise BadRow(f"has an empty {name!r}.\nGive it a text to go on from.")
            return Draft(text, [])
        messages = checked_messages(cells[name], name)
        if len(messages) > 1 and messages[-1]["role"] == "assistant":
            messages = messages[:-1]
        return Draft(self.template.prompt(messages, cells.get("tools")), [], True)

    def _tokenised(self, drafts: list[Draft]) -> list[np.ndarray]:
        texts = [draft.text for draft in drafts]
        found = self.tokenizer(texts, add_special_tokens=False, verbose=False)
        return [
            _chat_tokens(draft, ids, found.encodings[number].offsets)
            if draft.is_chat
            else self._plain_tokens(draft, ids)
            for number, (draft, ids) in enumerate(zip(drafts, found["input_ids"], strict=True))
        ]

    def _plain_tokens(self, draft: Draft, ids: list[int]) -> np.ndarray:
        if not draft.learnt:
            return np.zeros(0, np.int32)
        prompt: list[int] = []
        if start := draft.learnt[0][0]:
            (prompt,) = self._plain([draft.text[:start]])
            # Generation starts from the prompt's own tokens, so none may reach across its end.
            is_apart = ids[: len(prompt)] == prompt
            ids = ids[len(prompt) :] if is_apart else self._plain([draft.text[start:]])[0]
        end = self.tokenizer.eos_token_id
        closing = [] if end is None or ids[-1:] == [end] else [end]
        opening = [] if (prompt or ids)[: len(self._opening)] == self._opening else self._opening
        return np.array([~own for own in opening + prompt] + ids + closing, np.int32)

    def _shortened(self, sequences: list[np.ndarray]) -> Encoded:
        most = self.form.max_length
        cut = sum(max(len(tokens) - most, 0) for tokens in sequences)
        return Encoded([tokens[:most] for tokens in sequences], cut)


def _chat_tokens(draft: Draft, ids: list[int], offsets: Any) -> np.ndarray:
    tokens, (starts, stops) = ~np.array(ids, np.int32), np.array(offsets).T
    for start, stop in draft.learnt:
        inside = np.flatnonzero((stops > start) & (starts < stop))
        if inside.size:
            tokens[inside[0] : inside[-1] + 1] = ids[inside[0] : inside[-1] + 1]
    return tokens


def _each(read: Any, rows: Sequence[Row]) -> list[Any]:
    found = []
    for row in rows:
        try:
            found.append(read(row.cells))
        except BadRow as problem:
            raise row.error(problem) from problem
    return found


def _text(cells: dict[str, Any], name: str, key: str | None = None) -> str:
    if name not in cells:
        raise _lacking(cells, name, key)
    if isinstance(value := cells[name], bool) or not isinstance(value, str | int | float):
        found = "nothing" if value is None else "no plain text"
        raise BadRow(f"has {found} in {name!r}.\nWrite a text there, or remove the row.")
    return str(value)


def _lacking(cells: dict[str, Any], name: str, key: str | None) -> BadRow:
    if not (advice := suggestion(name, cells)).startswith("Did"):
        advice = f"Add it{f', or name another column in {key}' if key else ''}."
    return BadRow(f"has no {name!r}, but {_listed(cells)}.\n{advice}")


def _listed(cells: dict[str, Any]) -> str:
    return ", ".join(repr(name[:40]) for name in list(cells)[:10]) or "an empty object"

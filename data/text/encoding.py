"""From rows to tokens. A token that is read but not learnt is held as ~id, which is negative."""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...general_util import UserError
from ...trainer.config import DataSettings
from ..rows import Row, Rows, listed, read_rows, suffix_of
from ..tables.columns import as_list
from .chat import BadRow, Chat, Span, Template, checked_messages

SIDES = ("chosen", "rejected")
LABELLED, _CAUSAL = ("classification", "binary", "regression"), ("causal_lm", "preference")
_USUAL_COLUMNS = ("messages", "prompt", "completion", "text", "tools", *SIDES)
# A tokenizer needs hundreds of bytes for each character, so a longer text is given in parts.
_PART_CHARACTERS, _CONTEXT_CHARACTERS, _MOST_CHARACTERS_PER_TOKEN = 2**18, 256, 64


@dataclass(frozen=True)
class Format:
    """With a file's content and the tokenizer, this decides its tokens. A run stores it."""

    task: str
    """causal_lm, seq2seq, preference, classification, binary or regression."""
    max_length: int
    text: Any = None
    """A column, or a list of two for a pair of sentences."""
    target: Any = None
    """A column, or a list of them. Several labels are read as a table's, apart from the tokens."""
    document_length: int | None = None
    """Plain text is split into samples of this length. With None it is cut off at max_length."""
    splits_answers: bool = False
    """Whether a chat or a completion beyond max_length is split too, and not cut off."""
    wraps_prompts: bool = False
    """Whether a prompt in plain text is a user's message, as for a run on chats."""
    date: str | None = None
    """What a chat template takes for today."""

    @classmethod
    def of(cls, facts: dict[str, Any], **changes: Any) -> "Format":
        """That of a stored run, from its `DataInfo.text`."""
        stored = {key.name: facts[key.name] for key in fields(cls) if key.name in facts}
        return cls(**stored | changes)

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys([*as_list(self.text), *as_list(self.target), *_USUAL_COLUMNS]))

    def read(self, path: Path, options: DataSettings) -> Rows:
        as_lines = suffix_of(path) == ".txt" and not (self.text or self.target)
        return read_rows(path, options, self.columns, as_lines=as_lines)

    def written(self, row: Row) -> list[str]:
        """What tells the row from others: one text, or a pair. Another label leaves it the same."""
        # The prefixes differ, since a language model that has read a text has not learnt its label.
        if self.task in LABELLED:
            return [f"labelled\0{row.cells.get(name)}" for name in as_list(self.text or "text")]
        cells = map(row.cells.get, self.columns)
        return ["\0".join(["read", *(str(cell) for cell in cells if cell is not None)])]


class Draft(NamedTuple):
    """A sequence that is yet to be tokenised."""

    text: str
    learnt: list[Span]
    """The characters that count in the loss."""
    kind: str
    """chat, pair or document."""


class Encoded(NamedTuple):
    sequences: list[np.ndarray]
    """One, or else the chosen and the rejected."""
    is_cut: bool = False
    """Whether some of its text is read in no sample."""
    label: str = ""
    answer: str = ""
    """As the file writes it, which the tokens may not give back."""
    types: Sequence[int] = ()
    """A pair's token_type_ids, if the tokenizer gives them."""


def ids_of(tokens: np.ndarray) -> np.ndarray:
    return np.where(tokens < 0, ~tokens, tokens)


class Encoder:
    """The one way from rows to tokens, for training, evaluating and predicting."""

    def __init__(self, tokenizer: Any, form: Format) -> None:
        self.tokenizer, self.form = tokenizer, form
        (bare,), framed = self._plain(["a"]), list(tokenizer("a")["input_ids"])
        self._opening = framed[: framed.index(bare[0])] if bare and bare[0] in framed else []
        """What the tokenizer puts before plain text."""
        self.kinds_met: set[str] = set()
        self.empty_columns = [] if form.task in _CAUSAL else as_list(form.text or "text")
        """The inputs of a classifier or an encoder that have been empty in every row so far."""

    @cached_property
    def template(self) -> Template:
        return Template(self.tokenizer, self.form.date)

    def _plain(self, texts: list[str]) -> list[list[int]]:
        return list(self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"])

    def encode(self, rows: Sequence[Row]) -> list[list[Encoded]]:
        """Each row's samples. A long row may have several."""
        if self.form.task in _CAUSAL:
            drafts = _each(self._drafts, rows)
            self.kinds_met |= {sides[0].kind for sides in drafts}
            tokens = iter(self._tokenised([draft for sides in drafts for draft in sides]))
            return [self._samples(sides[0], [next(tokens) for _ in sides]) for sides in drafts]
        inputs = self.encode_inputs(rows)
        if self.form.task in LABELLED:
            labels = zip(inputs, _each(self._label, rows), strict=True)
            return [[one._replace(label=label)] for one, label in labels]
        answers = _each(partial(_text, name=self.form.target or "completion"), rows)
        return [
            [Encoded([np.concatenate([*one.sequences, ids])], one.is_cut or is_cut, answer=answer)]
            for one, (ids, is_cut, _), answer in zip(
                inputs, self._truncated(text_target=answers), answers, strict=True
            )
        ]

    def encode_inputs(self, rows: Sequence[Row], room: int = 0, kept: int = 0) -> list[Encoded]:
        """What the model reads, whether or not the rows hold the answers.

        A prompt of more than `room` tokens is refused, unless its last `kept` tokens will do.
        """
        if self.form.task not in _CAUSAL:
            return self._inputs(rows)
        drafts, encoded = _each(self._prompt, rows), []
        found = self._plain([_shortened(draft.text, room, "left") for draft in drafts])
        for row, draft, ids in zip(rows, drafts, found, strict=True):
            ids = ids if draft.kind == "chat" else self._opening_for(ids) + ids
            if is_cut := len(ids) > room:
                if not kept:
                    raise UserError(
                        f"{row.place} has more tokens than the {room:,} that the model reads.\n"
                        f"Shorten it, or add data.max_length={room // 2} to keep only its end."
                    )
                opening = self._opening_in(ids, kept := min(kept, room))
                ids = opening + ids[len(opening) - kept :]
            encoded.append(Encoded([~np.array(ids or self._opening, np.int32)], is_cut))
        return encoded

    def _inputs(self, rows: Sequence[Row]) -> list[Encoded]:
        """Of a classifier or an encoder: one text, or a pair."""
        texts, names = {}, as_list(self.form.text or "text")
        for role, name in zip(("text", "text_pair"), names, strict=False):
            texts[role] = _each(partial(self._input, name=name), rows)
            if name in self.empty_columns and any(map(str.strip, texts[role])):
                self.empty_columns = [other for other in self.empty_columns if other != name]
        return [
            Encoded([~ids], is_cut, types=types) for ids, is_cut, types in self._truncated(**texts)
        ]

    def _truncated(self, **texts: list[str]) -> Iterator[tuple[np.ndarray, bool, Sequence[int]]]:
        """Each row's tokens with the special ones, whether it is cut, and a pair's types."""
        length, side = self.form.max_length, self.tokenizer.truncation_side
        texts = {role: [_shortened(one, length, side) for one in texts[role]] for role in texts}
        found = self.tokenizer(**texts, truncation="longest_first", max_length=length)
        tokens = found["input_ids"]
        # With a row at least, this call also turns the truncation off before a run stores it.
        full = [n for n, ids in enumerate(tokens) if len(ids) >= length] or [0]
        again = {role: [texts[role][n] for n in full] for role in texts}
        whole = dict(zip(full, self.tokenizer(**again, verbose=False)["input_ids"], strict=True))
        types = found.get("token_type_ids") if len(texts) > 1 else None
        for n, ids in enumerate(tokens):
            yield (
                np.array(ids, np.int32),
                len(whole.get(n, ())) > len(ids),
                types[n] if types else (),
            )

    def _in_parts(self, text: str, learnt: list[Span]) -> np.ndarray:
        """The tokens of a text that is too long to be tokenised at once."""
        # Before a space, or else a line end, no token is torn.
        full, less, parts = f".{{1,{_PART_CHARACTERS}}}", f".{{1,{_PART_CHARACTERS - 1}}}", []
        splitter = re.compile(rf"{full}\Z|{less}(?= )|{less}(?=\n)|{full}", re.DOTALL)
        for start, end in itertools.pairwise(sorted({0, len(text), *itertools.chain(*learnt)})):
            is_learnt = any(first <= start < last for first, last in learnt)
            for part in splitter.finditer(text, start, end):
                # With what precedes it, a part gets the tokens that it has in the whole text.
                before = text[max(part.start() - _CONTEXT_CHARACTERS, 0) : part.start()]
                ids = self._apart(before, part[0], *self._plain([before + part[0]]))[1]
                parts.append(np.array(ids, np.int32) if is_learnt else ~np.array(ids, np.int32))
        return np.concatenate(parts)

    def _apart(self, first: str, second: str, joined: list[int]) -> tuple[list[int], list[int]]:
        """The tokens of each text, from those of both together unless one reaches across."""
        before = self._plain([first])[0] if first else []
        if joined[: len(before)] == before:
            return before, joined[len(before) :]
        return before, self._plain([second])[0]

    def _input(self, cells: dict[str, Any], name: str) -> str:
        takes_prompts = self.form.task == "seq2seq" and not self.form.text
        has_prompt = takes_prompts and ("prompt" in cells or "text" not in cells)
        return _text_or_empty(cells, "prompt" if has_prompt else name)

    def _label(self, cells: dict[str, Any]) -> str:
        """As it is written. What it means is decided for the whole column."""
        if isinstance(name := self.form.target, list):
            return "0"  # Several targets are read as a table.
        if isinstance(value := _cell(cells, name), list | dict):
            raise BadRow(f"has several values in {name!r}.\nGive each row one class or number.")
        is_whole = isinstance(value, float) and value.is_integer()
        return "" if value is None else str(int(value) if is_whole else value).strip()

    def _drafts(self, cells: dict[str, Any]) -> list[Draft]:
        if self.form.task == "preference":
            return [self._answered(cells, "prompt", side) for side in SIDES]
        if self.form.target:
            return [self._answered(cells, self.form.text or "text", self.form.target)]
        if not self.form.text and cells.get("messages") is not None:
            return [self._chat(checked_messages(cells["messages"], "messages"), cells, 0)]
        if not self.form.text and any(cells.get(k) is not None for k in ("prompt", "completion")):
            return [self._answered(cells, "prompt", "completion")]
        text = _text_or_empty(cells, self.form.text or "text")
        return [Draft(text, [(0, len(text))] if text.strip() else [], "document")]

    def _answered(self, cells: dict[str, Any], question: str, answer: str) -> Draft:
        is_implied = answer in SIDES and cells.get(question) is None
        if not isinstance(cells.get(answer), list):
            prompt, said = "" if is_implied else _text(cells, question), _text(cells, answer)
            if self._is_message(prompt):
                asked = {"role": "user", "content": prompt}
                return self._chat([asked, {"role": "assistant", "content": said}], cells, 1)
            return Draft(prompt + said, [(len(prompt), len(prompt) + len(said))], "pair")
        messages = checked_messages(cells[answer], answer)
        first = len(messages) - 1
        if not (answer in SIDES and messages[0]["role"] != "assistant"):  # It is no whole chat.
            before = checked_messages(cells.get(question), question)
            messages, first = before + messages, len(before)
        return self._chat(messages, cells, first)

    def _chat(self, messages: Chat, cells: dict[str, Any], first: int) -> Draft:
        turns = [
            number
            for number, message in enumerate(messages[first:], first)
            if message["role"] == "assistant" and message.get("weight", 1)
        ]
        return Draft(*self.template.masked(messages, cells.get("tools"), turns), "chat")

    def _is_message(self, prompt: str) -> bool:
        """One that holds the end of a turn has been through the template already."""
        return self.form.wraps_prompts and self.template.end not in prompt

    def _prompt(self, cells: dict[str, Any]) -> Draft:
        names = [*filter(None, [self.form.text]), "messages", "prompt", "text"]
        name = next((name for name in names if cells.get(name) is not None), None)
        if name is None or cells[name] == "":
            raise BadRow(
                f"has an empty prompt, or none, among {listed([*cells], 10)}.\n"
                f"Give it a text to go on from, in one of {', '.join(names)}."
            )
        if name == "messages" or isinstance(cells[name], list):
            messages = checked_messages(cells[name], name)
        elif self._is_message(text := _text(cells, name)):
            messages = [{"role": "user", "content": text}]
        else:
            return Draft(text, [], "pair")
        if len(messages) > 1 and messages[-1]["role"] == "assistant":
            messages = messages[:-1]
        return Draft(self.template.prompt(messages, cells.get("tools")), [], "chat")

    def _tokenised(self, drafts: list[Draft]) -> Iterator[np.ndarray]:
        texts = [draft.text if len(draft.text) <= _PART_CHARACTERS else "" for draft in drafts]
        found = self.tokenizer(texts, add_special_tokens=False, verbose=False)
        for number, (draft, ids) in enumerate(zip(drafts, found["input_ids"], strict=True)):
            if not draft.learnt:
                yield np.zeros(0, np.int32)
                continue
            if len(draft.text) > _PART_CHARACTERS:
                tokens = self._in_parts(draft.text, draft.learnt)
            elif draft.kind == "chat":
                tokens = _chat_tokens(draft, ids, found.encodings[number].offsets)
            else:
                # Generation starts from the prompt's tokens, so none may reach across its end.
                start = draft.learnt[0][0]
                prompt, answer = self._apart(draft.text[:start], draft.text[start:], ids)
                tokens = np.array([~token for token in prompt] + answer, np.int32)
            yield tokens if draft.kind == "chat" else self._opened_and_ended(tokens)

    def _opened_and_ended(self, tokens: np.ndarray) -> np.ndarray:
        end = self.tokenizer.eos_token_id
        closing = [] if end is None or tokens[-1:].tolist() == [end] else [end]
        opening = self._opening_for(ids_of(tokens[: len(self._opening)]).tolist())
        return np.concatenate([~np.array(opening, np.int32), tokens, np.array(closing, np.int32)])

    def _opening_for(self, ids: list[int]) -> list[int]:
        """Nothing for a text that begins with the opening token itself."""
        return [] if ids[: len(self._opening)] == self._opening else self._opening

    def _opening_in(self, ids: list[int], length: int) -> list[int]:
        """What a later part of these tokens begins with too, since some models need it."""
        return [] if self._opening_for(ids) or length < 4 * len(self._opening) else self._opening

    def _samples(self, draft: Draft, sequences: list[np.ndarray]) -> list[Encoded]:
        """A long row is split into several, or else cut off."""
        tokens, most = sequences[0], self.form.max_length
        is_split = self.form.splits_answers and self.form.task == "causal_lm"
        length = self.form.document_length if draft.kind == "document" else most if is_split else 0
        if length and len(tokens) > length:
            return list(self._pieces(draft, tokens, length))
        is_cut = any(len(side) > most for side in sequences)
        answer = _written_answer(draft, tokens, 0, most)
        return [Encoded([side[:most] for side in sequences], is_cut, answer=answer)]

    def _pieces(self, draft: Draft, tokens: np.ndarray, length: int) -> Iterator[Encoded]:
        """Each token is learnt in one. An answer gets at least half a piece of what precedes it."""
        opening = self._opening_in(ids_of(tokens[: len(self._opening)]).tolist(), length)
        most = 1 if draft.kind == "document" else length
        learnt, read = np.flatnonzero(tokens[1:] >= 0) + 1, 0
        while len(learnt):
            first = int(learnt[0])
            # All of a question that no piece has read yet, if that leaves room to answer.
            least = min(max(first - read, length // 2), length * 3 // 4, most)
            count = np.searchsorted(learnt, max(length, first + length - least - len(opening)))
            stop, learnt = int(learnt[count - 1]) + 1, learnt[count:]
            start = max(0, stop - length, first - most - len(opening))
            piece = np.concatenate([~ids_of(tokens[start:first]), tokens[first:stop]])
            piece[: len(opening)] = [~token for token in opening]
            yield Encoded([piece], start > read, answer=_written_answer(draft, tokens, first, stop))
            read = stop


def _shortened(text: str, room: int, side: str) -> str:
    """Without what lies far beyond `room` tokens, on the side where tokens will be cut off."""
    reach = max(_PART_CHARACTERS, room * _MOST_CHARACTERS_PER_TOKEN)
    return text[-reach:] if side == "left" else text[:reach]


def _written_answer(draft: Draft, tokens: np.ndarray, first: int, stop: int) -> str:
    """The last answer that begins between these tokens, if there is one."""
    is_learnt = tokens[: 0 if draft.kind == "document" else stop] >= 0
    starts = np.flatnonzero(np.diff(is_learnt, prepend=False) & is_learnt)
    has_answer = len(starts) and starts[-1] >= first
    return draft.text[slice(*draft.learnt[len(starts) - 1])] if has_answer else ""


def _chat_tokens(draft: Draft, ids: list[int], offsets: Any) -> np.ndarray:
    tokens, (starts, stops) = ~np.array(ids, np.int32), np.array(offsets).T
    for start, stop in draft.learnt:
        if (inside := np.flatnonzero((stops > start) & (starts < stop))).size:
            tokens[inside[0] : inside[-1] + 1] = ids[inside[0] : inside[-1] + 1]
    return tokens


def _each(read: Callable[[dict[str, Any]], Any], rows: Sequence[Row]) -> list[Any]:
    found = []
    for row in rows:
        try:
            found.append(read(row.cells))
        except BadRow as problem:
            raise UserError(f"{row.place} {problem}") from problem
    return found


def _cell(cells: dict[str, Any], name: str) -> Any:
    if name not in cells:
        raise BadRow(
            f"has no {name!r}, but {listed([*cells], 10)}.\nAdd it, or name other columns in "
            "data.text and data.target. A chat goes into 'messages'."
        )
    return cells[name]


def _text(cells: dict[str, Any], name: str) -> str:
    if type(value := _cell(cells, name)) not in (str, int, float):
        found = "nothing" if value is None else "no plain text"
        raise BadRow(f"has {found} in {name!r}.\nWrite a text there, or remove the row.")
    return str(value)


def _text_or_empty(cells: dict[str, Any], name: str) -> str:
    return "" if cells.get(name, "") is None else _text(cells, name)

"""Which characters of a chat are the assistant's, under the tokenizer's own template.

A turn is learnt from where the template's prompt for it ends, since generation will start there,
up to and with its end-of-turn token.
"""

import datetime
import re
from functools import cached_property
from typing import Any

import numpy as np

from ...general_util import UserError

Chat = list[dict[str, Any]]
Span = tuple[int, int]
_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
_MARKED = re.compile(r"\{%-?\s*generation\s*-?%\}")
_MAX_MARKED_CHARACTERS = 2**21  # transformers finds the marks by tokenising the whole at once.
_OTHER_TEMPLATE = (
    "Name a tokenizer with another template in data.tokenizer, such as one with {% generation %} "
    "marks, or write the rows as a prompt and a completion in plain text."
)
_ONLY_LAST = (
    "To learn only the last turn, give it as the completion, and the others as the prompt. "
)
_QUESTION = {"role": "user", "content": "Which colour"}
_ANSWER = {"role": "assistant", "content": "Turquoise"}


class BadRow(Exception):
    """What is wrong with a row, as the end of a sentence, and then the fix."""


def checked_messages(value: Any, column: str) -> Chat:
    advice = 'Write it as [{"role": "user", "content": "…"}, {"role": "assistant", …}].'
    if not isinstance(value, list) or not value or not all(isinstance(m, dict) for m in value):
        raise BadRow(f"has no list of messages in {column!r}.\n{advice}")
    for number, message in enumerate(value, 1):
        if (role := message.get("role")) not in _ROLES:
            found = "no role" if role is None else f"the role {str(role)[:40]!r}"
            raise BadRow(f"has {found} in message {number}.\nUse one of {', '.join(_ROLES)}.")
        if not isinstance(message.get("content"), str | list) and not message.get("tool_calls"):
            raise BadRow(f"has no text as the content of message {number}.\n{advice}")
        if message.get("weight") not in (None, 0, 1) and role == "assistant":
            raise BadRow(
                f"has the weight {repr(message['weight'])[:40]} in message {number}.\n"
                "Write 1 for a turn that is learnt, and 0 for one that is only read."
            )
    # Parquet gives every message all keys, and templates ask whether one is defined.
    return [{"content": ""} | {k: v for k, v in one.items() if v is not None} for one in value]


def _on_date(template: str, date: str) -> str:
    """transformers hands no function of ours to a template, so a macro hides its clock."""
    day = datetime.date.fromisoformat(date)
    codes = sorted(set(re.findall(r"%[-_0^]?[a-zA-Z]", template)))
    filters = "".join(f"|replace({code!r}, {day.strftime(code)!r})" for code in codes)
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n" + template


class Template:
    def __init__(self, tokenizer: Any, date: str | None = None) -> None:
        if not tokenizer.chat_template or not tokenizer.is_fast:
            lacks = "offsets of its tokens" if tokenizer.chat_template else "chat template"
            raise UserError(
                f"the rows are chats, and the tokenizer {tokenizer.name_or_path} has no {lacks}.\n"
                "Name one that has in data.tokenizer, such as that of the model's instruct "
                "version, or write the rows as a prompt and a completion in plain text."
            )
        self._tokenizer, self._date, self._header = tokenizer, date, ""
        self.has_marks = bool(_MARKED.search(tokenizer.get_chat_template()))
        added = sorted((t for t in tokenizer.get_added_vocab() if t.strip()), key=len, reverse=True)
        self._added = re.compile("|".join(map(re.escape, added)) or "(?!)")
        try:  # A chat of two turns shows how the template begins and ends an answer.
            prompt, whole = self.prompt([_QUESTION], None), self._render([_QUESTION, _ANSWER], None)
            ignores_prompt = prompt == self._render([_QUESTION], None)
        except BadRow as error:
            raise UserError(f"a chat of one question and one answer {error}") from error
        before, found, after = whole.partition(_ANSWER["content"])
        closing = self._added.search(after := after.strip())
        self.end = after[: closing.end()] if closing else after
        """What ends the assistant's turn at the end of a chat."""
        if not found or not self.end:
            fault = "has no token that ends" if found else "leaves out or rewrites"
            raise UserError(
                f"the chat template of {self._tokenizer.name_or_path} {fault} the assistant's "
                f"turn, so it cannot be masked rightly.\n{_OTHER_TEMPLATE}"
            )
        if ignores_prompt and before.startswith(prompt):
            # It ignores add_generation_prompt, and the role's name is not the assistant's to say.
            self._header = before.removeprefix(prompt).rstrip(" ")

    @cached_property
    def _earlier_end(self) -> str | None:
        """What ends a turn that others follow."""
        after = self._render([_QUESTION, _ANSWER, _QUESTION], None).partition(_ANSWER["content"])[2]
        if after.lstrip().startswith(self.end):
            return self.end
        return found[0] if (found := self._added.match(after.lstrip())) else None

    @property
    def stop_token(self) -> int | None:
        """The token at which generation must stop, where a single one ends a turn."""
        tokens = self._tokenizer.encode(self.end, add_special_tokens=False)
        return tokens[-1] if len(tokens) == 1 or self._added.search(self.end) else None

    def _render(self, messages: Chat, tools: Any, tokenize: bool = False, **options: Any) -> Any:
        try:
            if self._date:
                template = self._tokenizer.get_chat_template(tools=tools)
                options["chat_template"] = _on_date(template, self._date)
            return self._tokenizer.apply_chat_template(
                messages, tools=tools, tokenize=tokenize, **options
            )
        except Exception as error:  # A template may raise anything.
            raise BadRow(
                f"is refused by the chat template: {str(error)[:200].rstrip('.')}.\n"
                "Give it messages that the template takes."
            ) from error

    def prompt(self, messages: Chat, tools: Any) -> str:
        """The text after which the assistant answers."""
        return str(self._render(messages, tools, add_generation_prompt=True)) + self._header

    def masked(self, messages: Chat, tools: Any, turns: list[int]) -> tuple[str, list[Span]]:
        """The whole chat, and the characters of these turns of the assistant's."""
        whole = self._render(messages, tools)
        if self.has_marks and len(whole) <= _MAX_MARKED_CHARACTERS:
            return whole, self._marked(whole, messages, tools, turns) if turns else []
        # A greeting that opens the chat answers nothing.
        return whole, [self._turn(whole, messages, tools, number) for number in turns if number]

    def _turn(self, whole: str, messages: Chat, tools: Any, number: int) -> Span:
        prompt = self.prompt(messages[:number], tools)
        is_last, start = number + 1 == len(messages), len(prompt)
        so_far = whole if is_last else self._render(messages[: number + 1], tools)
        if whole.startswith(prompt):
            if whole.startswith(so_far):
                found = so_far.rfind(self.end, start)  # A call of a tool may end otherwise.
                return start, found + len(self.end) if found >= 0 else len(so_far.rstrip())
            end = self._earlier_end
            if end and end not in str(messages[number]) and (found := whole.find(end, start)) >= 0:
                return start, found + len(end)
        raise BadRow(
            f"cannot be masked rightly: in the whole chat, the template writes message "
            f"{number + 1} or those before it otherwise than when it asks for that answer.\n"
            f"{'' if is_last else _ONLY_LAST}{_OTHER_TEMPLATE}"
        )

    def _marked(self, whole: str, messages: Chat, tools: Any, turns: list[int]) -> list[Span]:
        encoded = self._render(
            messages, tools, tokenize=True, return_dict=True, return_assistant_tokens_mask=True
        )
        offsets = encoded.encodings[0].offsets
        edges = np.flatnonzero(np.diff([0, *encoded["assistant_masks"], 0])).reshape(-1, 2)
        spans = [(offsets[first][0], offsets[stop - 1][1]) for first, stop in edges]
        answers = [n for n, message in enumerate(messages) if message["role"] == "assistant"]
        if len(spans) == len(answers):
            spans = [spans[answers.index(number)] for number in turns]
        elif turns != answers[-len(turns) :]:
            raise BadRow(
                f"has {len(answers)} answers, some with the weight 0, and the chat template "
                f"marks {len(spans)} stretches.\n{_ONLY_LAST}{_OTHER_TEMPLATE}"
            )
        elif turns != answers:
            spans = spans[-len(turns) :]
        # Marks often leave the end-of-turn token out, and the model would never stop.
        for number, (start, stop) in enumerate(spans):
            rest = whole[stop : stop + len(self.end) + 16]
            if self.end not in whole[start:stop] and rest.lstrip().startswith(self.end):
                spans[number] = start, stop + rest.index(self.end) + len(self.end)
        return spans

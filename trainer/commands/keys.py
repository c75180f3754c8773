"""`anyrank keys` and `anyrank init`: finding a key, and a small project to start from."""

import os
import shlex
import shutil
from pathlib import Path
from textwrap import wrap

from ...general_util import UserError
from ..config.keys import hint_for, search
from ..config.schema import key_info

_STARTER = Path(__file__).with_name("starter")
SCHEMA = _STARTER / "conf/schema.json.in"
"""docs/generate_keys.py writes it."""


def keys(words: list[str], schema: bool) -> str:
    if schema:
        return SCHEMA.read_text().rstrip()
    word = " ".join(words)
    # Without the whole phrase, those that have the rarest of its words.
    if not (found := search(word) or min(filter(None, map(search, words)), key=len, default=[])):
        raise UserError(f"no key has {word} in its name or meaning.\n{hint_for(word)}")
    width, entries = min(shutil.get_terminal_size().columns, 100) - 4, []
    for key in found:
        facts = {"Default": key.default, "Values": key_info(key.name).rule.get("must_be")}
        texts = key.meaning, " ".join(f"{name}: {fact}." for name, fact in facts.items() if fact)
        lines = [line for text in texts for line in wrap(text, width, break_on_hyphens=False)]
        entries.append("\n    ".join([key.name, *lines]))
    return "\n\n".join(entries)


def init(project: Path) -> str:
    files = {project / p.relative_to(_STARTER).with_suffix(""): p for p in _STARTER.rglob("*.in")}
    for path in files:
        existing = next(filter(os.path.lexists, (path, *path.parents)))
        if existing == path or not existing.is_dir():
            raise UserError(f"{existing} exists already.\nName a new folder: nothing is replaced.")
        if not os.access(existing, os.W_OK):
            raise UserError(f"cannot write to {existing}.\nName another folder.")
    for path, template in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(template, path)
    command = f"cd {shlex.quote(str(project))} && anyrank train --config-dir conf experiment=first"
    return "\n".join([*sorted(map(str, files)), f"\nTo train: {command}"])

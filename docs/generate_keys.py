"""Writes keys.md, the reference of the keys, from trainer/config/keys.yaml and conf/."""

import re
from itertools import groupby
from pathlib import Path

from anyrank.trainer.config.compose import Composer
from anyrank.trainer.config.identity import defines_experiment, flatten
from anyrank.trainer.config.keys import Key, catalogue
from anyrank.trainer.config.schema import key_info

PAGE = Path(__file__).with_name("keys.md")
OPENING = """\
<!-- Written by docs/generate_keys.py. Edit trainer/config/keys.yaml instead. -->

# All keys

```sh
anyrank keys accumulation    # search this page from a terminal
anyrank train --cfg job      # the values that a command would use
anyrank keys --schema        # a JSON Schema, with which an editor completes and checks your files
```

Set a key on the command line, as in `optimizer.lr=0.01`, or in an experiment's file. `data=table`
chooses an option of a group, and a key whose default names options exists only with those. A key
that begins with `+` needs that plus on the command line, and none in a file.

A key that is *fixed for a run* defines the experiment, so resuming with another value is refused.
To change it, use `anyrank fork` or start a new run. You may change any other key when you resume,
but the data's content must stay the same."""
RECIPE = ("optimizer.lr", "trainer.batch_size", "trainer.max_epochs", "trainer.clip_grad_norm")


def recipe_of(model: str) -> str:
    composer = Composer()
    config = flatten(composer.resolve(composer.compose([model, "data=mnist"])))
    choices = [f"`{group}={config[f'{group}.name']}`" for group in ("optimizer", "scheduler")]
    values = [f"`{key}={config[key]}`" for key in RECIPE if config[key] is not None]
    return f"Its recipe is {', '.join(choices + values)}."


def with_code(default: str) -> str:
    if default.startswith("that of"):
        return default
    parts = (part.partition(" with ") for part in default.split("; "))
    return "; ".join(
        f"`{value}`{with_}" + ", ".join(f"`{name}`" for name in options.split(", ") if name)
        for value, with_, options in parts
    )


def entry(dotted: str, key: Key) -> str:
    if not key.default:
        recipe = f" {recipe_of(dotted)}" if re.match("model=(?!custom)", dotted) else ""
        return f"- **`{key.name}`**: {key.meaning}{recipe}"
    facts = [f"Default: {with_code(key.default)}."]
    if must_be := key_info(dotted).rule.get("must_be"):
        facts.append(f"Values: {must_be}.")
    is_fixed = defines_experiment(dotted) or dotted in ("experiment", "debug")
    if dotted != "run_dir":
        facts.append("*Fixed for a run.*" if is_fixed else "*May change on resuming.*")
    return f"### `{key.name}`\n\n{key.meaning}\n\n{' '.join(facts)}"


def page() -> str:
    sections = groupby(catalogue().items(), lambda item: item[1].section)
    entries = {title: [entry(*item) for item in items] for title, items in sections}
    links = [
        f"- [{title}](#{re.sub(r'[^a-z -]', '', title.lower()).replace(' ', '-')})"
        for title in entries
    ]
    blocks = [OPENING, "\n".join(links)]
    for title, texts in entries.items():
        blocks += [f"## {title}", *texts]
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")

"""All that decides a run's results, as one value, and how two such values differ. No torch."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property

from ..config import identity
from ..config.schema import Node
from .code import attempt_of, modules_of
from .run_folder import Run

Files = dict[str, dict[str, str]]
"""From a config key to the `path` that it gives, and the `sha256` of what was there.

A pretrained model's folder has up to three: KEY for its weights, KEY/config and KEY/tokenizer.
"""
# Of a dataset that draws from a generator of its own, these differ at each reading.
_OF_SAMPLES = (": spaced", ": samples")


@dataclass(frozen=True)
class Inputs:
    """A checksum that is not known, on either side, makes no difference."""

    config: Node = field(default_factory=dict)
    """The dotted keys that define the experiment."""
    code: dict[str, str] = field(default_factory=dict)
    """Of the user's modules, and of what a script or a notebook defines."""
    files: Files = field(default_factory=dict)
    data: dict[str, str] = field(default_factory=dict)
    """By "SPLIT: what". `checked_data` compares these with the data that a job has loaded."""

    @classmethod
    def of_config(cls, config: Node, files: Files, **checksums: dict[str, str]) -> "Inputs":
        return cls(identity.identity(config) | identity.commits(config), files=files, **checksums)

    @classmethod
    def of_run(cls, run: Run, step: int | None = None) -> "Inputs":
        """With the code that trained `step`, or else the last attempt's."""
        code = modules_of(run, step) | attempt_of(run, step).get("definitions", {})
        return cls.of_config(
            run.config, run.stored.files, code=code, data=data_checksums(run.stored.data)
        )

    @cached_property
    def experiment(self) -> Node:
        """The config with each file's content in place of its path, since a file may move."""
        contents = defaultdict(list)
        for name in sorted(self.files):
            contents[config_key(name)].append(self.files[name]["sha256"])
        return {key: contents.get(key, value) for key, value in self.config.items()}


@dataclass(frozen=True)
class Differences:
    config: list[str]
    """A line for each key. The other lists have names."""
    code: list[str]
    files: list[str]
    data: list[str]


def differences(a: Inputs, b: Inputs) -> Differences:
    def differing(ours: dict[str, str], theirs: dict[str, str]) -> list[str]:
        return sorted(name for name in ours.keys() & theirs.keys() if ours[name] != theirs[name])

    def is_settled(key: str) -> bool:
        # Of a model whose commit could not be looked up, only the branch is known, if that.
        is_known = [identity.is_commit(key, side.config.get(key)) for side in (a, b)]
        return is_known[0] != is_known[1] or a.experiment.get(key) == b.experiment.get(key)

    configs = ({k: v for k, v in side.config.items() if not is_settled(k)} for side in (a, b))
    files = ({key: file["sha256"] for key, file in side.files.items()} for side in (a, b))
    return Differences(
        identity.differences(*configs),
        differing(a.code, b.code),
        differing(*files),
        differing(a.data, b.data),
    )


def config_key(name: str) -> str:
    """Of an entry of `Files`."""
    return name.partition("/")[0]


def data_checksums(data: Node | None) -> dict[str, str]:
    """From the data's description in run.json."""
    if not (data and data.get("fingerprint")):
        return {}
    checksums = data.get("checksums") or {"all: spaced": data["fingerprint"]}
    unsteady = () if data.get("repeats", True) else _OF_SAMPLES
    return {name: value for name, value in checksums.items() if not name.endswith(unsteady)}


def some_of(names: list[str], most: int = 5) -> str:
    more = len(names) - most
    return ", ".join(names[:most]) + (f" and {more} more" if more > 0 else "")

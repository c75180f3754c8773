"""Keeping secrets from Hydra's sweepers and launchers, which log, store and pickle all they get."""

import copy
import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf, read_write

from ...general_util.distributed.processes import environment
from ...general_util.errors import UserError
from ...general_util.files import json_sha256
from .identity import flatten
from .job import Job
from .overrides import hidden_override, secrets_written_in
from .schema import Node
from .secrets import Rules, for_shell, marks_in, split_secrets
from .tree import leaves, map_leaves

_VARIABLE = "ANYRANK_SWEEP_SECRETS"


class SweepSecrets:
    """The sweeper sees a word such as secret-0- for each secret, and each job gets it back."""

    def __init__(self, cfg: DictConfig) -> None:
        self._rules = Rules.of(cfg)
        self._words: dict[str, str] = {}
        self._seen: dict[str, Node] = {}

    def _word_for(self, secret: str) -> str:
        return self._words.setdefault(secret, f"secret-{len(self._words)}-")

    def hidden(self, overrides: Sequence[str]) -> list[str]:
        return [hidden_override(line, self._rules, self._word_for) for line in overrides]

    def restored(self, overrides: Sequence[str]) -> list[str]:
        secrets = {word: secret for secret, word in self._words.items()}
        return [
            re.sub(r"secret-\d+-", lambda m: secrets.get(m[0], m[0]), line) for line in overrides
        ]

    def hidden_cfg(self, cfg: DictConfig) -> DictConfig:
        """A copy for multirun.yaml."""
        shown, written = copy.deepcopy(cfg), OmegaConf.to_container(cfg)
        if (changed := map_leaves(written, self._hide)) != written:
            with read_write(shown.hydra):
                shown.merge_with(changed)
        return shown

    def _hide(self, key: str, value: Any) -> Any:
        if key.startswith("hydra.overrides."):
            return self.hidden([value])[0]
        secrets = [] if key == "hydra.sweep.dir" else secrets_written_in(key, value, self._rules)
        for secret in secrets:
            value = str(value).replace(secret, self._word_for(secret))
        return value

    def check_distinct(self, config: Node) -> None:
        """Jobs that differ only in a secret would be taken for one, and only the first be run."""
        if not (keys := {key for key, _ in marks_in(split_secrets(config)[0])}):
            return
        values = {key: [value for k, value in leaves(config) if k == key] for key in keys}
        first = self._seen.setdefault(json_sha256(repr(flatten(config))), values)
        if differing := sorted(key for key in keys if first.get(key) != values[key]):
            raise UserError(
                f"jobs of this sweep differ only in {differing[0]}, which is taken for a secret, "
                "so their runs could not be told apart.\n"
                f"If it is no secret, add plain_keys=[{differing[0]}]. Otherwise give it one value."
            )


@contextmanager
def handed_to_plugin(launcher: Any, jobs: dict[int, Job]) -> Iterator[dict[int, Job]]:
    """The jobs without their secrets, which travel in the environment instead."""
    variables = {_VARIABLE: json.dumps({number: job.variables for number, job in jobs.items()})}
    params = getattr(launcher, "params", None)
    if isinstance(params, dict) and params.get("setup"):
        shown, found = split_secrets({"launcher_setup": list(params["setup"])})
        variables |= found
        launcher.params = params | {"setup": list(map(for_shell, shown["launcher_setup"]))}
    HydraConfig.instance().set_config(launcher.config)  # submitit pickles Hydra's singletons.
    try:
        with environment(variables):
            yield {number: replace(job, secrets={}) for number, job in jobs.items()}
    finally:
        if params is not None:
            launcher.params = params


def with_handed_secrets(job: Job, number: int) -> Job:
    """On the task that a launcher plugin has started."""
    return replace(job, secrets=json.loads(os.environ.get(_VARIABLE, "{}")).get(str(number), {}))

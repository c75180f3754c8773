"""From a sweep's command to its jobs: each one's config, its folder, and the inputs they share."""

import copy
import os
import re
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import date
from functools import cache
from pathlib import Path
from typing import Any

from hydra.core.override_parser.types import Override
from omegaconf import DictConfig, OmegaConf, read_write

from ...general_util import UserError, json_sha256, write_text
from ...general_util.distributed.slurm import current_job_id
from ..config import Job, Node, flatten, is_within, secrets, tree
from ..config.compose import Composer
from ..config.identity import defines_experiment, identity, is_commit
from ..config.job import safe_name
from ..config.overrides import hidden_override, secrets_written_in
from ..launch.parallel import stays_in_process
from ..runs import code, find_run, pinning, project, resuming, run_folder

_READABLE_LENGTH = 80
_READS_OVERRIDES = re.compile(r"\$\{hydra[^}]*override")
# A model, or one inside it, chooses the tokenizer and the default length of a text.
_SHAPES_DATA = re.compile(
    r"(data|task)\..*|init_from|init_skip"
    r"|model\.(.*\.)?(_target_|_args_.*|name|\w*path|revision|subfolder)"
)


class SweptOverrides:
    """What the sweeper is given, and what its choices stand for.

    It logs and stores all that it gets, so it sees secret-0- and the like in place of secrets.
    It crosses all keys, so it sweeps the zipped ones as one number, their place in their lists.
    """

    def __init__(self, composer: Composer, cfg: DictConfig, overrides: list[str]) -> None:
        self._composer, self._cfg, self._rules = composer, cfg, secrets.Rules.of(cfg)
        self._words: dict[str, str] = {}
        self._seen: dict[str, Node] = {}
        self.parse = cache(lambda line: composer.parse([line])[0])
        params = OmegaConf.select(cfg, "hydra.sweeper.params") or {}
        typed = composer.parse([*(f"{key}={value}" for key, value in params.items()), *overrides])
        shown = [self.parse(self._disguised(str(each.input_line))) for each in typed]
        swept = {each.key_or_group: each for each in shown if each.is_sweep_override()}
        for key in swept:
            if is_within(key, "run_dir", "remote", "sweep"):
                raise UserError(f"{key} is for the whole sweep.\nGive it one value.")
        self.keys, self.zipped = list(swept), _zipped_values(cfg, swept)

    def for_sweeper(self) -> list[str]:
        zipped = enumerate(self.zipped.items())
        places = [f"{key}=range({1 if n else len(values)})" for n, (key, values) in zipped]
        return [*map(self._disguised, self._cfg.hydra.overrides.task), *places]

    def unzipped(self, lines: Sequence[str]) -> list[str]:
        """A job's overrides, from those that the sweeper chose. The secrets stay disguised."""
        chosen = {line.partition("=")[0]: line for line in lines}
        place = sum(int(chosen[key].partition("=")[2]) for key in self.zipped)
        return list((chosen | {k: f"{k}={own[place]}" for k, own in self.zipped.items()}).values())

    def configs(self, jobs: list[list[str]]) -> Iterator[tuple[int, Node]]:
        """Each job's place in the list and its resolved config, in any order.

        Composing takes as long as a tiny job does. Hydra sets plain values last, so jobs that
        differ only in those share one composition, in which they are set again for each.
        """
        composer, is_group = self._composer, cache(self._composer.loader.repository.group_exists)
        alike = defaultdict(list)
        for place, lines in enumerate(list(map(self._restored, shown)) for shown in jobs):
            given = [o for o in map(self.parse, lines) if not is_group(o.key_or_group)]
            plain = [o for o in given if o.key_or_group in self.keys and _is_plain(o, given)]
            shapes = {o.input_line: (o.get_key_element(), type(o.value()) is list) for o in plain}
            alike[tuple(shapes.get(line, line) for line in lines)].append((place, lines, plain))
        for members in alike.values():
            shared = None
            for place, lines, plain in members:
                if shared is None:
                    cfg = composer.loader.load_sweep_config(self._cfg, lines)
                    shared = None if _READS_OVERRIDES.search(repr(cfg)) else cfg
                    yield place, self._distinct(composer.resolve(cfg))
                else:
                    OmegaConf.copy_cache(self._cfg, shared)  # Of the resolvers, as in a new one.
                    for override in plain:
                        OmegaConf.update(shared, override.key_or_group, override.value())
                    yield place, self._distinct(composer.resolve_again(shared))

    def _distinct(self, config: Node) -> Node:
        """Jobs that differ only in a secret would be taken for one, and only the first be run."""
        if keys := {key for key, _ in secrets.marks_in(secrets.hidden(config))}:
            values = {key: [v for k, v in tree.leaves(config) if k == key] for key in keys}
            first = self._seen.setdefault(json_sha256(repr(flatten(config))), values)
            if differing := sorted(key for key in keys if first.get(key) != values[key]):
                raise UserError(
                    f"jobs of this sweep differ only in {differing[0]}, which is taken for a "
                    "secret, so their runs could not be told apart.\nIf it is no secret, add "
                    f"plain_keys=[{differing[0]}]. Otherwise give it one value."
                )
        return config

    def _word_for(self, secret: str) -> str:
        return self._words.setdefault(secret, f"secret-{len(self._words)}-")

    def _disguised(self, line: str) -> str:
        return hidden_override(line, self._rules, self._word_for)

    def _restored(self, line: str) -> str:
        meant = {word: secret for secret, word in self._words.items()}
        return re.sub(r"secret-\d+-", lambda word: meant.get(word[0], word[0]), line)

    def disguised_cfg(self) -> DictConfig:
        """A copy for multirun.yaml."""
        shown, written = copy.deepcopy(self._cfg), OmegaConf.to_container(self._cfg)
        if (changed := tree.map_leaves(written, self._hide)) != written:
            with read_write(shown.hydra):
                shown.merge_with(changed)
        return shown

    def _hide(self, key: str, value: Any) -> Any:
        if key.startswith("hydra.overrides."):
            return self._disguised(value)
        found = () if key == "hydra.sweep.dir" else secrets_written_in(key, value, self._rules)
        for secret in found:
            value = str(value).replace(secret, self._word_for(secret))
        return value


def _zipped_values(cfg: DictConfig, swept: dict[str, Override]) -> dict[str, list[str]]:
    """By their keys as those were typed, such as +model.width."""
    if not (keys := OmegaConf.select(cfg, "sweep.zip")):
        return {}
    keys = {str(key).lstrip("+"): None for key in keys} if OmegaConf.is_list(keys) else {}
    listed = [key for key in swept if swept[key].is_discrete_sweep()]
    is_grid = cfg.hydra.sweeper._target_.endswith(".BasicSweeper")
    if not (is_grid and len(keys) > 1 and keys.keys() <= set(listed)):
        raise UserError(
            f"sweep.zip={cfg.sweep.zip} must list two or more keys with several values, in a sweep "
            f"that is no search.\nThe keys with several values are: {', '.join(listed) or 'none'}."
        )
    values = {swept[k].get_key_element(): list(swept[k].sweep_string_iterator()) for k in keys}
    if len(set(map(len, values.values()))) > 1:
        counts = ", ".join(f"{key} has {len(own)}" for key, own in values.items())
        raise UserError(f"sweep.zip pairs values by place, and {counts}.\nGive each equally many.")
    return values


def _is_plain(override: Override, given: list[Override]) -> bool:
    """Whether it only sets one value, which neither composing nor another override touches."""
    key, others = override.key_or_group, [o.key_or_group for o in given if o is not override]
    is_touched = is_within(key, "imports", *others) or any(is_within(k, key) for k in others)
    # A mapping is merged into what is there, and an interpolation may read the overrides.
    return not (is_touched or override.is_delete() or "{" in str(override.input_line))


class SweepFolders:
    """A job gets the folder that already holds its experiment, or else a new one."""

    def __init__(self, root: Path, swept: list[str]) -> None:
        self._root, self._swept = root, swept
        self._known: dict[str, dict[Path, tuple[Node, list[str]]]] = defaultdict(dict)
        for run in filter(None, map(find_run, sorted(root.glob("*/")))):
            for mark in _marks_of(identity(run.config), run.stored.files):
                self._known[mark][run.path] = flatten(run.config), run.stored.sweep_keys

    def assign(
        self, configs: list[Node], overrides: list[Node], files: list[pinning.Files]
    ) -> Iterator[tuple[Path, list[str], Node]]:
        """Each job's folder, its `sweep_keys`, and its flat config."""
        flats, experiments = list(map(flatten, configs)), list(map(identity, configs))
        # Jobs of one experiment are told apart by whichever other keys differ among them.
        firsts: dict[str, Node] = {}
        differing: dict[str, set[str]] = defaultdict(set)
        for flat, mark in zip(flats, map(json_sha256, experiments), strict=True):
            first = firsts.setdefault(mark, flat)
            differing[mark] |= {key for key in flat | first if flat.get(key) != first.get(key)}
        for flat, experiment, values, own in zip(flats, experiments, overrides, files, strict=True):
            marks, swept = _marks_of(experiment, own), self._swept
            found = sorted(differing[marks[0]] | {key for key in flat if is_within(key, *swept)})
            keys = [k for k in found if not defines_experiment(k) or is_commit(k, flat.get(k))]
            twins = self._known[marks[0]]
            # The keys that a folder has stored count too.
            for folder, (other, other_keys) in (twins | self._known[marks[1]]).items():  # noqa: B007
                if all(flat.get(key) == other.get(key) for key in [*keys, *other_keys]):
                    break
            else:
                mark = json_sha256([experiment, {key: flat.get(key) for key in keys}])
                while (folder := self._root / f"{self._name(values)}_{mark[:8]}") in twins:
                    mark = json_sha256(mark)
                twins[folder] = flat, keys
            yield folder, keys, flat

    def _name(self, overrides: Node) -> str:
        shown = [key for key in overrides if key in self._swept]
        shown = sorted(shown or filter(defines_experiment, overrides))
        name = safe_name("_".join(f"{key}-{overrides[key]}" for key in shown))
        return name[:_READABLE_LENGTH] or "run"


def _marks_of(experiment: Node, files: pinning.Files) -> tuple[str, str]:
    """The second goes by the contents of the files, which may have moved."""
    return json_sha256(experiment), json_sha256(pinning.Inputs(experiment, files=files).experiment)


def mark_as_queued(job: Job) -> None:
    """So that `status` and reports show the job before it starts."""
    dist, run, earlier = job.settings.dist, find_run(job.folder), run_folder.read_queued(job.folder)
    # Such a run will only compare its data.
    is_finished = run and run.status == "finished"
    is_done = run and is_finished and resuming.planned_steps(run, job) == run.stored.total_steps
    # Whether an earlier SLURM job still waits is found out on submitting.
    if not (dist.dry_run or is_done or (earlier and earlier.slurm_job and dist.name == "slurm")):
        run_folder.record_queued(job.folder, job.config)


class FrozenInputs:
    """The code, files, Hub models, data and date, which all jobs get as they first were."""

    def __init__(self, root: Path) -> None:
        # A requeued batch script runs its command again, and finds its snapshot by this name.
        self._root, self._folder = root, root / ".code" / (current_job_id(os.environ) or "")
        kept = sorted(self._folder.glob("*")) if resuming.requeued_job_id() else []
        self._snapshot = next((code.open_snapshot(p) for p in kept if p.match("code-*")), None)
        # Each command describes the data anew: it may have been repaired after all jobs failed.
        new = self._folder / f"data-{time.time_ns()}"
        self._data_folder = max((path for path in kept if path.match("data-*")), default=new)
        self.commits: dict[str, str] = {}
        self._files: dict[str, pinning.Files] = {}
        self._checksums: dict[tuple[str, str], dict[str, str]] = {}

    def files_of(self, config: Node) -> pinning.Files:
        """No number names a file, so jobs that differ only in numbers need not look again."""
        texts = repr([leaf for leaf in tree.leaves(config) if type(leaf[1]) not in (int, float)])
        if texts not in self._files:
            found = pinning.files_of(Job("train", {**config, "run_dir": str(self._folder)}))
            first = {k: self._checksums.setdefault((k, f["path"]), f) for k, f in found.items()}
            self._files[texts] = first
        return self._files[texts]

    def data_file(self, flat: Node) -> str:
        """Jobs must find the same data if they agree in all the keys that may shape it."""
        shaping = {key: str(flat[key]) for key in flat if _SHAPES_DATA.fullmatch(key)}
        return str(self._data_folder / json_sha256(shaping))

    def template(self, configs: list[Node], config_files: list[str]) -> Job:
        """A job with all that these have in common. The first call takes the snapshot."""
        names = sorted({name for config in configs for name in project.code_named(config)})
        config = {**configs[0], "imports": names, "run_dir": str(self._folder)}
        job = Job("train", config, config_files=config_files)
        if job.settings.dist.dry_run:
            return job
        self._snapshot = self._snapshot or code.take_snapshot(job)
        if not (file := self._root / ".code" / "date").exists():  # It holds for later commands too.
            run_folder.make_folder(file.parent)
            write_text(file, date.today().isoformat())
        job = replace(job, date=file.read_text(encoding="utf-8").strip())
        # This process keeps the modules that it has imported, which may be older than their files.
        return job if stays_in_process(job) else code.with_snapshot(job, self._snapshot)

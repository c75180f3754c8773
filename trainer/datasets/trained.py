"""The hashes of what a run, and the runs that it started from, have trained on."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from ...data.overlap import Hashes, Overlap, hashes_of, merged, overlap_of
from ...data.splits import names_of
from ...data.survey import MAX_COMPARED_ROWS, Survey
from ...general_util.distributed.world import World
from ...general_util.errors import UserError
from ...general_util.files import replacing
from ..attempts.starting_weights import init_from_path
from ..config.job import Job
from ..storage.run_folder import TRAINED_SAMPLES, holds_run


@dataclass
class TrainedSamples:
    """`load_data` adds the training set and the held-out splits, and streams add what they give."""

    inherited: list[Hashes] = field(default_factory=list)
    """Of the run that `init_from` names, and of those before it."""
    trained: list[Hashes] = field(default_factory=list)
    held_out: dict[str, Survey] = field(default_factory=dict)
    refuses: bool = False
    """False where nothing is scored, or the user allows an overlap."""
    val_chooses: bool = True
    """False where a stored run is only scored, so that val may well be the test set."""
    _folder: Path | None = None
    _streamed: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint64))

    @classmethod
    def of_run(cls, folder: Path) -> "TrainedSamples":
        """Empty if the run has kept none."""
        found, path = cls(), folder / TRAINED_SAMPLES
        try:
            arrays = load(path.read_bytes()) if path.exists() else {}
            for name in sorted(arrays):
                origin, _, kind, size = name.split("/")
                parts = found.inherited if origin == "inherited" else found.trained
                parts.append(Hashes(kind, arrays[name], int(size)))
        except (OSError, SafetensorError, ValueError) as error:
            raise UserError(
                f"cannot read {path}: {error}\nRestore it. If you delete it, held-out data is no "
                "longer tested against what that run has trained on."
            ) from error
        return found

    @classmethod
    def before(cls, job: Job, world: World, has_trained: bool) -> "TrainedSamples":
        """Collective. What the job's weights know when it starts."""
        found = cls()
        if world.rank == 0 and has_trained:
            found = cls.of_run(job.folder)
        elif world.rank == 0 and job.config.get("init_from"):
            path = init_from_path(job).resolve()
            # A checkpoint's files lie three deep.
            if folder := next(filter(holds_run, (path, *path.parents[:3])), None):
                earlier = cls.of_run(folder)
                found = cls(merged(earlier.inherited, earlier.trained))
        refuses, val_chooses = not job.settings.data.allow_overlap, job.kind != "evaluate"
        return replace(world.broadcast(found), refuses=refuses, val_chooses=val_chooses)

    def keep_in(self, folder: Path) -> None:
        """Writes them now, and whenever a stream adds to them."""
        self._folder = folder
        arrays = {
            f"{origin}/{number}/{part.kind}/{part.size}": part.keys
            for origin, parts in (("inherited", self.inherited), ("trained", self.trained))
            for number, part in enumerate(parts)
        }
        with replacing(folder / TRAINED_SAMPLES) as scratch:
            scratch.write_bytes(save(arrays))

    def add(self, sources: list[Survey]) -> None:
        self.trained = merged(self.trained, [part for one in sources for part in hashes_of(one)])

    def add_streamed(self, split: str, keys: np.ndarray) -> None:
        """The training stream's latest samples, or all of a held-out one. Refuses a leak."""
        if split == "train":
            if sum(len(part.keys) for part in self.trained) >= MAX_COMPARED_ROWS:
                # From here on, only the held-out samples are looked for.
                hashed = [survey.keys.get("samples") for survey in self.held_out.values()]
                sought = np.concatenate([keys[:0], *(found.keys for found in hashed if found)])
                keys = np.intersect1d(keys, sought)
            if not len(keys):
                return
            self._streamed = np.sort(np.concatenate([self._streamed, keys]))
            part = Hashes("samples", self._streamed, len(self._streamed))
            self.trained = merged(self.trained, [part])
        elif first := self.held_out[split].keys.get("samples"):
            whole = replace(first, keys=keys[:MAX_COMPARED_ROWS], readable=len(first.keys))
            self.held_out[split] = Survey(len(keys), keys={"samples": whole})
        self.refuse_leaks()
        if split == "train" and self._folder:
            self.keep_in(self._folder)

    def overlaps(self) -> dict[str, Overlap]:
        """By held-out split, the larger of its overlaps with this run's and the earlier runs'."""
        found = {name: overlap for overlap, name, _ in sorted(self._with_trained())}
        return {name: found[name] for name in self.held_out if name in found}

    def _with_trained(self) -> Iterator[tuple[Overlap, str, bool]]:
        for is_inherited, parts in ((False, self.trained), (True, self.inherited)):
            for name, survey in self.held_out.items():
                if found := overlap_of(survey, parts):
                    yield found, name, is_inherited

    def refuse_leaks(self) -> None:
        if not self.refuses:
            return
        for found, name, is_inherited in self._with_trained():
            if found.is_leak and is_inherited:
                fix = "Hold out new samples, or with data.val_fraction=0 cut none from the old."
                raise _leak(name, "what the weights of init_from were trained on", found, fix)
            if found.is_leak:
                fix = (
                    "Hold out samples that the run has not trained on. Split data before repeating "
                    "its samples, and give random_split a generator with a fixed seed."
                )
                raise _leak(name, "the training set", found, fix)
        names = names_of("val", self.held_out) if self.val_chooses else []
        choosing = [part for name in names for part in hashes_of(self.held_out[name])]
        for name in names_of("test", self.held_out):
            if (shared := overlap_of(self.held_out[name], choosing)) and shared.is_leak:
                fix = "Give each its own samples, or leave one of them out."
                raise _leak(name, "val, which chooses the best step and config", shared, fix)


def _leak(split: str, other: str, found: Overlap, fix: str) -> UserError:
    return UserError(
        f"the {split} split overlaps {other}: about {found.share:.0%} of its samples are in both, "
        f"so its scores would be too good.\n{fix} To score them regardless, set "
        "data.allow_overlap=true."
    )

"""Checking that all ranks and attempts see the same data, and that held-out data is held out."""

from dataclasses import replace

from ..general_util.distributed.world import World
from ..general_util.errors import UserError
from ..general_util.logger import get_child_logger
from ..trainer.config.job import Job
from ..trainer.config.schema import DataSettings
from ..trainer.runs.record import Record
from .custom import draws_at_random
from .samples import stream_of
from .splits import DataInfo, Splits, names_of

log = get_child_logger("data")


def checked_data(
    job: Job, world: World, splits: Splits, info: DataInfo, stored: Record | None
) -> DataInfo:
    before = DataInfo(**stored.data) if stored and stored.data else info

    def agreed(own: DataInfo) -> tuple[DataInfo, list[int]]:
        everyone = world.gather(own)
        own = replace(own, repeats=before.repeats and all(other.repeats for other in everyone))
        return own, [
            rank
            for rank, other in enumerate(everyone)
            if not other.may_equal(replace(everyone[0], repeats=own.repeats))
        ]

    info, odd_ranks = agreed(info)
    if info.repeats and world.broadcast(bool(odd_ranks) or not info.may_equal(before)):
        info, odd_ranks = agreed(replace(info, repeats=not draws_at_random(splits, info)))
    if not info.repeats:
        log.warning(
            "the data draws from a generator of its own, so its draws will not repeat: a resumed "
            "run is not bit-identical, and changes to its inputs may go unnoticed."
        )
    data = job.settings.data
    refuse_streams_split_by_rank(splits, info, world)
    if odd_ranks and not data.allow_changed:
        raise UserError(
            f"ranks 0 and {odd_ranks[0]} see different data.\nGive every node the same files. "
            "If a dataset only differs in rounding, set data.allow_changed=true."
        )
    if not info.may_equal(before) and not data.allow_changed:
        raise UserError(
            f"the data has changed since {job.folder} was trained on it.\nRestore it, "
            "choose another run_dir, or go on regardless with data.allow_changed=true."
        )
    has_trained = stored is not None and stored.step > 0
    if (
        info.val_is_cut_out
        and has_trained
        and not data.allow_overlap
        and _is_cut_anew(info, before)
    ):
        raise UserError(
            f"the val split would be another part of the training set than when {job.folder} "
            "began, and so overlap with samples that it has trained on.\nKeep the data's size and "
            "data.val_fraction, start a new run, or score them with data.allow_overlap=true."
        )
    return info


def refuse_streams_split_by_rank(splits: Splits, info: DataInfo, world: World) -> None:
    """One rank reads each lane, so what such a stream leaves to the others would be lost."""
    everyone = world.gather(info)
    differing = {name for other in everyone for name in other.changed_parts(everyone[0])}
    for name, samples in splits.items():
        stream = stream_of(samples)
        if not stream or len(everyone) == 1:
            continue
        if name in differing if everyone[0].repeats else stream.asks_for_rank:
            raise UserError(
                f"{stream.key} gives other samples on each rank, and anyrank splits each batch "
                "over the ranks itself.\nTake no rank into account, and give every node the same "
                "files. To share the reading, split by `lane` and `lanes`, and set data.lanes."
            )


def _is_cut_anew(info: DataInfo, before: DataInfo) -> bool:
    if before.sizes:
        return any((info.sizes or {}).get(n) != before.sizes.get(n) for n in ("train", "val"))
    # A fork with other data keys. A source of another size is taken for other data.
    now, then = info.checksums or {}, before.checksums or {}
    is_same = [now.get(key) == then.get(key) for key in ("train: source size", "val: places")]
    return is_same == [True, False]


def log_splits(info: DataInfo, is_stream: bool) -> None:
    for note in info.notes or ():
        log.info(note)
    sizes = dict(info.sizes or {})
    trained = sizes.pop("train")
    if not sizes and is_stream:
        log.info("Nothing is held out, so nothing is evaluated; data.val._target_ names a set.")
        return
    if not sizes:
        log.info(
            f"Training on all {trained:,} samples. None are held out, so nothing is evaluated; "
            "data.val_fraction=0.1 would hold out a tenth."
        )
        return
    held_out = " and ".join(
        f"{size:,} as {name}" if size else f"a stream as {name}" for name, size in sizes.items()
    )
    samples = f"{trained:,} samples" if trained else "a stream"
    log.info(f"Training on {samples}, and holding out {held_out}.")
    if info.val_is_cut_out:
        log.info("The val samples come from the training set; data.val_fraction=0 trains on all.")
    for name, found in (info.overlap or {}).items():
        if found["share"]:
            say = log.warning if found["is_leak"] else log.info
            say(f"{found['share']:.2%} of the {name} samples are in the training set too.")


def held_out_splits(
    splits: Splits,
    uncut: Splits,
    data: DataSettings,
    found: DataInfo,
    known: DataInfo,
    is_other: bool,
) -> Splits:
    """Those to evaluate a stored run on. A part of the training set must be the run's own val."""
    held_out = {name: samples for name, samples in splits.items() if name != "train"}
    if found.val_is_cut_out and not _is_the_runs_val(found, known, data):
        if not is_other:
            instead = "data.val_fraction=0" + (
                "" if names_of("test", splits) else f" {_naming(data)}"
            )
            raise UserError(
                "the training data or its cut has changed since the run, so the val split would "
                "overlap with samples that the run has trained on.\nRestore it, or evaluate "
                f"held-out data only, with {instead}"
            )
        del held_out["val"]
    if not held_out and is_other and found.changed_parts(known):
        return {"test": uncut["train"]}  # A plain folder of classes is evaluated whole.
    if not held_out:
        raise UserError(f"there is no held-out data to evaluate on.\nName some: {_naming(data)}")
    return held_out


def _naming(data: DataSettings) -> str:
    if data.path:
        return "data.test_path=FILE"
    return "data.test._target_=…" if data.source.is_code else "data.root=OTHER_FOLDER"


def _is_the_runs_val(found: DataInfo, known: DataInfo, data: DataSettings) -> bool:
    if _is_cut_anew(found, known):
        return False
    # A run without checksums of its splits has only the one over all of them.
    telling = "all" if not known.checksums and known.sizes in (None, found.sizes) else "val"
    return data.allow_changed or telling not in found.changed_parts(known)

"""Checking that all ranks, and all attempts of a run, see the same data."""

from dataclasses import replace

from ...data.splits import DataInfo, Splits
from ...general_util.distributed.world import World
from ...general_util.errors import UserError
from ...general_util.logger import get_child_logger
from ..config.job import Job
from ..storage.record import Record
from .own_data import draws_at_random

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
        info, odd_ranks = agreed(replace(info, repeats=not draws_at_random(splits)))
    if not info.repeats:
        log.warning(
            "the data draws from a generator of its own, so its draws will not repeat: a resumed "
            "run is not bit-identical, and changes to the data's content go unnoticed."
        )
    if job.settings.data.allow_changed:
        return info
    if odd_ranks:
        raise UserError(
            f"ranks 0 and {odd_ranks[0]} see different data.\nGive every node the same files. "
            "If a dataset only differs in rounding, set data.allow_changed=true."
        )
    if not info.may_equal(before):
        raise UserError(
            f"the data has changed since {job.folder} was trained on it.\nRestore it, "
            "choose another run_dir, or go on regardless with data.allow_changed=true."
        )
    return info

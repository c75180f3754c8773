"""Checking that all ranks of a job run one experiment. Both checks are collective."""

from ...general_util.distributed.world import World
from ...general_util.errors import UserError
from ..attempts import pinning
from ..attempts.starting_weights import has_teacher
from ..config.job import Job
from ..storage.inputs import Inputs, differences, some_of
from ..storage.modules import ImportedModules, checksums, reachable


def check_job(own: Job, first: Job, world: World) -> None:
    """Before anything is built, since other code may already fail or hang there."""
    if world.size > 1:
        code = checksums(reachable(own.config)[0])
        # Rank 0 reads the model's starting weights for all, but each rank reads its teacher's.
        files = pinning.files_of(own, but=[] if has_teacher(own.config) else ["init_from"])
        _compare(Inputs.of_config(own.config, files, code=code), first, world)


def check_imported(job: Job, world: World, modules: ImportedModules) -> None:
    """After building, for the modules that no import statement names."""
    if world.size > 1:
        _compare(Inputs(code=modules.so_far()), job, world)


def _compare(own: Inputs, job: Job, world: World) -> None:
    first, *others = world.gather(own)
    for rank, other in enumerate(others, 1):
        found = differences(first, other)
        if found.config:
            raise UserError(
                f"ranks 0 and {rank} were given different experiments "
                f"({'; '.join(found.config)}).\nStart every rank with the same command."
            )
        if found.code and not job.settings.allow_changed_code:
            raise UserError(
                f"ranks 0 and {rank} have different code: {some_of(found.code)}.\nGive every node "
                "the same files. If that cannot alter the results, add allow_changed_code=true."
            )
        if found.files:
            raise UserError(
                f"ranks 0 and {rank} find different files at {some_of(found.files)}.\n"
                "Give every node the same files."
            )

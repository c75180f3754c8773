"""What each command does with its parsed arguments. torch is imported only once it is needed."""

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path

from omegaconf import DictConfig

from ...general_util.distributed.processes import environment
from ...general_util.distributed.topology import detect_launcher
from ...general_util.errors import UserError
from ...general_util.logger import get_child_logger
from ..config.checks import check_config, foreign_engine_keys
from ..config.compose import Composer, absolute, folder_asked_for
from ..config.data_sources import SPELLING_KEYS
from ..config.identity import is_within, moved
from ..config.job import Job, title_of
from ..config.schema import DistSettings, EngineSettings, Node, Settings
from ..config.secrets import split_secrets
from ..config.user_folder import import_modules
from ..launch.ranks import choose_folder
from ..runs import opening
from ..runs.code import with_code_of
from ..runs.outputs import check_folder, check_model_folder, check_named_file
from ..runs.stored_run import StoredRun
from .start import start

log = get_child_logger("commands")
_EVALUATION_KEYS = (
    "data",
    "dist",
    "engine",
    "imports",
    "metrics",
    "task",
    "tensor_plan",
    "trainer.device",
    "trainer.threads",
    "trainer.eval_batch_size",
    "trainer.max_eval_batches",
)
_NAMED_WEIGHTS = ("final", "best", "last", "ema")


def train(
    overrides: list[str],
    config_dirs: Sequence[Path],
    sweep: bool,
    show: str | None,
    *,
    config_path: Path | None = None,
    config_name: str | None = None,
    package: str | None = None,
    resolve: bool = False,
    info: str | None = None,
) -> int:
    if (package or resolve) and not show:
        raise UserError("--package and --resolve say how to print the config.\nAdd --cfg job.")
    composer = Composer(config_dirs, config_path, config_name)
    cfg = composer.compose(overrides, sweep=sweep)
    if show or info:
        from ..config.hydra_flags import format_config, show_info

        if show:
            print(format_config(composer, cfg, show, package, resolve), end="")
        else:
            show_info(composer, cfg, str(info))
        return 0
    if unused := composer.unused_primary_config():
        log.warning(f"{unused} is not used. To start from it, name its folder with --config-path.")
    if sweep or str(cfg.hydra.mode) == "RunMode.MULTIRUN":
        from .sweep import run_sweep

        return run_sweep(composer, cfg, overrides)
    return start(single_job("train", composer, cfg, overrides))


def doctor(
    overrides: list[str],
    config_dirs: Sequence[Path],
    config_path: Path | None = None,
    config_name: str | None = None,
) -> int:
    composer = Composer(config_dirs, config_path, config_name)
    return start(single_job("doctor", composer, composer.compose(overrides), overrides))


def single_job(kind: str, composer: Composer, cfg: DictConfig, overrides: list[str]) -> Job:
    for group in ("hydra/launcher", "hydra/sweeper"):
        if (choice := cfg.hydra.runtime.choices[group]) != "basic":
            raise UserError(f"{group}={choice} has no effect on a single run.\nAdd -m.")
    for key in (override.key_or_group for override in composer.parse(overrides)):
        if is_within(key, "sweep"):
            raise UserError(f"{key} has no effect on a single run.\nAdd -m.")
    config = composer.resolve(cfg)
    check_config(config)
    asked = config["run_dir"] or folder_asked_for(cfg, "hydra.run.dir")
    title = title_of(config) if kind == "train" else kind
    folder = choose_folder(cfg, asked, title, overrides)
    if "${hydra:" in repr(cfg):  # A resolver may compute something from the folder.
        config = composer.resolve(cfg, folder)
    files = sorted(composer.loader.files_read)
    return Job(kind, {**config, "run_dir": str(folder)}, config_files=files)


def resume(
    folder: Path,
    overrides: list[str],
    config_dirs: Sequence[Path],
    code: str = "current",
    trust: bool = False,
) -> int:
    composer = Composer(config_dirs)
    if "run_dir" in (override.key_or_group for override in composer.parse(overrides)):
        raise UserError("resume goes on in the run's own folder.\nUse anyrank fork for another.")
    with opening.to_train(folder, code, trust) as run:
        job = Job("train", {**_continued(run, composer, overrides), "run_dir": str(run.path)})
        return start(with_code_of(run, job) if code == "run" else job)


def _continued(run: StoredRun, composer: Composer, overrides: list[str]) -> Node:
    # What tied the last attempt to its machines does not carry over.
    dist = {**run.config["dist"], "node_rank": None, "init_method": None}
    if dist["name"] != "slurm":
        dist["nnodes"] = None
    if detect_launcher(os.environ) != "none":
        dist |= {"nproc": None, "nnodes": None}
    config = composer.amend({**run.config, "dist": dist}, overrides)
    _reset_unused_engine_keys(config, [o.key_or_group for o in composer.parse(overrides)])
    return config


def fork(
    folder: Path,
    step: int,
    overrides: list[str],
    config_dirs: Sequence[Path] = (),
    code: str = "current",
    trust: bool = False,
) -> int:
    from .fork import fork, rebuilds_with_changed_code

    composer = Composer(config_dirs)
    parsed = composer.parse(overrides)
    places = [override for override in parsed if override.key_or_group == "run_dir"]
    if not places:
        raise UserError("a fork needs a folder of its own.\nAdd run_dir=NEW.")
    changes = [str(override.input_line) for override in parsed if override not in places]
    with opening.to_train(folder, code, trust, step) as run:
        # Ranks that a launcher started are started by anyrank now, so that the bits stay the same.
        last, dist = (run.stored.attempts or [{}])[-1], run.config["dist"]
        if dist["name"] != "slurm" and len(last.get("hosts", ())) == 1 and last["world_size"] > 1:
            dist = {**dist, "nproc": last["world_size"]}
        config = _continued(replace(run, config={**run.config, "dist": dist}), composer, changes)
        # The parent's state is that which its own code gave, whichever code goes on from there.
        rebuilding_code = "run" if rebuilds_with_changed_code(run, step) else code
        if rebuilding_code == "run" and not trust:
            opening.check_snapshots(run, step)
        config = moved(config, absolute(places[-1].value()))
        with environment(split_secrets(config)[1]):  # Rebuilding the parent's steps needs them too.
            return fork(run, step, config, code, rebuilding_code)


def replay(
    folder: Path, step: int, output: Path | None = None, code: str = "current", trust: bool = False
) -> int:
    from .replay import replay

    with opening.to_train(folder, code, trust, step) as run:
        import_modules(run.config.get("imports"))
        return replay(run, step, absolute(output or f"replay-{run.path.name}-{step}"), code)


def verify(
    overrides: list[str],
    config_dirs: Sequence[Path] = (),
    config_path: Path | None = None,
    config_name: str | None = None,
) -> int:
    from .verify import verify

    if detect_launcher(os.environ) in ("torchrun", "deepspeed", "mpirun", "pods"):
        raise UserError("verify starts its own ranks.\nRun it without a launcher.")
    composer = Composer(config_dirs, config_path, config_name)
    config = composer.resolve(composer.compose(overrides))
    return verify(config)


def _reset_unused_engine_keys(config: Node, given: list[str]) -> None:
    """The last attempt's engine may have had settings that mean nothing to this one."""
    dist = DistSettings(
        config["dist"]["name"], pipeline_parallel=config["dist"]["pipeline_parallel"]
    )
    engine = Settings(dist=dist, engine=EngineSettings(config["engine"]["name"])).engine_name
    for key in foreign_engine_keys(engine):
        if f"engine.{key}" not in given:
            config["engine"][key] = getattr(EngineSettings, key)


def evaluate(
    folder: Path,
    overrides: list[str],
    config_dirs: Sequence[Path],
    weights: str | None,
    output: Path | None,
    code: str = "run",
    trust: bool = False,
    step: int | None = None,
) -> int:
    composer = Composer(config_dirs)
    given = [override.key_or_group for override in composer.parse(overrides)]
    for key in given:
        if not is_within(key, *_EVALUATION_KEYS):
            raise UserError(
                f"{key} has no effect on an evaluation.\nIt takes: {', '.join(_EVALUATION_KEYS)}."
            )
    other_data = any(is_within(key, "data") for key in given)
    if output and output.resolve() != absolute(folder).resolve():
        check_folder(output, "confusion.png")
    else:
        output = None
    target = str(absolute(output)) if output else ""
    with (
        _weights(folder, weights, step, trust, "dist=slurm" in overrides) as which,
        opening.to_use(folder, opening.EVALUATION, which, code, trust, given, step) as (run, job),
    ):
        config = {**_to_evaluate(run, composer, overrides, given), "run_dir": str(run.path)}
        return start(
            replace(job, config=config, weights=which, output=target, other_data=other_data)
        )


def _to_evaluate(
    run: StoredRun, composer: Composer, overrides: list[str], given: list[str]
) -> Node:
    trainer = run.config["trainer"] | {"device": "auto", "threads": None, "max_eval_batches": None}
    trainer |= dict.fromkeys(("bitwise", "compile", "activation_checkpointing"), False)
    stored = {**run.config, "trainer": trainer}
    config = composer.amend(stored, overrides, fresh=["dist", "engine"])
    if "data" in given and "data.root" not in given:
        config["data"]["root"] = run.config["data"]["root"]
    return config


def predict(
    folder: Path,
    source: Path,
    output: Path,
    weights: str | None,
    device: str,
    code: str = "run",
    trust: bool = False,
    overrides: Sequence[str] = (),
    step: int | None = None,
) -> int:
    taken = [
        *(f"data.{key}" for key in (*SPELLING_KEYS, "text", "tokenizer", "max_length")),
        "data.allow_changed",
        "task.generate",
    ]
    for override in Composer().parse(overrides) if overrides else ():
        if not is_within(key := override.key_or_group, *taken):
            raise UserError(f"{key} has no effect on predict.\nIt takes: {', '.join(taken)}.")
    if step is not None:  # Before the wait for it.
        check_named_file(output, source)
    with (
        _weights(folder, weights, step, trust) as which,
        opening.to_use(folder, opening.PREDICTION, which, code, trust, step=step) as (run, _),
    ):
        if overrides:
            run = replace(run, config=Composer().amend(run.config, overrides))
        import_modules(run.config.get("imports"))
        check_named_file(output, source)
        from .predict import predict

        rows = predict(run, source, output, which, device)
    log.info(f"Wrote {rows:,} rows to {output}")
    return 0


def export(
    folder: Path,
    kind: str,
    output: Path,
    weights: str | None,
    code: str = "run",
    trust: bool = False,
    step: int | None = None,
    merge: bool = False,
) -> int:
    check_output = check_model_folder if kind == "huggingface" else check_named_file
    # Looking for the tokenizer builds the collate function and the dataset.
    groups = (*opening.MODEL, "data") if kind == "huggingface" else opening.MODEL
    if step is not None:  # Before the wait for it.
        check_output(output)
    with (
        _weights(folder, weights, step, trust) as which,
        opening.to_use(folder, groups, which, code, trust, step=step) as (run, _),
    ):
        import_modules(run.config.get("imports"))
        check_output(output)
        from .export import export

        log.info(f"Wrote {output}. {export(run, kind, output, which, merge)}")
    return 0


def report(
    folders: list[Path], output: Path | None, at: str = "last", over: Sequence[str] = ()
) -> int:
    from ..reports.report import report

    print(report(folders, output, at=at, over=list(over)))
    return 0


def diff(a: Path, b: Path) -> int:
    from ..reports.diff import diff

    print(diff(a, b))
    return 0


def _weights(
    folder: Path, weights: str | None, step: int | None, trust: bool, is_submitted: bool = False
) -> AbstractContextManager[str]:
    if step is None:
        return nullcontext(weights_named(weights or "final"))
    from .fork import weights_at

    return weights_at(folder, step, trust, is_submitted)


def weights_named(weights: str | os.PathLike[str]) -> str:
    """One of the names, or an absolute path, since a rank may run in another directory."""
    if weights in _NAMED_WEIGHTS:
        return str(weights)
    if not os.path.exists(absolute(weights)):
        raise UserError(
            f"there are no weights {weights}.\n"
            f"Give {', '.join(_NAMED_WEIGHTS)} or the path of a checkpoint's folder."
        )
    return str(absolute(weights))

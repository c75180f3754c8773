"""The command line. `--help` and config errors answer without importing torch."""

import argparse
import gc
import io
import os
import re
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from ..general_util.distributed.lifeline import INTERRUPTED, MISTAKE, Failure, print_error
from ..general_util.distributed.topology import place_only
from ..general_util.errors import RunError, UserError, suggestion
from .config.user_folder import BUILT_IN

_COMMANDS = {
    "train": "train a model, or sweep with -m",
    "doctor": "start the ranks as train would, and check that they talk",
    "resume": "go on with a run, from its folder alone",
    "evaluate": "a run's metrics, on its own data or on other data",
    "predict": "a CSV file with a row for each input",
    "export": "a run's model as a state dict, a torch.export program or ONNX",
    "report": "compare runs: a table, report.html and report.csv",
}
_GROUPS = "model data optimizer scheduler task dist engine experiment debug logger"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        hint = " Settings are written key=value." if "unrecognized" in message else ""
        raise UserError(f"{message}.\nSee {self.prog} --help.{hint}")


def main(arguments: list[str] | None = None) -> NoReturn:
    # deepspeed and torch.distributed.launch add this flag; the environment says the same.
    given = sys.argv[1:] if arguments is None else arguments
    kept = [word for word in given if not re.fullmatch(r"--local[-_]rank=\d+", word)]
    # A checkout's own `models` and `data` must not hide those in the user's folder.
    checkout = BUILT_IN.parent
    sys.path[:] = [os.getcwd(), *(path for path in sys.path if Path(path).resolve() != checkout)]
    _exit_with(lambda: _dispatch(kept))


def run_handed_job() -> NoReturn:
    """The entry point of the processes that anyrank starts."""
    from .config.job import Job
    from .launch.children import JOB_VARIABLE
    from .launch.start import start

    text = Path(sys.argv[1]).read_text() if sys.argv[1:] else os.environ.pop(JOB_VARIABLE)
    job = Job.from_json(text)
    sys.path[:] = dict.fromkeys([*job.import_paths, *sys.path])
    _exit_with(lambda: start(job))


def _exit_with(command: Callable[[], int]) -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    try:
        status = command()
    except KeyboardInterrupt:
        status = INTERRUPTED
    except RunError as error:
        status = Failure.of(error, 0, 1).status
        if status != MISTAKE or _has_own_terminal():
            print_error(str(error))
        else:
            time.sleep(2)  # Every rank has this mistake. Let the first say so before one exits.
    gc.freeze()  # Spares the exit a scan of torch's objects.
    sys.exit(status)


def _has_own_terminal() -> bool:
    with suppress(UserError):
        return place_only(os.environ).has_own_terminal
    return True


def _dispatch(words: list[str]) -> int:
    if not words or words[0] in ("-h", "--help"):
        listing = "".join(f"\n  {name:<10}{summary}" for name, summary in _COMMANDS.items())
        print(f"usage: anyrank COMMAND … | --version\n{listing}\n\nEach command has its --help.")
        return 0 if words else MISTAKE
    name, *rest = words
    if name == "--version":
        print(f"anyrank {_version()}")
        return 0
    if name not in _COMMANDS:
        advice = f"Try: anyrank train {name}" if "=" in name else suggestion(name, _COMMANDS)
        raise UserError(f"there is no command {name}.\n{advice}")
    arguments = vars(_parser_for(name).parse_intermixed_args(rest))
    from . import commands

    return getattr(commands, name)(**arguments)


def _version() -> str:
    from importlib import metadata

    try:
        return metadata.version("anyrank")
    except metadata.PackageNotFoundError:
        return "(a checkout that is not installed)"


def _parser_for(name: str) -> _Parser:
    parser = _Parser(
        prog=f"anyrank {name}",
        description=_COMMANDS[name],
        epilog=_list_groups() if name == "train" else None,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    if name in ("resume", "evaluate", "predict", "export"):
        add("folder", type=Path, metavar="RUN", help="a run folder")
    if name in ("train", "doctor", "resume", "evaluate"):
        add("overrides", nargs="*", default=[], metavar="KEY=VALUE", help="Hydra overrides")
        folders = {"dest": "config_dirs", "metavar": "DIR", "help": "a folder of your own configs"}
        add("-cd", "--config-dir", type=Path, action="append", default=[], **folders)  # type: ignore[arg-type]
    if name in ("evaluate", "predict", "export"):
        add("--weights", choices=("final", "best", "last"), default="final", help="default: final")
    if name == "train":
        add("-m", "--multirun", dest="sweep", action="store_true", help="sweep over key=a,b,c")
        add("-c", "--cfg", dest="show", choices=("job", "hydra"), help="print the config and stop")
    elif name == "evaluate":
        add("--output", type=Path, metavar="DIR", help="for confusion.png; default: the run folder")
    elif name == "predict":
        add("source", type=Path, metavar="INPUT", help="an image, a folder of them, or a .npy file")
        add("--output", type=Path, required=True, metavar="FILE.csv")
        add("--device", choices=("auto", "cpu", "cuda"), default="auto")
    elif name == "export":
        add("--format", dest="kind", choices=("state_dict", "pt2", "onnx"), required=True)
        add("--output", type=Path, required=True, metavar="FILE")
    elif name == "report":
        add("folders", nargs="+", type=Path, metavar="FOLDER", help="runs, or folders above them")
        add("--output", type=Path, metavar="DIR", help="where the two files go")
    return parser


def _list_groups() -> str:
    rows = [
        f"  {group + '=':<12}{', '.join(sorted(p.stem for p in (BUILT_IN / group).glob('*.yaml')))}"
        for group in _GROUPS.split()
    ]
    example = "example:\n  anyrank train model=net data=mnist optimizer.lr=0.5 dist.nproc=2"
    return "\n".join(["groups:", *rows, "", example, "", "--cfg job lists every key."])

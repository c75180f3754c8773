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
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

from ..general_util.distributed.failure import INTERRUPTED, MISTAKE, Failure, explain_lack_of_room
from ..general_util.distributed.topology import place_only
from ..general_util.errors import JobFailed, RunError, UserError, print_error, suggestion
from ..general_util.logger import tolerating_closed_output
from ..general_util.redaction import print_traceback
from .config.user_folder import BUILT_IN, import_modules

_COMMANDS = {
    "train": "train a model, or sweep with -m",
    "doctor": "start the ranks as train would, and check that they talk",
    "resume": "go on with a run, from its folder alone",
    "verify": "check that an experiment repeats, resumes, and ignores micro-batches and ranks",
    "fork": "a new run that goes on from another's step, with a changed recipe",
    "replay": "one step again: its samples, their losses, and gradient norms by layer",
    "evaluate": "a run's metrics, on its own data or on other data",
    "predict": "a CSV file with a row for each input",
    "export": "a run's model as a state dict, for torch.export, ONNX or Hugging Face",
    "status": "how far each job of a sweep is, queued ones too",
    "report": "compare runs: a table, report.html and report.csv",
    "diff": "how two runs differ, and the first step where they part",
}
# Each command is the function of its name, in commands/NAME.py unless it is listed here.
_MODULES = {
    "resume": "commands.train",
    "status": "reports.status",
    "report": "reports.report",
    "diff": "reports.diff",
}
_GROUPS = "model data optimizer scheduler task dist engine experiment debug logger"
_COMPLETION_FLAGS = ("-sc", "--shell-completion")
_INFO_TOPICS = ("all", "config", "defaults", "defaults-tree", "plugins", "searchpath")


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
    from .commands.start import start
    from .config.job import Job
    from .launch.parallel import enter_slot
    from .launch.ranks import JOB_VARIABLE
    from .runs.code import import_code_of

    enter_slot()
    text = Path(sys.argv[1]).read_text() if sys.argv[1:] else os.environ.pop(JOB_VARIABLE)
    job = Job.from_json(text)
    sys.path[:] = dict.fromkeys([*job.import_paths, *sys.path])

    def import_and_start() -> int:
        import_code_of(job)
        import_modules(job.config.get("imports"))
        return start(job)

    _exit_with(import_and_start)


def _exit_with(command: Callable[[], int]) -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    try:
        with tolerating_closed_output():
            status = command()
    except KeyboardInterrupt:
        status = INTERRUPTED
    except RunError as error:
        failure = Failure.of(error, 0, 1)
        if (status := failure.status) != MISTAKE or _has_own_terminal():
            print_error(failure.message)
        else:
            time.sleep(2)  # Every rank has this mistake. Let the first say so before one exits.
    except Exception as error:
        if not explain_lack_of_room(error):
            sys.excepthook = print_traceback
            raise
        failure = Failure.of(error, 0, 1)
        print_error(failure.message)
        status = failure.status
    _flush_open_files()
    gc.freeze()  # Spares the exit a scan of torch's objects.
    sys.exit(status)


def _flush_open_files() -> None:
    """A frozen object is never finalised, so a file that the user left open would lose its end."""
    file_type = io.IOBase.__mro__[1]  # Its base in C, which is far quicker to test for.
    for candidate in gc.get_objects():
        if issubclass(type(candidate), file_type):
            with suppress(Exception):
                candidate.flush()


def _has_own_terminal() -> bool:
    with suppress(UserError):
        return place_only(os.environ).has_own_terminal
    return True


def _dispatch(words: list[str]) -> int:
    if not words or words[0] in ("-h", "--help"):
        listing = "".join(f"\n  {name:<10}{summary}" for name, summary in _COMMANDS.items())
        print(f"usage: anyrank COMMAND … | --version\n{listing}\n\nEach command has its --help.")
        return 0 if words else MISTAKE
    if any(word in _COMPLETION_FLAGS for word in words):
        return _complete(words)
    if any("=" in word for word in words):
        from .config.overrides import hidden_words

        hidden_words(words)  # An error may quote any of them.
    name, *rest = words
    if name == "--version":
        print(f"anyrank {_version()}")
        return 0
    if name not in _COMMANDS:
        advice = f"Try: anyrank train {name}" if "=" in name else suggestion(name, _COMMANDS)
        raise UserError(f"there is no command {name}.\n{advice}")
    arguments = vars(_parser_for(name).parse_intermixed_args(rest))
    arguments.pop("run", None)  # Hydra's name for the default.
    run = arguments.get("folder")
    if run and (run / "run.json").exists() and Path.cwd().is_relative_to(run.resolve()):
        # Until the run is trusted, no module comes from inside it.
        sys.path[:] = [path for path in sys.path if Path(path).resolve() != Path.cwd()]
    command = getattr(
        import_module(f".{_MODULES.get(name, f'commands.{name}')}", __package__), name
    )
    try:
        result = command(**_grouped(arguments))
    except JobFailed as failure:
        return failure.status
    if isinstance(result, str):  # That of report and diff.
        print(result)
        return 0
    return result


def _grouped(arguments: dict[str, Any]) -> dict[str, Any]:
    """With one object for the flags that find configs, and one for those that choose weights."""

    def taken(*names: str) -> dict[str, Any]:
        return {name: arguments.pop(name) for name in names if name in arguments}

    if "config_dirs" in arguments:
        from .config.compose import Composer

        arguments["composer"] = Composer(**taken("config_dirs", "config_path", "config_name"))
    if "weights" in arguments:
        from .commands.weights import ChosenWeights

        arguments["chosen"] = ChosenWeights(**taken("folder", "weights", "step", "code", "trust"))
    return arguments


def _complete(words: list[str]) -> int:
    """Hydra's shell completion. Its script calls `anyrank -sc query=bash` with COMP_LINE set."""
    request = words[-1]
    if not re.fullmatch(r"(install|uninstall|query)=(bash|zsh|fish)", request):
        raise UserError(
            "--shell-completion needs install=SHELL or uninstall=SHELL, for bash, zsh or fish.\n"
            'Try: eval "$(anyrank -sc install=bash)"'
        )
    from .config.compose import Composer
    from .config.hydra_flags import complete

    if not request.startswith("query"):
        complete(Composer(), request, [])
        return 0
    line = os.environ.get("COMP_LINE", "")
    typed = re.split(r"\s+", line.lstrip())[1:]
    if typed and typed[0].endswith(".py"):  # python train.py
        typed = typed[1:]
    if words[0] == "train" and typed[:1] != ["train"]:
        typed = ["train", *typed]
    if len(typed) < 2:
        print("\n".join(name for name in _COMMANDS if name.startswith("".join(typed))))
    elif typed[0] in ("train", "doctor", "verify") and not typed[-1].startswith("-"):
        with suppress(UserError):
            known = _parser_for(typed[0]).parse_intermixed_args(typed[1:-1])
            composer = Composer(known.config_dirs, known.config_path, known.config_name)
            sweep = ["-m"] * getattr(known, "sweep", False)
            complete(composer, request, [*sweep, *known.overrides, typed[-1]])
    return 0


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
    if name in ("resume", "fork", "replay", "evaluate", "predict", "export"):
        add("folder", type=Path, metavar="RUN", help="a run folder")
        add("--trust", action="store_true", help="execute what someone else's run names")
        default = "current" if name in ("resume", "fork", "replay") else "run"
        sources = f"the run's snapshot of your code, or your code as it is now; default: {default}"
        add("--code", choices=("run", "current"), default=default, help=sources)
    if name in ("train", "doctor", "verify", "resume", "fork", "evaluate"):
        add("overrides", nargs="*", default=[], metavar="KEY=VALUE", help="Hydra overrides")
        folders = {"dest": "config_dirs", "metavar": "DIR", "help": "a folder of your own configs"}
        add("-cd", "--config-dir", type=Path, action="append", default=[], **folders)  # type: ignore[arg-type]
    if name in ("evaluate", "predict", "export"):
        names = "final (the default), best, last, ema, or a checkpoint's folder"
        either = parser.add_mutually_exclusive_group().add_argument
        either("--weights", help=names)
        rebuilt = "the weights after this step, rebuilt if no checkpoint lies there"
        either("--step", type=int, metavar="N", help=rebuilt)
    if name in ("fork", "replay"):
        add("--step", type=int, required=True, metavar="N", help="counted from 1")
    if name in ("train", "doctor", "verify"):
        first = "like --config-dir, but its files win over the built-in ones"
        add("-cp", "--config-path", type=Path, metavar="DIR", help=first)
        add("-cn", "--config-name", metavar="NAME", help="the primary config; default: config")
    if name == "train":
        _add_hydras_flags(parser)
    elif name == "evaluate":
        add("--output", type=Path, metavar="DIR", help="for confusion.png; default: the run folder")
    elif name == "replay":
        add("--output", type=Path, metavar="DIR", help="for samples.csv and samples.png")
    elif name == "predict":
        inputs = (
            "a table, text, an image or a folder of them, a .npy or .npz, or train, val or test"
        )
        add("source", type=Path, metavar="INPUT", help=inputs)
        add("overrides", nargs="*", default=[], metavar="KEY=VALUE", help="how to read or generate")
        add("--output", type=Path, required=True, metavar="FILE.csv")
        add("--device", choices=("auto", "cpu", "cuda", "mps"), default="auto")
    elif name == "export":
        formats = ("state_dict", "pt2", "onnx", "huggingface")
        add("--format", dest="kind", choices=formats, required=True)
        output = "a file, or a folder for huggingface"
        add("--output", type=Path, required=True, metavar="PATH", help=output)
        add("--merge", action="store_true", help="for huggingface: fold an adapter into its base")
    elif name == "status":
        add("folders", nargs="+", type=Path, metavar="FOLDER", help="runs, or folders above them")
        add("--watch", action="store_true", help="redraw the table until Ctrl-C")
        add("--json", dest="as_json", action="store_true", help="one line, for a program to read")
    elif name == "report":
        add("folders", nargs="+", type=Path, metavar="FOLDER", help="runs, or folders above them")
        add("--output", type=Path, metavar="DIR", help="where the two files go")
        scored = "the evaluation that scores a run; default: last"
        add("--at", choices=("last", "best"), default="last", help=scored)
        averaged = "average over this key as over seeds; may be repeated"
        add("--over", action="append", default=[], metavar="KEY", help=averaged)
    elif name == "diff":
        add("a", type=Path, metavar="RUN", help="a run folder")
        add("b", type=Path, metavar="RUN", help="another")
    return parser


def _add_hydras_flags(parser: _Parser) -> None:
    add, mode = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    mode("-r", "--run", action="store_true", help="one run; the default")
    mode("-m", "--multirun", dest="sweep", action="store_true", help="sweep over key=a,b,c")
    show = parser.add_mutually_exclusive_group().add_argument
    parts = ("job", "hydra", "all")
    show("-c", "--cfg", dest="show", choices=parts, help="print the config and stop")
    add("-p", "--package", metavar="KEY", help="with --cfg, print only this part")
    add("--resolve", action="store_true", help="with --cfg, resolve every interpolation")
    about = "print how Hydra composes the config, and stop"
    show("-i", "--info", nargs="?", const="all", choices=_INFO_TOPICS, help=about)


def _list_groups() -> str:
    rows = [
        f"  {group + '=':<12}{', '.join(sorted(p.stem for p in (BUILT_IN / group).glob('*.yaml')))}"
        for group in _GROUPS.split()
    ]
    example = "example:\n  anyrank train model=net data=mnist optimizer.lr=0.5 dist.nproc=2"
    hints = ["--cfg job lists every key.", 'Tab completion: eval "$(anyrank -sc install=bash)"']
    return "\n".join(["groups:", *rows, "", example, "", *hints])

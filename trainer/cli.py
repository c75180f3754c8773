"""The command line. `--help` and config errors answer without importing torch."""

import argparse
import gc
import io
import os
import re
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

from ..general_util import JobFailed, RunError, UserError, print_error, suggestion
from ..general_util.distributed.failure import INTERRUPTED, MISTAKE, Failure, explain_lack_of_room
from ..general_util.distributed.topology import place_only
from ..general_util.logger import tolerating_closed_output
from ..general_util.redaction import print_traceback
from .config import Job, import_modules
from .config.data_sources import URL
from .config.keys import BUILT_IN, hint_for
from .config.overrides import hidden_words

_COMMANDS = {
    "train": "train a model, or sweep with -m",
    "doctor": "start the ranks as train would, and check that they talk",
    "resume": "go on with a run, from its folder alone",
    "verify": "check that an experiment repeats, resumes, and ignores micro-batches and ranks",
    "fork": "a new run that goes on from another's step, with a changed recipe",
    "replay": "one step again: its samples, their losses, and gradient norms by layer",
    "evaluate": "a run's metrics, on its own data or on other data",
    "predict": "a CSV file with a row for each input",
    "explain": "how much each column of a table matters to a run's model",
    "export": "a run's model as a state dict, for torch.export, ONNX or Hugging Face",
    "status": "how far each job of a sweep is, queued ones too",
    "report": "compare runs: a table, report.html and report.csv",
    "diff": "how two runs differ, and the first step where they part",
    "clean": "list the checkpoints that finished runs can spare, and delete them with --yes",
    "keys": "what the config's keys mean, or those that have a word",
    "init": "a small project to start from, with a model, a dataset and an experiment",
}
# Each command is the function of its name, in commands/NAME.py unless it is listed here.
_MODULES = {"resume": "commands.train", "doctor": "commands.train", "init": "commands.keys"}
_MODULES |= {name: f"reports.{name}" for name in ("status", "report", "diff")}
_TRAIN_HELP = """example:
  anyrank train model=net data=mnist optimizer.lr=0.5 dist.nproc=2

The groups are model, data, optimizer, scheduler, task, dist, engine, experiment, debug and logger.
`anyrank keys model=` lists a group's options, and `anyrank keys WORD` finds a key.
Tab completion: eval "$(anyrank -sc install=bash)"
"""
_INFO_TOPICS = "all|config|defaults|defaults-tree|plugins|searchpath"
_COMPOSING = "train doctor verify"
_GOING_ON = "resume fork replay"
_USING_WEIGHTS = "evaluate predict explain export"
_CONFIGURED = f"{_COMPOSING} resume fork evaluate"
_CODE = "the run's snapshot of your code, or your code as it is now; default: %(default)s"
_WEIGHTS = "final (the default), best, last, ema, or a checkpoint's folder"
_STEP = "the weights after this step, rebuilt if no checkpoint lies there; 0 is before training"
_INFO = "print how Hydra composes the config, and stop"
_FORMAT = "markdown and latex print the table alone, and write no files"
_INPUT = "a table, text, an image or a folder of them, a .npy or .npz, or train, val or test"
_SWITCH, _REQUIRED = {"action": "store_true"}, {"required": True}
_REPEATED = {"action": "append", "default": []}
_ANY_NUMBER, _SHOWS = {"nargs": "*", "default": []}, {"one_of": "show"}
_TYPES = {"N": int, **dict.fromkeys(("RUN", "DIR", "FOLDER", "INPUT", "PATH", "FILE.csv"), Path)}

# The commands, the flags with their value's name, the help, and further keywords for argparse.
# A value with | lists the choices. Of the arguments with the same `one_of`, only one may be given.
_ARGUMENTS: list[tuple[str, str, str | None, dict[str, Any]]] = [
    (_GOING_ON, "folder=RUN", "a run's folder or URL", {}),
    (_USING_WEIGHTS, "folder=RUN", "the folder or URL of a run, or of a sweep", {}),
    (f"{_GOING_ON} {_USING_WEIGHTS}", "--trust", "execute what someone else's run names", _SWITCH),
    (_GOING_ON, "--code=run|current", _CODE, {"default": "current"}),
    (_USING_WEIGHTS, "--code=run|current", _CODE, {"default": "run"}),
    (_USING_WEIGHTS, "--weights", _WEIGHTS, {"one_of": "weights"}),
    (_USING_WEIGHTS, "--step=N", _STEP, {"one_of": "weights"}),
    (_CONFIGURED, "overrides=KEY=VALUE", "Hydra overrides", _ANY_NUMBER),
    (_CONFIGURED, "-cd --config-dir=DIR", "a folder of your own configs", _REPEATED),
    (_COMPOSING, "-cp --config-path=DIR", "like -cd, but its files win over built-in ones", {}),
    (_COMPOSING, "-cn --config-name=NAME", "the primary config; default: config", {}),
    ("train", "-r --run", "one run; the default", {"one_of": "mode", **_SWITCH}),
    ("train", "-m --multirun", "sweep over key=a,b,c", {"one_of": "mode", **_SWITCH}),
    ("train", "-c --cfg=job|hydra|all", "print the config and stop", {"dest": "show", **_SHOWS}),
    ("train", f"-i --info={_INFO_TOPICS}", _INFO, {"nargs": "?", "const": "all", **_SHOWS}),
    ("train", "-p --package=KEY", "with --cfg, print only this part", {}),
    ("train", "--resolve", "with --cfg, resolve every interpolation", _SWITCH),
    ("fork replay", "--step=N", "counted from 1", _REQUIRED),
    ("replay", "--output=DIR", "for samples.csv and samples.png", {}),
    ("evaluate", "--output=DIR", "for confusion.png; default: the run folder", {}),
    ("predict", "source=INPUT", _INPUT, {}),
    ("predict", "overrides=KEY=VALUE", "how to read or generate", _ANY_NUMBER),
    ("predict", "--output=FILE.csv", None, _REQUIRED),
    ("predict", "--keep=COLUMN,…", "copy these columns of the input, such as an id", {}),
    ("explain", "--output=FILE.csv", "also write the table here", {}),
    ("predict", "--device=auto|cpu|cuda|mps", None, {"default": "auto"}),
    ("export", "--format=state_dict|pt2|onnx|huggingface", None, {"dest": "kind", **_REQUIRED}),
    ("export", "--output=PATH", "a file, or a folder for huggingface", _REQUIRED),
    ("export", "--merge", "for huggingface: fold an adapter into its base", _SWITCH),
    ("status report clean", "folders=FOLDER", "runs, or folders above them", {"nargs": "+"}),
    ("status", "--watch", "redraw the table until Ctrl-C", _SWITCH),
    ("status", "--json", "one line, for a program to read", {"dest": "as_json", **_SWITCH}),
    ("report", "--output=DIR", "where the two files go", {}),
    ("report", "--at=last|best", "which evaluation counts; default: last", {"default": "last"}),
    ("report", "--over=KEY", "average over this key as over seeds; may be repeated", _REPEATED),
    ("report", "--format=text|markdown|latex", _FORMAT, {"dest": "kind", "default": "text"}),
    ("report", "--baseline=TEXT", "add the differences from the row whose label has this", {}),
    ("diff", "a=RUN", "a run folder", {}),
    ("diff", "b=RUN", "another", {}),
    ("clean", "--yes", "delete them", _SWITCH),
    ("keys", "words=WORD", "in a key's name or meaning, such as accumulation", _ANY_NUMBER),
    ("keys", "--schema", "print a JSON Schema of an experiment's file, for editors", _SWITCH),
    ("init", "project=FOLDER", "it may exist, but no file in it is replaced", {}),
]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        advice = f"See {self.prog} --help."
        flag = re.match(r"unrecognized arguments: --?([\w.-]+)", message)
        if flag and self.get_default("overrides") == []:
            advice += f" Settings are written key=value. {hint_for(flag[1].replace('-', '_'))}"
        raise UserError(f"{message}.\n{advice}")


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
    except Exception as error:
        if not (isinstance(error, RunError) or explain_lack_of_room(error)):
            sys.excepthook = print_traceback
            raise
        failure = Failure.of(error, 0, 1)
        if (status := failure.status) != MISTAKE or _rank_shows_errors():
            print_error(failure.message)
        else:
            time.sleep(2)  # Every rank has this mistake. Let the first say so before one exits.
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


def _rank_shows_errors() -> bool:
    with suppress(UserError):
        return place_only(os.environ).shows_errors
    return True


def _dispatch(words: list[str]) -> int:
    if not words or words[0] in ("-h", "--help"):
        listing = "".join(f"\n  {name:<10}{summary}" for name, summary in _COMMANDS.items())
        print(f"usage: anyrank COMMAND … | --version\n{listing}\n\nEach command has its --help.")
        return 0 if words else MISTAKE
    if {"-sc", "--shell-completion"} & set(words):
        return _complete(words)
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
    if URL.match(str(arguments.get("output"))):
        raise UserError("--output takes no URL.\nName a local path, and upload it yourself.")
    run = arguments.get("folder")
    is_stored = run and any((run / name).exists() for name in ("run.json", ".code"))
    if run and is_stored and Path.cwd().is_relative_to(run.resolve()):
        # Until the run is trusted, no module comes from inside it.
        sys.path[:] = [path for path in sys.path if Path(path).resolve() != Path.cwd()]
    had_torch = "torch" in sys.modules
    gc.disable()  # Importing torch makes much for the collector to scan, and no garbage.
    module = import_module(f".{_MODULES.get(name, f'commands.{name}')}", __package__)
    if "torch" in sys.modules and not had_torch:
        gc.freeze()  # None of the user's code has run yet.
    gc.enable()
    # One object stands for the flags that find configs, and one for those that choose weights.
    if "config_dir" in arguments:
        from .config.compose import Composer

        flags = ("config_dir", "config_path", "config_name")
        arguments["composer"] = Composer(*(arguments.pop(flag, None) for flag in flags))
    if "weights" in arguments:
        from .commands.opening import ChosenWeights

        arguments["chosen"] = ChosenWeights(*map(arguments.pop, ChosenWeights._fields))
    try:
        result = getattr(module, name)(**arguments)
    except JobFailed as failure:
        return failure.status
    if isinstance(result, str):  # A command returns its exit status, or the text to print.
        print(result)
        return 0
    return result


def _complete(words: list[str]) -> int:
    """Hydra's shell completion. Its script calls `anyrank -sc query=bash` with COMP_LINE set."""
    from .config.compose import Composer, complete

    if not re.fullmatch(r"(install|uninstall|query)=(bash|zsh|fish)", request := words[-1]):
        raise UserError('-sc needs install=SHELL, as in: eval "$(anyrank -sc install=bash)"')
    line = re.sub(r"^\s*\S+\s+(\S+\.py\s+)?", "", os.environ.get("COMP_LINE", ""))
    # In `python train.py`, the command is not typed.
    name, *typed = re.split(r"\s+", f"train {line}" if words[0] == "train" else line)
    typed = typed[1:] if typed[:1] == [name] else typed
    if not request.startswith("query"):
        complete(Composer(), request, [])
    elif not typed:
        print("\n".join(command for command in _COMMANDS if command.startswith(name)))
    elif name in _COMPOSING.split() and not typed[-1].startswith("-"):
        with suppress(UserError):  # A half-typed line has no answer.
            known = _parser_for(name).parse_intermixed_args(typed[:-1])
            composer = Composer(known.config_dir, known.config_path, known.config_name)
            sweep = ["-m"] * getattr(known, "multirun", False)
            complete(composer, request, [*sweep, *known.overrides, typed[-1]])
    return 0


def _version() -> str:
    from importlib import metadata

    with suppress(metadata.PackageNotFoundError):
        return metadata.version("anyrank")
    return "(a checkout that is not installed)"


def _parser_for(name: str) -> _Parser:
    parser = _Parser(
        prog=f"anyrank {name}",
        description=_COMMANDS[name],
        epilog=_TRAIN_HELP if name == "train" else None,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    exclusive: dict[str, Any] = defaultdict(parser.add_mutually_exclusive_group)
    for commands, usage, about, keywords in _ARGUMENTS:
        if name in commands.split():
            flags, _, value = usage.partition("=")
            options: dict[str, Any] = {"metavar": value, "type": _TYPES.get(value)} if value else {}
            options = ({"choices": value.split("|")} if "|" in value else options) | keywords
            group = exclusive[options.pop("one_of")] if "one_of" in options else parser
            group.add_argument(*flags.split(), help=about, **options)
    return parser

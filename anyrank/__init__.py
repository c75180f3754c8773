"""One config is one PyTorch experiment, on any launcher and any number of ranks."""

from importlib import import_module as _import_module
from pathlib import Path as _Path
from typing import TYPE_CHECKING as _TYPE_CHECKING
from typing import Any as _Any

# In a checkout the subpackages lie next to this folder; installed, they lie inside it.
if not (_Path(__file__).parent / "trainer").is_dir():
    __path__.append(str(_Path(__file__).resolve().parent.parent))

__all__ = ["Callback", "Run", "RunError", "Sweep", "Task"]
__all__ += ["load_model", "load_run", "sweep", "train"]
_HOMES = {"Callback": "loop.callbacks", "Task": "tasks.task"}

if _TYPE_CHECKING:
    from .general_util.errors import RunError
    from .trainer.api import Run, Sweep, load_model, load_run, sweep, train
    from .trainer.loop.callbacks import Callback
    from .trainer.tasks.task import Task
else:

    def __getattr__(name: str) -> _Any:
        # On first use, so that `--help` does not wait for Hydra.
        if name in __all__:
            return getattr(_import_module(f"{__name__}.trainer.{_HOMES.get(name, 'api')}"), name)
        raise AttributeError(f"module 'anyrank' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__

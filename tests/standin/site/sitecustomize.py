"""Python imports this at its start, so every process under the stand-in gets the kernels."""

import importlib.util
import sys
from pathlib import Path

# By its path, since a process need not have the project's tests on its own.
_spec = importlib.util.spec_from_file_location("standin", Path(__file__).parents[1] / "kernels.py")
sys.modules["standin"] = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(sys.modules["standin"])
sys.modules["standin"].install()

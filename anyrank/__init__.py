"""One config is one PyTorch experiment, on any launcher and any number of ranks."""

from pathlib import Path as _Path

# In a checkout the subpackages lie beside this folder; installed, they lie inside it.
if not (_Path(__file__).parent / "trainer").is_dir():
    __path__.append(str(_Path(__file__).resolve().parent.parent))

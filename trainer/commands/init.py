"""`anyrank init`: a small project to start from. Its files are those of starter/."""

import os
import shlex
from pathlib import Path

from ...general_util.errors import UserError
from .keys import keys

_STARTER = Path(__file__).with_name("starter")


def init(project: Path) -> str:
    files = {
        p.relative_to(_STARTER).with_suffix(""): p.read_bytes() for p in _STARTER.rglob("*.in")
    }
    files[Path("conf/schema.json")] = f"{keys([], schema=True)}\n".encode()
    for path in (project / name for name in files):
        existing = next(filter(os.path.lexists, (path, *path.parents)))
        if existing == path or not existing.is_dir():
            raise UserError(f"{existing} exists already.\nName a new folder: nothing is replaced.")
        if not os.access(existing, os.W_OK):
            raise UserError(f"cannot write to {existing}.\nName another folder.")
    for name, content in files.items():
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).write_bytes(content)
    return (
        f"Wrote {', '.join(sorted(map(str, files)))}. To train:\n\n"
        f"  cd {shlex.quote(str(project))}\n  anyrank train --config-dir conf experiment=first"
    )

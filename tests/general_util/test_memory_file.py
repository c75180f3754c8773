import ctypes
import os
import sys
from pathlib import Path

import pytest

from anyrank.general_util.files import memory_file
from tests.support import ROOT


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
@pytest.mark.parametrize("lacking", ["Python", "the C library too"])
def test_a_memory_file_is_found_through_proc_without_memfd_create(monkeypatch, lacking):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    if lacking == "the C library too":
        monkeypatch.setattr(ctypes, "CDLL", lambda _: object())
    with open(memory_file("anyrank-test"), "wb", buffering=0) as file:
        file.write(b"weights")
        link = Path(f"/proc/{os.getpid()}/fd/{file.fileno()}")
        assert link.read_bytes() == b"weights"
        assert "anyrank-test" in os.readlink(link)
        assert os.readlink(link).endswith("(deleted)")
        assert not os.get_inheritable(file.fileno())


def test_the_source_needs_nothing_that_conda_forges_python_lacks():
    """It is built for an old C library. These are what its 3.12 lacks of Debian's modules."""
    lacking = "os.memfd_create os.MFD_ pidfd_ P_PIDFD copy_file_range os.RWF_ MADV_FREE _SEAL"
    folders = ("data", "general_util", "models", "trainer")
    for path in (path for folder in folders for path in (ROOT / folder).rglob("*.py")):
        assert [name for name in lacking.split() if name in path.read_text()] == [], path

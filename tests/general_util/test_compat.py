import re
from pathlib import Path

from anyrank.general_util import compat


def test_bf16_instructions_are_those_that_the_kernel_reports():
    flags = re.search(r"\b(avx512_bf16|amx_bf16)\b", Path("/proc/cpuinfo").read_text())
    assert compat.cpu_has_bf16() == bool(flags)

"""A stand-in CUDA device, for a machine that has none: `python -m tests.standin COMMAND ...`

runtime.c is preloaded in place of the CUDA runtime, and gives host memory as the device's. So
torch.cuda itself runs, on plain tensors whose device is cuda:N. kernels.py replaces each of ATen's
CUDA kernels with the CPU's, on the same memory. Child processes inherit both.

STANDIN_GPUS (1), STANDIN_SM (80) and STANDIN_MIB (16384) describe the GPUs. It needs Linux, gcc and
torch's CUDA 13 wheel, with triton for its headers. docs/reference/machines.md has its limits.
"""

import os

IS_ACTIVE = "STANDIN_RUNTIME" in os.environ

"""Holding out evenly spaced samples of a corpus that is too large to list the others."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..samples import AllIndices


@dataclass(frozen=True)
class SpacedIndices(AllIndices):
    """`size` of `total` indices. Those from the other end of each gap are exactly the rest."""

    total: int
    from_end: bool

    def __getitem__(self, places: Any) -> Any:
        places = np.asarray(places, np.int64)
        if self.from_end:
            return -(-(places + 1) * self.total // self.size) - 1
        return places * self.total // self.size

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[np.arange(self.size)], dtype)

"""From what a callback gives `run.log_image` to an image that PIL can save."""

import math
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from ...data.images.decoding import as_picture
from ...general_util.errors import UserError

_CHANNELS, _GAP = (1, 3, 4), 2
_MAX_PIXELS = 2**26


def to_picture(image: Any) -> Image.Image:
    if isinstance(image, Image.Image):
        _check_size(image.width * image.height)
        return image if image.mode in ("L", "RGB", "RGBA") else image.convert("RGBA")
    values = torch.from_numpy(image.copy()) if isinstance(image, np.ndarray) else image
    is_tensor = isinstance(values, Tensor)
    given = f"the shape {list(values.shape)}" if is_tensor else f"a {type(image).__name__}"
    values = values.detach() if is_tensor else torch.empty(0)
    values = values[(None,) * (4 - values.dim())] if values.dim() in (2, 3) else values
    if values.dim() == 4 and values.shape[1] not in _CHANNELS:
        values = values.movedim(3, 1)
    if values.dim() != 4 or values.shape[1] not in _CHANNELS or not values.numel():
        raise UserError(
            f"run.log_image cannot draw {given}.\nGive it a PIL image, or a tensor or array of "
            "H×W, C×H×W, H×W×C or a batch of those, with 1, 3 or 4 channels."
        )
    _check_size(values.numel() // values.shape[1])
    if values.is_floating_point() or values.dtype == torch.bool:
        values = (values.float().nan_to_num(0).clamp(0, 1) * 255).round()
    return as_picture(grid_of(values.clamp(0, 255).byte().cpu()).permute(1, 2, 0).numpy())


def grid_of(images: Tensor) -> Tensor:
    """A batch as one image that is about square, row by row."""
    if len(images) == 1:
        return images[0]
    columns = math.ceil(math.sqrt(len(images)))
    framed = F.pad(images, (_GAP, 0, _GAP, 0, 0, 0, 0, -len(images) % columns))
    rows = framed.unflatten(0, (-1, columns)).permute(2, 0, 3, 1, 4)
    return F.pad(rows.flatten(3).flatten(1, 2), (0, _GAP, 0, _GAP))


def _check_size(pixels: int) -> None:
    if pixels > _MAX_PIXELS:
        raise UserError(
            f"run.log_image takes up to {_MAX_PIXELS:,} pixels, not {pixels:,}.\nLog fewer images."
        )

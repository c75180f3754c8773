"""Whether more or less of a metric is better, as far as its name says."""

import re

_LOWER = re.compile(r".*(loss|error)|losses|errors?|err|r?mse|mae|perplexity")
_HIGHER = re.compile(r"acc|accuracy|f1|auc|auroc|m?iou|precision|recall|match")


def mode_of(name: str) -> str | None:
    """Gives min or max, or None for a name such as wer, or one that says both."""
    words = re.findall(r"[a-z]+1?", re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "_", name).lower())
    words += [word.removesuffix("1") for word in words]  # As in acc1.
    modes = [
        mode
        for mode, pattern in (("min", _LOWER), ("max", _HIGHER))
        if any(map(pattern.fullmatch, words))
    ]
    return modes[0] if len(modes) == 1 else None

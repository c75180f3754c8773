"""Columns for a run that starts from another's weights, which go with that run's encoding."""

from dataclasses import replace

from ...general_util.errors import UserError
from ..rows import plain_name
from .encoding import Encoding, Feature


def inherited(
    earlier: Encoding, inputs: list[Feature], targets: list[Feature], skips_weights: bool
) -> tuple[list[Feature] | None, list[Feature]]:
    """The earlier inputs, or None if these are others, and the targets as the head knows them."""
    kept_inputs, kept_targets = _matched(earlier.inputs, inputs), _matched(earlier.targets, targets)
    if not kept_inputs and not skips_weights:
        ours, theirs = (
            {(plain_name(f.name), f.kind) for f in own} for own in (inputs, earlier.inputs)
        )
        odd = [f for f in inputs + earlier.inputs if (plain_name(f.name), f.kind) in ours ^ theirs]
        listed = ", ".join(f"{own.name!r} as {own.kind}" for own in odd[:6])
        raise UserError(
            f"the weights of init_from go with other columns. Only one of the runs has {listed}.\n"
            "Make them alike with data.drop, data.numeric or data.categorical, or name the layers "
            "that read the columns in init_skip."
        )
    by_name = {own.name: own for own in kept_targets or ()}
    for own in targets if kept_targets else ():
        if new := set(own.categories) - set(by_name[own.name].categories):
            if skips_weights:
                return kept_inputs, targets
            raise UserError(
                f"the weights of init_from know no class {min(new)[:80]!r} of {own.name!r}.\n"
                "Name the model's last layer in init_skip."
            )
    return kept_inputs, kept_targets or targets


def _matched(earlier: list[Feature], fitted: list[Feature]) -> list[Feature] | None:
    """The earlier features in their order, as this file spells them, if it has just those."""
    exact = {own.name: own for own in fitted}
    alike = {plain_name(own.name): own for own in fitted}
    kept = [
        replace(old, name=own.name, date_format=own.date_format or old.date_format)
        for old in earlier
        if (own := exact.get(old.name) or alike.get(plain_name(old.name))) and own.kind == old.kind
    ]
    return kept if len(earlier) == len({own.name for own in kept}) == len(fitted) else None

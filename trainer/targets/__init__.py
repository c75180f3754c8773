"""From a `_target_` to its object."""

"""Until its importers are rewritten."""

from .weights import Weights, flattened, load_weights, open_weights, open_weights_for_all  # noqa: F401

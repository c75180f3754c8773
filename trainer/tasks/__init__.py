"""What a model learns: losses and the values logged beside them."""

from .supervised import classification, regression

__all__ = ["classification", "regression"]  # Stored configs name them here.

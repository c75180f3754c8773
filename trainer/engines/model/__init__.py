"""What the engines do to a plain model."""

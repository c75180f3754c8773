"""Optional behaviour around the training loop."""

"""The built-in Hydra configs."""

"""Where samples come from, their order, and their augmentation."""

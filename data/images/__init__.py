"""Images: the published sets, folders of classes, and synthetic data."""

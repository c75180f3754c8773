"""Images: the published sets, folders of a user's own, and synthetic data."""

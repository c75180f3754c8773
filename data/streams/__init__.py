"""Training and evaluating on an IterableDataset."""

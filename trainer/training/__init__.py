"""The training loop, and what it needs to evaluate, log, save and stop."""

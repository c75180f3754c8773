"""Turning a config into a task, an optimizer, callbacks and the other parts of a run."""

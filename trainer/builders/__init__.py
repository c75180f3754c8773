"""Turning a config into a model, data, a task and an optimizer."""

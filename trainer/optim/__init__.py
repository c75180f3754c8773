"""Optimizers, and the rates of their groups."""

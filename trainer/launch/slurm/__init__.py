"""Submitting jobs from a login node, and following them."""

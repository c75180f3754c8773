"""A file for each command, and sweeps."""

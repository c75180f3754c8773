"""The files of a run folder, which docs/formats.md describes."""

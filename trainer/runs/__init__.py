"""Run folders, which docs/reference/formats.md describes: writing, opening and resuming them."""

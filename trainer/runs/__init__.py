"""Run folders, which docs/formats.md describes: writing, opening and resuming them."""

"""Running many jobs with Hydra's sweepers. Imports no torch."""

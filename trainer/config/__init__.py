"""From overrides to checked, typed settings. Imports no torch."""

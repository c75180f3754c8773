"""Commands that run steps again: fork, replay and verify. Imports no torch at start-up."""

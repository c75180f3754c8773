"""Ranks, logging, seeding and files: the layer that everything else stands on."""

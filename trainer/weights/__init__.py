"""A model with its starting or its stored weights."""

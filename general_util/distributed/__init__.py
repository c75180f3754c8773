"""Finding the other ranks, joining them, and failing together."""

"""Tables: reading their files, telling what their columns hold, and turning those into numbers."""

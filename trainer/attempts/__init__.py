"""Where an attempt starts, and why it stops. The launcher asks too, so this imports no torch."""

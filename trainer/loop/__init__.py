"""Building a run's parts, and the loop that trains, evaluates, logs, saves and stops."""

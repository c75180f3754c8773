"""From a command line to a finished run. Private: use the commands, or `anyrank.train`."""

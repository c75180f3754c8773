name: auto  # classification for whole-number targets, else regression

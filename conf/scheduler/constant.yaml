name: constant  # the rate never changes

name: mnist  # the source
download: true  # fetch missing files into data.root
mirror: null  # a base URL that replaces the official hosts
download_timeout_s: 540  # the limit for the whole download
mean: [0.1307]  # subtracted from each channel, on a scale of 0 to 1
std: [0.3081]  # divides each channel
crop_padding: 0  # pad by this many pixels, then crop back at random
flip: false  # mirror half of the training images

name: cifar100  # the source
download: true  # fetch missing files into data.root
mirror: null  # a base URL that replaces the official hosts
download_timeout_s: 540  # the limit for the whole download
mean: [0.5071, 0.4865, 0.4409]  # subtracted from each channel, on a scale of 0 to 1
std: [0.2673, 0.2564, 0.2762]  # divides each channel
crop_padding: 4  # pad by this many pixels, then crop back at random
flip: true  # mirror half of the training images

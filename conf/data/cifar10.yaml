name: cifar10  # the source
download: true  # fetch missing files into data.root
mirror: null  # a base URL that replaces the official hosts
download_timeout_s: 540  # the limit for the whole download
mean: [0.4914, 0.4822, 0.4465]  # subtracted from each channel, on a scale of 0 to 1
std: [0.2023, 0.1994, 0.2010]  # divides each channel
crop_padding: 4  # pad by this many pixels, then crop back at random
flip: true  # mirror half of the training images

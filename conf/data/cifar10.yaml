name: cifar10
download: true
mirror: null
download_timeout_s: 540
mean: [0.4914, 0.4822, 0.4465]
std: [0.2023, 0.1994, 0.2010]
crop_padding: 4
flip: true

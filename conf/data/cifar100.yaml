name: cifar100
download: true
mirror: null
download_timeout_s: 540
mean: [0.5071, 0.4865, 0.4409]
std: [0.2673, 0.2564, 0.2762]
crop_padding: 4
flip: true

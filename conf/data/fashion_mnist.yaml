name: fashion_mnist
download: true
mirror: null
download_timeout_s: 540
mean: [0.2860]
std: [0.3530]
crop_padding: 0
flip: false

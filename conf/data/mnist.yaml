name: mnist
download: true
mirror: null
download_timeout_s: 540
mean: [0.1307]
std: [0.3081]
crop_padding: 0
flip: false

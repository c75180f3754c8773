name: image_folder  # the source; data.root holds train/ with val/ or test/, or the class folders
image_size: null  # the side of the square that images are fitted to; null: timm's for the model, else their usual size, at most 224
channels: 3  # 3 for colour, 1 for greyscale
mean: [0.5]  # subtracted from each channel, on a scale of 0 to 1
std: [0.25]  # divides each channel
augment: null  # train on random resized crops, and flip them; null: true for model=timm, unless model.head_only
crop_padding: 0  # pad by this many pixels, then crop back at random
flip: false  # mirror half of the training images; data.augment makes true the default
num_workers: 2  # processes per rank for a transform, for images beyond the cache's limit, and for a GPU's crops

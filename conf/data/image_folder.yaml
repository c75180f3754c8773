name: image_folder  # the source; data.root holds train/ with val/ or test/, or the class folders
labels: null  # a table with a row for each image, in place of class folders
file: null  # its column of paths below data.root; null: file
target: null  # its column to predict, or a list of them
group: null  # a column whose values never straddle a split, such as a patient's id
time: null  # a column of dates or numbers; val is then the latest images
stratify: null  # whether val and the folds keep the classes' shares; null: yes, for classes without data.time
positive: null  # of two classes, the one that f1, auroc and ap are for; null: 1, true or yes, or else the rarer
sheet: null  # the sheet of an .xlsx table, if several hold data
missing: null  # further texts that mark a missing label, such as [unknown,-1]
decimal: null  # comma for 1.234,5 or point for 1,234.5; null: a point, and no thousands separators
date_format: null  # in strptime's codes; null: any usual form that can be read in one way only
encoding: null  # the table's codec, such as cp1252 or utf-16; null: utf-8
delimiter: null  # what separates its cells; null: a comma, semicolon, tab or bar
skip_rows: null  # lines above its header; null: the header is the line that names the target
image_size: null  # the side of the square that images are fitted to; null: timm's for the model, else their usual size, at most 224
channels: 3  # 3 for colour, 1 for greyscale
mean: [0.5]  # subtracted from each channel, on a scale of 0 to 1
std: [0.25]  # divides each channel
augment: null  # train on random resized crops, and flip them; null: true for model=timm, unless model.head_only
crop_padding: 0  # pad by this many pixels, then crop back at random
flip: false  # mirror half of the training images; data.augment makes true the default
num_workers: 2  # processes per rank for a transform, for images beyond the cache's limit, and for a GPU's crops

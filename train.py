"""The same as `anyrank train`. Try: python train.py --help"""

import sys

from anyrank.trainer.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])

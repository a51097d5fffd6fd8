"""The same as `hfgpt2 train`, for use with a launcher."""

import sys

from hfgpt2.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])

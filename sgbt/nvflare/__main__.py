"""Prepare the startup kit of an NVIDIA FLARE server or site for sgbt's jobs."""

import argparse

from sgbt.nvflare import configure_kit

parser = argparse.ArgumentParser(prog="python -m sgbt.nvflare", description=__doc__)
parser.add_argument("kit_directory", help="the directory that contains startup/ and local/")
try:
    configure_kit(parser.parse_args().kit_directory)
except ValueError as error:
    parser.error(str(error))

"""The command that creates a site's identity key, and prints its public key."""

import argparse
from pathlib import Path

from sgbt.federated.client.records import SiteRecords
from sgbt.privacy.identity import create_identity_key


def run_command() -> None:
    parser = argparse.ArgumentParser(prog="python -m sgbt.federated")
    command = parser.add_subparsers(required=True, dest="command").add_parser(
        "create-key", help="create a site's identity key unless it exists, and print its public key"
    )
    command.add_argument("output_directory", type=Path, help="the site's output directory")
    records = SiteRecords(parser.parse_args().output_directory)
    print(create_identity_key(records.identity_key_path))


if __name__ == "__main__":
    run_command()

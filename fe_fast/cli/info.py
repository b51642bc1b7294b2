"""`fe-fast info`."""

import argparse
from importlib.metadata import version
from typing import Any

from ..backends.selection import BACKENDS


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser("info", help="show which backends are available, and why the others are not")
    parser.set_defaults(run=print_info)


def print_info(options: argparse.Namespace, parser: argparse.ArgumentParser) -> None:
    print(f"fe_fast {version('fe-fast')}")
    for backend in BACKENDS:
        print(f"  {backend.name:8}{backend.get_status()}")

"""`fe-fast export`."""

import argparse
from typing import Any

from ..export import export_c
from ..models.loading import load_model
from . import arguments


def add_parser(subparsers: Any) -> None:
    summary = "write a model as C99: its step, its Jacobians and its online update"
    parser = subparsers.add_parser("export", help=summary, description=summary)
    parser.set_defaults(run=run_export)
    arguments.add_model_argument(parser)
    parser.add_argument(
        "-o", "--out", type=arguments.parse_path, default=".", metavar="DIRECTORY", help="for the files (default: .)"
    )
    parser.add_argument("--name", default="plant", help="prefix of the files and functions (default: plant)")
    parser.add_argument("--overwrite", action="store_true", help="replace output files that exist")


def run_export(options: argparse.Namespace, parser: argparse.ArgumentParser) -> None:
    paths = export_c(load_model(options.model), options.out, options.name, options.overwrite)
    print(f"Wrote {' and '.join(map(str, paths))}")

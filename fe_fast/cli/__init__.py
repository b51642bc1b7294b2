"""The `fe-fast` command. Each subcommand is a module with an `add_parser` function."""

import argparse
import gc
import warnings
from collections.abc import Sequence
from importlib.metadata import version

import torch

from . import adapt, demo, evaluate, export, info, predict, train
from .output import EXIT_ERROR, EXIT_INTERRUPTED, format_error, show_warning


def main(arguments: Sequence[str] | None = None) -> None:
    if arguments is None:
        # The process is the command. Collecting torch's objects, above all at exit, would take a fifth of a short run.
        gc.freeze()
    parser = argparse.ArgumentParser(prog="fe-fast", description="Fused function encoders over neural ODEs.")
    parser.add_argument("--version", action="version", version=version("fe-fast"))
    subparsers = parser.add_subparsers(dest="command", required=True)
    for subcommand in train, evaluate, adapt, predict, export, info, demo:
        subcommand.add_parser(subparsers)
    options = parser.parse_args(arguments)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = show_warning
            options.run(options, parser)
    except KeyboardInterrupt as interrupt:
        parser.exit(EXIT_INTERRUPTED, " ".join(["Interrupted.", *getattr(interrupt, "__notes__", ())]) + "\n")
    except (ValueError, OSError, ImportError, FloatingPointError, MemoryError, torch.OutOfMemoryError) as error:
        parser.exit(EXIT_ERROR, f"{parser.prog}: error: {format_error(error)}\n")

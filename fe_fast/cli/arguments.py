"""Argument types, and the options that several subcommands share."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path

import torch

FIGURE_SUFFIXES = (".png", ".svg", ".pdf")


def make_integer_parser(minimum: int) -> Callable[[str], int]:
    def parse_integer(text: str) -> int:
        if not text.isdecimal() or int(text) < minimum:
            raise argparse.ArgumentTypeError(f"must be an integer of at least {minimum}, got {text!r}")
        return int(text)

    return parse_integer


def make_number_parser(expected: str, is_valid: Callable[[float], bool]) -> Callable[[str], float]:
    def parse_number(text: str) -> float:
        try:
            if is_valid(float(text)):
                return float(text)
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"must be {expected}, got {text!r}")

    return parse_number


parse_count = make_integer_parser(1)
parse_finite = make_number_parser("a finite number", math.isfinite)
parse_positive = make_number_parser("a positive, finite number", lambda value: 0 < value < math.inf)
parse_limit = make_number_parser("a positive number or inf", lambda value: value > 0)
parse_fraction = make_number_parser("a number between 0 and 1", lambda value: 0 < value < 1)


def parse_path(text: str) -> Path:
    return Path(text).expanduser()


def parse_figure_path(text: str) -> Path:
    path = parse_path(text)
    if path.suffix.lower() not in FIGURE_SUFFIXES:
        raise argparse.ArgumentTypeError(f"must end in one of {', '.join(FIGURE_SUFFIXES)}, got {text!r}")
    return path


def parse_device(text: str) -> torch.device:
    try:
        device = torch.device(text)
        torch.ones(1, device=device).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:  # torch's builds differ in what they raise
        raise argparse.ArgumentTypeError(f"cannot use {text!r}: {str(error).splitlines()[0]}") from None
    return device


def add_device_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", type=parse_device, default="cpu", help="such as cuda or cuda:1 (default: cpu)")


def add_model_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=parse_path, metavar="MODEL", help="a model file")


def add_common_arguments(parser: argparse.ArgumentParser) -> None:
    add_device_argument(parser)
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    verbosity = parser.add_mutually_exclusive_group()
    verbosity.add_argument("--quiet", action="store_true", help="show no progress, and no reports on the logs")
    verbosity.add_argument("--verbose", action="store_true", help="list each log's dropouts and repaired rows")
    parser.add_argument("--overwrite", action="store_true", help="replace output files that exist")

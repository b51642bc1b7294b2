"""Results go to standard output and to files. Everything else goes to standard error."""

import argparse
import json
import os
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from ..evaluation.text import escape_text

EXIT_ERROR, EXIT_POOR_FIT, EXIT_INTERRUPTED = 1, 3, 130  # argparse exits with 2
# The reader's errors name its parameters where they give a remedy.
_PARAMETER_PATTERN = re.compile(r"\b(pass|with) (time_unit|time)=")


def check_outputs(outputs: Iterable[Path | None], overwrites: bool, inputs: Iterable[Path | None] = ()) -> None:
    """Raises before any work is done if an output cannot be written, or would replace a file unasked."""
    used_paths = {path.resolve() for path in inputs if path is not None}
    for path in outputs:
        if path is None:
            continue
        if path.resolve() in used_paths:
            raise ValueError(f"{path} is also an input or another output of this command; give another path")
        used_paths.add(path.resolve())
        if path.exists() and not path.is_file():
            raise ValueError(f"{path} is not a regular file; give the path of a file to write")
        if path.exists() and not overwrites:
            raise FileExistsError(f"{path} exists; pass --overwrite to replace it")
        ancestor = next(parent for parent in path.resolve().parents if parent.exists())
        if not ancestor.is_dir() or not os.access(ancestor, os.W_OK):
            raise PermissionError(f"cannot write {path}: {ancestor} is not a writable directory")


def format_error(error: Exception) -> str:
    """One line, with the error's notes."""
    message = "; ".join([str(error) or type(error).__name__, *getattr(error, "__notes__", ())])
    return escape_text(
        _PARAMETER_PATTERN.sub(lambda match: f"{match[1]} --{match[2].replace('_', '-')} ", message).strip()
    )


def print_status(options: argparse.Namespace, *lines: str) -> None:
    if not options.quiet:
        tqdm.write("\n".join(map(escape_text, lines)), file=sys.stderr)


def print_json(data: dict[str, Any]) -> None:
    print(json.dumps(data, allow_nan=False))


def show_warning(message: Warning | str, *args: Any, **kwargs: Any) -> None:
    """Has the signature of `warnings.showwarning`."""
    tqdm.write(f"fe-fast: warning: {escape_text(str(message))}", file=sys.stderr)

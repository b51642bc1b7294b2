"""Writes a model's C source to a directory."""

import os
import re
from pathlib import Path

from ..models.dynamics import Dynamics
from ..models.storage import FilePath, write_atomically
from .c_source import generate_sources

MAX_NAME_LENGTH = 64
# C and C++ reserve identifiers with a leading underscore or with two in a row.
_NAME_PATTERN = re.compile(r"[A-Za-z][A-Za-z0-9]*(_[A-Za-z0-9]+)*")
# C's standard headers, and those that common libraries include from them.
_SYSTEM_HEADERS = (
    "alloca assert complex ctype endian errno features fenv float inttypes iso646 limits locale math pthread sched "
    "setjmp signal stdalign stdarg stdatomic stdbit stdbool stdckdint stddef stdint stdio stdlib stdnoreturn string "
    "strings tgmath threads time uchar unistd wchar wctype"
)


def export_c(model: Dynamics, output_directory: FilePath, name: str = "plant", overwrite: bool = False) -> list[Path]:
    """Writes `{name}.h` and `{name}.c`, and returns their paths. They are C99, and need only libm.

    They define `{name}_step` and `{name}_linearize`, and the online estimator `{name}_update` unless the model is a
    `NeuralODE`. The header documents them.

    Args:
        name: The prefix of every public identifier.
        overwrite: Whether to replace existing files with other content. If not, they raise FileExistsError.
    """
    _validate_name(name)
    directory = Path(output_directory).expanduser()
    contents = {directory / file_name: text.encode() for file_name, text in generate_sources(model, name).items()}
    for path, content in contents.items():
        if path.is_dir():
            raise IsADirectoryError(f"{path} is a directory; choose another name or output directory")
        is_unchanged = path.is_file() and not path.is_symlink() and path.read_bytes() == content
        if os.path.lexists(path) and not is_unchanged and not overwrite:
            raise FileExistsError(f"{path} exists; to replace it, pass overwrite=True, or --overwrite to the command")
    directory.mkdir(parents=True, exist_ok=True)
    for path, content in contents.items():
        if path.is_symlink():  # its target may be outside the directory
            path.unlink()
        write_atomically(path, content)
    return list(contents)


def _validate_name(name: str) -> None:
    """The name is only ever a prefix, so keywords and libm's names are harmless."""
    if not isinstance(name, str):
        raise TypeError(f"name must be a string, got {name!r}")
    if len(name) > MAX_NAME_LENGTH or not _NAME_PATTERN.fullmatch(name):
        raise ValueError(
            f"name must be at most {MAX_NAME_LENGTH} ASCII letters and digits, which start with a letter and may be "
            f"separated by single underscores, got {name!r}"
        )
    if name.lower() in _SYSTEM_HEADERS.split():
        raise ValueError(f"name={name!r} would hide the system header <{name.lower()}.h>; choose another name")

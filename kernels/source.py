"""Identifies the kernels' source code, for caches of compiled kernels and of verdicts."""

import hashlib
from functools import cache
from pathlib import Path

from fe_fast import core


@cache
def get_source_hash() -> str:
    digest = hashlib.sha256()
    for directory in Path(__file__).parent, Path(core.__file__).parent:
        for path in sorted(directory.glob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()

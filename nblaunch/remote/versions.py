"""What two machines must have in common, since bytecode and our messages cross between them."""

from __future__ import annotations

import hashlib
import sys
from pathlib import Path


def versions() -> str:
    source = b"".join(path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py")))
    return (
        f"Python {sys.version_info.major}.{sys.version_info.minor}, nblaunch {hashlib.sha256(source).hexdigest()[:8]}"
    )

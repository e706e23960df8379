import ast
from pathlib import Path

import pytest

import nblaunch

pytestmark = pytest.mark.quick
ROOT = Path(nblaunch.__file__).parent
# From the top down. A module may import from its own layer and from those below.
LAYERS = [
    {"__init__", "__main__", "cli", "extension", "magic", "launcher", "doctor"},
    {"flags", "cell", "call", "launch", "kept_ranks", "mode"},
    *(
        {name}
        for name in (
            "view",
            "folds",
            "remote",
            "run",
            "node",
            "worker",
            "dividing",
            "training",
            "ranks",
            "shipping",
            "planning",
        )
    ),
    {"events", "channel", "errors", "modules", "phrases", "system"},
]
DEPTH = {name: depth for depth, layer in enumerate(LAYERS) for name in layer}


def test_imports_point_down():
    upward = []
    for path in ROOT.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "nblaunch":
                targets = node.module.split(".")[1:2] or [alias.name for alias in node.names]
                own = DEPTH[path.relative_to(ROOT).parts[0].removesuffix(".py")]
                upward += [(path.name, target) for target in targets if DEPTH[target] < own]
    assert not upward


def test_every_public_name_loads():
    assert all(callable(getattr(nblaunch, name)) for name in nblaunch.__all__)

"""Imports run down the layers of docs/architecture.md."""

import ast
from functools import cache

import pytest

from tests.support import tiny

SOURCE = tiny.ROOT / "src" / "hfgpt2"
# A package may import those of the rows below its own. Those in one row do not import each other.
LAYERS = [
    ["__init__", "__main__"],
    ["cli"],
    ["api"],
    ["commands", "messages"],
    ["training", "diagnosis"],
    ["inference", "planning", "publishing", "reports"],
    ["tasks"],
    ["models", "data"],
    ["parallel", "kernels"],
    ["storage"],
    ["settings"],
    ["parallel.launcher"],
    ["compat"],
    ["errors", "notes", "wording", "_moved", "__version__"],
]
ROWS = {package: row for row, packages in enumerate(LAYERS) for package in packages}


@cache
def imports():
    """Each module beside each name that it imports, also inside a function."""
    found = []
    for path in SOURCE.rglob("*.py"):
        module = ".".join(path.relative_to(SOURCE).with_suffix("").parts)
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                found += [(module, alias.name) for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{module} has a relative import"
                found += [(module, f"{node.module}.{alias.name}") for alias in node.names]
    return found


def package_of(name):
    return max((known for known in ROWS if f"{name}.".startswith(f"{known}.")), key=len)


def test_imports_run_down():
    ours = [
        (m, name.removeprefix("hfgpt2.")) for m, name in imports() if name.startswith("hfgpt2.")
    ]
    crossing = [(m, name) for m, name in ours if package_of(m) != package_of(name)]
    assert crossing
    assert not [(m, name) for m, name in crossing if ROWS[package_of(m)] >= ROWS[package_of(name)]]


@pytest.mark.parametrize(("package", "library"), [("settings", "deepspeed"), ("", "unittest")])
def test_a_package_does_without_a_library(package, library):
    inside = [(module, name) for module, name in imports() if module.startswith(package)]
    assert inside
    assert not [module for module, name in inside if name.partition(".")[0] == library]

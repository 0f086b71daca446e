import ast
import importlib.util
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent

# A module may import from its own layer and from those before it.
LAYERS = [
    ["backends", "_version"],
    ["_base"],
    ["_tables", "nn"],
    ["_outputs"],
    ["_graphs"],
    ["_files"],
    ["_inference", "_factor_graphs"],
    ["_posterior"],
    ["_head"],
    ["_estimators", "_crf"],
    ["_selfcheck", "_compiling", "_loading", "plot"],
    ["__init__", "__main__"],
]
SOURCES = sorted(ROOT.glob("lightnson/**/*.py"))


def python(code):
    return subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)


def imports(path, package):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{base}.{alias.name}" for alias in node.names)


def layer(module):
    name = module.removeprefix("lightnson.") + "."
    return next(i for i, parts in enumerate(LAYERS) for p in parts if name.startswith(p + "."))


def test_imports_run_one_way():
    for path in SOURCES:
        parts = path.relative_to(ROOT).with_suffix("").parts
        for name in imports(path, ".".join(parts[:-1])):
            if name.startswith("lightnson."):
                assert layer(name) <= layer(".".join(parts)), f"{path} imports {name}"


def test_the_top_level_has_a_link_to_the_backends():
    link = ROOT / "backends"
    if not link.is_symlink():
        pytest.skip("this is an sdist, or a clone without links")
    assert link.resolve() == (ROOT / "lightnson/backends").resolve()


def test_few_modules_lie_loose():
    assert len(list(ROOT.glob("lightnson/*.py"))) <= 8


def test_no_two_classes_share_a_name():
    nodes = (node for path in SOURCES for node in ast.walk(ast.parse(path.read_bytes())))
    counts = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in counts.items() if count > 1] == []


def test_oracles_import_nothing_from_the_library():
    for path in ROOT / "tests/oracles.py", ROOT / "tests/discrete_oracles.py":
        assert {name.split(".")[0] for name in imports(path, "")} == {"itertools", "numpy", "scipy"}


def test_importing_loads_nothing_heavy():
    loaded = python("import sys, lightnson; print(*sys.modules)").stdout.split()
    assert "lightnson" in loaded
    heavy = {"numba", "scipy", "sklearn", "pandas", "polars", "tqdm", "cupy", "matplotlib"}
    assert not {*heavy, "narwhals", "pyarrow"} & set(loaded)


def test_the_command_lists_the_backends():
    report = python("import runpy; runpy.run_module('lightnson', run_name='__main__')").stdout
    assert "backend 'cpu': usable" in report

import ast
import importlib.util
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent

# A module may import from its own layer and from those below it.
LAYERS = [
    ["backends", "_version", "_limits", "_records"],
    ["_checks", "_progress", "_sklearn", "_archive"],
    ["_columns", "_graph", "_encoder", "_optimizer", "_features"],
    ["_recipe"],
    ["_mixture", "_structure", "_member", "_discrete"],
    ["_model"],
    ["_posterior", "_storage"],
    ["_training", "_saving"],
    ["_estimator", "_crf"],
    ["_selfcheck", "_loading", "plot"],
    ["__init__", "__main__"],
]


def python(code):
    return subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)


def imports(path, package):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{base}.{alias.name}" for alias in node.names)


def test_imports_run_one_way():
    level = {name: i for i, layer in enumerate(LAYERS) for name in layer}
    for path in [*ROOT.glob("backends/**/*.py"), *ROOT.glob("lightnson/**/*.py")]:
        parts = path.relative_to(ROOT).with_suffix("").parts
        parts = parts if parts[0] == "lightnson" else ("lightnson", *parts)
        for name in imports(path, ".".join(parts[:-1])):
            if name.startswith("lightnson."):
                assert level[name.split(".")[1]] <= level[parts[1]], f"{path} imports {name}"


def test_oracles_import_nothing_from_the_library():
    for path in ROOT / "tests/oracles.py", ROOT / "tests/discrete_oracles.py":
        assert {name.split(".")[0] for name in imports(path, "")} == {"itertools", "numpy", "scipy"}


def test_importing_loads_nothing_heavy():
    loaded = python("import sys, lightnson; print(*sys.modules)").stdout.split()
    assert "lightnson" in loaded
    heavy = {"numba", "scipy", "sklearn", "pandas", "polars", "tqdm", "cupy", "matplotlib"}
    assert not heavy & set(loaded)


def test_the_backends_refuse_another_name():
    assert "import this package as 'lightnson.backends'" in python("import backends").stderr


def test_the_command_lists_the_backends():
    report = python("import runpy; runpy.run_module('lightnson', run_name='__main__')").stdout
    assert "backend 'cpu': usable" in report

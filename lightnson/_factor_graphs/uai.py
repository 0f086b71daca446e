"""The UAI competition's text formats for models and evidence."""

import decimal
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

from lightnson._base.checks import instance
from lightnson._base.limits import TEXT, refuse_bytes
from lightnson._files.archive import FilePath, replacing

from .graph import FactorGraph
from .words import MOST_SCOPE, WIDE, Words

_FLOAT_ENERGY = 700  # up to this size, exp(-energy) is a float with all its digits
_MOST_ENERGY = 1e15  # a larger one would need a longer exponent than is read back
_BYTES_PER_NUMBER = 24  # in a file that is written, about
_COMMENT = re.compile(r"^[ \t]*c.*", re.MULTILINE | re.IGNORECASE)


def _words(path: FilePath) -> Words:
    refuse_bytes(f"reading {os.fspath(path)!r}", os.path.getsize(path), TEXT)
    text = Path(path).read_text(encoding="utf-8-sig", errors="replace")
    # A comment's line stays, so errors name the right one.
    return Words(path, _COMMENT.sub("", text), re.compile(r"\S+"))


def read_uai(path: FilePath) -> FactorGraph:
    """Read a MARKOV or BAYES model. Each potential ψ becomes the energy -log ψ.

    Here and in evidence, a line that starts with "c" is a comment.
    """
    words = _words(path)
    (kind,) = words.take(1, "its type")
    if kind.upper() not in ("MARKOV", "BAYES"):
        raise words.error(
            f"a UAI model is UTF-8 text that begins with MARKOV or BAYES, not {kind[:20]!r}"
        )
    n_variables = words.integer("the number of variables")
    sizes = words.integers(n_variables, "the numbers of states")
    try:
        graph = FactorGraph(sizes)
    except ValueError as error:
        raise words.error(str(error)) from None
    scopes = []
    for i in range(words.integer("the number of factors")):
        what = f"the scope of factor {i}"
        scope = words.integers(words.integer(what), what)
        in_range = all(v < n_variables for v in scope)
        distinct = len(set(scope)) == len(scope)
        if not (in_range and distinct and len(scope) <= MOST_SCOPE):
            raise words.error(
                f"{what} must be up to {MOST_SCOPE} different variables below {n_variables}"
            )
        scopes.append(scope)
    for i, scope in enumerate(scopes):
        what = f"the table of factor {i}"
        shape = [sizes[v] for v in scope]
        count = words.integer(what)
        if count != math.prod(shape):
            raise words.error(
                f"{what} declares {count} entries, but its scope has {math.prod(shape)}"
            )
        graph.add_factor(scope, words.energies(count, what).reshape(shape))
    words.finish()
    return graph


def read_uai_evidence(path: FilePath) -> dict[int, int]:
    """Read evidence as ``{variable: state}``. A leading count of one sample may be there or not."""
    words = _words(path)
    if not words.left:
        return {}
    # The count of variables and their pairs make an odd number of words.
    has_sample_count = words.left % 2 == 0
    if has_sample_count and words.integer("the number of samples") != 1:
        raise words.error("the file is cut short, or holds several samples; one can be read")
    n_given = words.integer("the number of variables")
    values = words.integers(2 * n_given, "the evidence")
    evidence: dict[int, int] = {}
    for i, (variable, state) in enumerate(zip(values[::2], values[1::2], strict=True)):
        if evidence.setdefault(variable, state) != state:
            raise words.error(f"variable {variable} is given two states", len(values) - 2 * i)
    words.finish()
    return evidence


def _potential(energy: float) -> str:
    """Return the text of exp(-energy)."""
    if abs(energy) < _FLOAT_ENERGY or energy == math.inf:
        return repr(math.exp(-energy))
    if abs(energy) > _MOST_ENERGY:
        raise ValueError(f"a UAI file cannot hold the energy {energy:g}; use inf to forbid")
    return f"{decimal.Decimal(-energy).exp(WIDE):e}"


def _lines(graph: FactorGraph) -> Iterator[str]:
    compiled = graph._compiled()
    sizes = graph.n_states.tolist()
    yield from ("MARKOV", str(len(sizes)), " ".join(map(str, sizes)), str(graph.n_factors))
    for block in compiled.blocks:
        yield from (" ".join(map(str, [len(scope), *scope])) for scope in block.scopes.tolist())
    for table in map(compiled.table, range(graph.n_factors)):
        yield f"\n{table.size}\n{' '.join(map(_potential, table.ravel().tolist()))}"


def write_uai(graph: FactorGraph, path: FilePath) -> None:
    """Write a MARKOV model, with every factor as a table. If that fails, an older file stays."""
    instance("graph", graph, FactorGraph)
    cells = sum(len(block.scopes) * (math.prod(block.shape) + 2) for block in graph._blocks)
    refuse_bytes("the file", _BYTES_PER_NUMBER * cells, TEXT)
    with replacing(path) as file:
        file.writelines(f"{line}\n".encode() for line in _lines(graph))

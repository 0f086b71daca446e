"""The UAI competition's text formats for models and evidence."""

import decimal
import itertools
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from lightnson._base.checks import instance
from lightnson._base.limits import TEXT, refuse_bytes
from lightnson._files.archive import FilePath, replacing
from lightnson.backends.arrays import Array

from .graph import FactorGraph

# Potentials beyond the range of floats pass through decimals, so no energy is lost or forbidden.
_WIDE = decimal.Context(prec=18, Emax=decimal.MAX_EMAX, Emin=decimal.MIN_EMIN)
_FLOAT_ENERGY = 700  # up to this size, exp(-energy) is a float with all its digits
_FLOAT_POTENTIALS = 1e-300, 1e300  # likewise, the range that is read as a float
_MOST_ENERGY = 1e15  # a larger one would need a longer exponent than `_NUMBER` accepts
_MOST_DIGITS = 18  # of a whole number, so that it fits int64
_MOST_SCOPE = 32  # variables of a factor, each of which is an axis of an array
_BYTES_PER_NUMBER = 24  # in a file that is written, about
# A number of at least 0. A minus sign is allowed only before a zero.
_NUMBER = re.compile(r"(\+?|-(?=[0.]+$))(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,15})?", re.ASCII)
_COMMENT = re.compile(r"^[ \t]*c.*", re.MULTILINE | re.IGNORECASE)


def _energy(word: str) -> float:
    """Return -log ψ for the text of a potential ψ."""
    low, high = _FLOAT_POTENTIALS
    potential = float(word)
    if low < potential < high:
        return -math.log(potential)
    return -float(_WIDE.create_decimal(word).ln(_WIDE))


class _Words:
    """A file's words, read from the front."""

    def __init__(self, path: FilePath) -> None:
        self._path = os.fspath(path)
        refuse_bytes(f"reading {self._path!r}", os.path.getsize(path), TEXT)
        text = Path(path).read_text(encoding="utf-8-sig", errors="replace")
        self._text = _COMMENT.sub("", text)  # its line stays, so errors name the right one
        self._words = self._text.split()
        self._next = 0

    @property
    def left(self) -> int:
        return len(self._words) - self._next

    def error(self, problem: str, back: int = 1) -> ValueError:
        """Return an error that names the line of an earlier word. `back=1` is the last one read."""
        index = max(self._next - back, 0)
        from_there = itertools.islice(re.finditer(r"\S+", self._text), index, None)
        word = next(from_there, None)
        line = 1 + self._text.count("\n", 0, word.start() if word else 0)
        return ValueError(f"cannot read {self._path!r}, line {line}: {problem}")

    def take(self, count: int, what: str) -> list[str]:
        """Read so many words. `what` names them in an error."""
        if count > self.left:
            raise self.error(f"the file ends before {what}: {self.left} of {count} values follow")
        self._next += count
        return self._words[self._next - count : self._next]

    def integers(self, count: int, what: str) -> list[int]:
        words = self.take(count, what)
        for i, word in enumerate(words):
            if not (word.isascii() and word.isdigit() and len(word) <= _MOST_DIGITS):
                raise self.error(
                    f"expected a whole number for {what}, not {word[:20]!r}", count - i
                )
        return [int(word) for word in words]

    def integer(self, what: str) -> int:
        return self.integers(1, what)[0]

    def energies(self, count: int, what: str) -> Array:
        """Read so many potentials ψ, and return -log ψ."""
        words = self.take(count, what)
        result = np.empty(count)
        for i, word in enumerate(words):
            if not _NUMBER.fullmatch(word):
                problem = f"expected a number of at least 0 in {what}, not {word[:20]!r}"
                raise self.error(problem, count - i)
            result[i] = _energy(word)
        return result

    def finish(self) -> None:
        if self.left:
            raise self.error(f"{self.left} values follow where the file should end", back=0)


def read_uai(path: FilePath) -> FactorGraph:
    """Read a MARKOV or BAYES model. Each potential ψ becomes the energy -log ψ.

    Here and in evidence, a line that starts with "c" is a comment.
    """
    words = _Words(path)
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
        if not (in_range and distinct and len(scope) <= _MOST_SCOPE):
            raise words.error(
                f"{what} must be up to {_MOST_SCOPE} different variables below {n_variables}"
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
    words = _Words(path)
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
    return f"{decimal.Decimal(-energy).exp(_WIDE):e}"


def _lines(graph: FactorGraph) -> Iterator[str]:
    compiled = graph._compiled()
    sizes = graph.n_states.tolist()
    yield from ("MARKOV", str(len(sizes)), " ".join(map(str, sizes)), str(graph.n_factors))
    for block in compiled.blocks:
        yield from (" ".join(map(str, [len(scope), *scope])) for scope in block.scopes.tolist())
    for table in compiled.tables():
        yield f"\n{table.size}\n{' '.join(map(_potential, table.ravel().tolist()))}"


def write_uai(graph: FactorGraph, path: FilePath) -> None:
    """Write a MARKOV model, with every factor as a table. If that fails, an older file stays."""
    instance("graph", graph, FactorGraph)
    cells = sum(len(block.scopes) * (math.prod(block.shape) + 2) for block in graph._blocks)
    refuse_bytes("the file", _BYTES_PER_NUMBER * cells, TEXT)
    with replacing(path) as file:
        file.writelines(f"{line}\n".encode() for line in _lines(graph))

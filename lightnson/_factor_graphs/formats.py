"""Models in text files: the UAI competition's, and BIF as bnlearn and pgmpy write it."""

import decimal
import gzip
import io
import itertools
import math
import os
import re
import zlib
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import numpy as np

from lightnson._base.checks import instance, listed
from lightnson._base.limits import TEXT, refuse_bytes
from lightnson._files.archive import FilePath, replacing
from lightnson.backends.arrays import Array

from .graph import FactorGraph

_MOST_SCOPE = 32  # variables of a factor, each of which is an axis of an array
# Potentials beyond the range of floats pass through decimals, so no energy is lost or forbidden.
_WIDE = decimal.Context(prec=18, Emax=decimal.MAX_EMAX, Emin=decimal.MIN_EMIN)
_FLOAT_POTENTIALS = 1e-300, 1e300  # the range that is read as a float
_MOST_DIGITS = 18  # of a whole number, so that it fits int64
# A number of at least 0. A minus sign is allowed only before a zero.
_NUMBER = re.compile(r"(\+?|-(?=[0.]+$))(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,15})?", re.ASCII)

_FLOAT_ENERGY = 700  # up to this size, exp(-energy) is a float with all its digits
_MOST_ENERGY = 1e15  # a larger one would need a longer exponent than is read back
_BYTES_PER_NUMBER = 24  # in a file that is written, about
_UAI_COMMENT = re.compile(r"^[ \t]*c.*", re.MULTILINE | re.IGNORECASE)

_BIF_MARKS = "{}()[];|"
_BIF_WORD = re.compile(r'"[^"\n]*"|[{}()\[\];|]|[^\s{}()\[\];|,]+')
_BIF_COMMENT = re.compile(
    r'"[^"\n]*"|(?<![^\s;{}()\[\],|\d])(//[^\n]*|/\*.*?(?:\*/|\Z))', re.DOTALL
)
_SUM_TOLERANCE = 0.0501  # files round their probabilities, some to two digits
_MOST_CELLS = TEXT / 8  # in all tables; a `default` row could else make a small file huge


def _energy(word: str) -> float:
    """Return -log ψ for the text of a potential ψ."""
    low, high = _FLOAT_POTENTIALS
    potential = float(word)
    if low < potential < high:
        return -math.log(potential)
    return -float(_WIDE.create_decimal(word).ln(_WIDE))


class Words:
    """A file's words, read from the front, with errors that name their line."""

    def __init__(self, path: FilePath, text: str, word: re.Pattern[str]) -> None:
        self._path = os.fspath(path)
        self._text = text
        self._word = word
        self._words = word.findall(text)
        self._next = 0

    @property
    def left(self) -> int:
        """The number of words that are yet to be read."""
        return len(self._words) - self._next

    def error(self, problem: str, back: int = 1) -> ValueError:
        """Return an error that names the line of an earlier word. `back=1` is the last one read."""
        index = max(self._next - back, 0)
        from_there = itertools.islice(self._word.finditer(self._text), index, None)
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
        """Read so many whole numbers."""
        words = self.take(count, what)
        for i, word in enumerate(words):
            if not (word.isascii() and word.isdigit() and len(word) <= _MOST_DIGITS):
                raise self.error(
                    f"expected a whole number for {what}, not {word[:20]!r}", count - i
                )
        return [int(word) for word in words]

    def integer(self, what: str) -> int:
        """Read one whole number."""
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
        """Raise if any word is left."""
        if self.left:
            raise self.error(f"{self.left} values follow where the file should end", back=0)


def _uai_words(path: FilePath) -> Words:
    refuse_bytes(f"reading {os.fspath(path)!r}", os.path.getsize(path), TEXT)
    text = Path(path).read_text(encoding="utf-8-sig", errors="replace")
    # A comment's line stays, so errors name the right one.
    return Words(path, _UAI_COMMENT.sub("", text), re.compile(r"\S+"))


def read_uai(path: FilePath) -> FactorGraph:
    """Read a MARKOV or BAYES model. Each potential ψ becomes the energy -log ψ.

    Here and in evidence, a line that starts with "c" is a comment.
    """
    words = _uai_words(path)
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
    words = _uai_words(path)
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


def _uai_lines(graph: FactorGraph) -> Iterator[str]:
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
        file.writelines(f"{line}\n".encode() for line in _uai_lines(graph))


def _bif_text(path: FilePath) -> str:
    """Return the file's text, with only the line ends of its comments."""
    name = os.fspath(path)
    refuse_bytes(f"reading {name!r}", os.path.getsize(path), TEXT)
    try:
        opener = gzip.open if name.lower().endswith(".gz") else open
        with opener(path, "rb") as file:
            pieces = iter(lambda: file.read(1 << 20), b"")
            data = bytearray()
            for piece in pieces:
                data += piece
                refuse_bytes(f"unpacking {name!r}", len(data), TEXT)
        text = io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()
    except (gzip.BadGzipFile, EOFError, zlib.error, UnicodeDecodeError) as error:
        raise ValueError(
            f"cannot read {name!r}: it must be UTF-8 text, gzipped if named .gz ({error})"
        ) from None
    return _BIF_COMMENT.sub(lambda m: " " + "\n" * m[0].count("\n") if m[1] else m[0], text)


class _BifReader:
    """Reads the blocks of one file."""

    def __init__(self, path: FilePath) -> None:
        self.words = Words(path, _bif_text(path), _BIF_WORD)
        self.states: dict[str, list[str]] = {}
        self.tables: dict[str, tuple[list[str], Array]] = {}  # parents, and energies
        self._cells = 0

    def _expect(self, *options: str) -> str:
        wanted = " or ".join(map(repr, options))
        (word,) = self.words.take(1, wanted)
        if word.lower() not in options:
            raise self.words.error(f"expected {wanted}, not {word[:20]!r}")
        return word.lower()

    def _names(self, end: str) -> list[str]:
        """Read names up to a mark."""
        names = []
        while (word := self.words.take(1, repr(end))[0]) != end:
            if word not in _BIF_MARKS:
                names.append(word.strip('"'))
            elif (word, end) != ("|", ")"):
                raise self.words.error(f"expected a name or {end!r}, not {word!r}")
        return names

    def _statements(self, *options: str) -> Iterator[str]:
        """Yield the first word of each statement up to the block's end. Properties are skipped."""
        while (word := self._expect(*options, "property", "}")) != "}":
            if word == "property":
                while self.words.take(1, "';'") != [";"]:
                    pass
            else:
                yield word

    def _variable(self) -> None:
        name = " ".join(self._names("{"))
        states: list[str] = []
        for _ in self._statements("type"):
            self._expect("discrete")
            self._expect("[")
            count = self.words.integer(f"the number of states of {name!r}")
            self._expect("]")
            self._expect("{")
            states = self._names("}")
            if not count == len(states) == len(set(states)):
                raise self.words.error(
                    f"{name!r} must list {count} different states, with quotes round any that have "
                    f"a space; not {listed(states)}"
                )
            self._expect(";")
        if not states or name in self.states:
            raise self.words.error(f"{name!r} must be declared once, with its states")
        self.states[name] = states

    def _row(self, parents: list[str]) -> tuple[int, ...]:
        given = self._names(")")
        pairs = list(zip(parents, given, strict=False))
        if len(given) != len(parents) or any(s not in self.states[p] for p, s in pairs):
            raise self.words.error(f"({listed(given)}) are no states of {listed(parents)}")
        return tuple(self.states[parent].index(state) for parent, state in pairs)

    def _probability(self) -> None:
        self._expect("(")
        names = self._names(")")
        if unknown := [name for name in names if name not in self.states]:
            raise self.words.error(f"{unknown[0]!r} has not been declared")
        if not 0 < len(set(names)) == len(names) <= _MOST_SCOPE or names[0] in self.tables:
            raise self.words.error(
                f"a variable has one probability, given up to {_MOST_SCOPE - 1} different parents"
            )
        child, *parents = names
        shape = [len(self.states[name]) for name in (*parents, child)]
        self._cells += math.prod(shape)
        if self._cells > _MOST_CELLS:
            raise self.words.error(f"its tables have more than {_MOST_CELLS:,.0f} cells")
        what = f"the probabilities of {child!r}"
        table = np.full(shape, np.nan)
        default = np.full(shape[-1], np.nan)
        self._expect("{")
        for word in self._statements("(", "table", "default"):
            if word == "(":
                row = self._row(parents)
                if not np.isnan(table[row][0]):
                    raise self.words.error(f"{what} have this row twice")
                table[row] = self.words.energies(shape[-1], what)
            elif word == "table":  # in which the child's state changes most slowly
                if not np.isnan(table).all():
                    raise self.words.error(f"{what} are given twice")
                table = (
                    self.words.energies(table.size, what).reshape(shape[-1], -1).T.reshape(shape)
                )
            else:
                default = self.words.energies(shape[-1], what)
            self._expect(";")
        table = np.where(np.isnan(table), default, table)
        with np.errstate(over="ignore"):
            sums = np.exp(-table).sum(axis=-1)
        for cell in np.argwhere(~(np.abs(sums - 1) <= _SUM_TOLERANCE)):
            given = listed(
                [self.states[parent][i] for parent, i in zip(parents, cell, strict=True)]
            )
            total = sums[tuple(cell)]
            problem = "are missing" if np.isnan(total) else f"add up to {total:g}"
            raise self.words.error(f"{what} {f'given {given} ' if given else ''}{problem}")
        self.tables[child] = parents, table

    def read(self) -> None:
        """Read all the blocks, and check that they make a network."""
        while self.words.left or not self.states:
            word = self._expect("network", "variable", "probability")
            if word == "network":
                self._names("{")
                list(self._statements())
            elif word == "variable":
                self._variable()
            else:
                self._probability()
        if absent := [name for name in self.states if name not in self.tables]:
            raise self.words.error(f"the file ends with no probability for {listed(absent)}")
        try:
            TopologicalSorter({name: table[0] for name, table in self.tables.items()}).prepare()
        except CycleError as error:
            raise self.words.error(f"the network has the cycle {listed(error.args[1])}") from None


def read_bif(path: FilePath) -> FactorGraph:
    """Read a Bayesian network with the names of its variables and states. It may end in .gz.

    Factor v is variable v's table, over its parents and then itself, with energies -log p.
    """
    reader = _BifReader(path)
    reader.read()
    states = list(reader.states.values())
    graph = FactorGraph(
        list(map(len, states)), variable_names=list(reader.states), state_names=states
    )
    index = {name: v for v, name in enumerate(reader.states)}
    for name in reader.states:
        parents, energies = reader.tables[name]
        graph.add_factor([index[each] for each in (*parents, name)], energies)
    return graph

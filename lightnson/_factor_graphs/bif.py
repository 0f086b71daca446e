"""Bayesian networks in the Bayesian Interchange Format, as bnlearn and pgmpy write it."""

import gzip
import io
import math
import os
import re
import zlib
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter

import numpy as np

from lightnson._base.checks import listed
from lightnson._base.limits import TEXT, refuse_bytes
from lightnson._files.archive import FilePath
from lightnson.backends.arrays import Array

from .graph import FactorGraph
from .words import MOST_SCOPE, Words

_MARKS = "{}()[];|"
_WORD = re.compile(r'"[^"\n]*"|[{}()\[\];|]|[^\s{}()\[\];|,]+')
_COMMENT = re.compile(r'"[^"\n]*"|(?<![^\s;{}()\[\],|\d])(//[^\n]*|/\*.*?(?:\*/|\Z))', re.DOTALL)
_SUM_TOLERANCE = 0.0501  # files round their probabilities, some to two digits
_MOST_CELLS = TEXT / 8  # in all tables; a `default` row could else make a small file huge


def _text(path: FilePath) -> str:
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
    return _COMMENT.sub(lambda m: " " + "\n" * m[0].count("\n") if m[1] else m[0], text)


class _Reader:
    """Reads the blocks of one file."""

    def __init__(self, path: FilePath) -> None:
        self.words = Words(path, _text(path), _WORD)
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
            if word not in _MARKS:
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
        if not 0 < len(set(names)) == len(names) <= MOST_SCOPE or names[0] in self.tables:
            raise self.words.error(
                f"a variable has one probability, given up to {MOST_SCOPE - 1} different parents"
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
    reader = _Reader(path)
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

"""Bayesian networks in BIF files.

Writers put names into them as they are, with any spaces, commas and brackets. So a list of names
is first taken whole, up to the marks that end it. It is then split in the first of a few ways that
gives what is expected there: the declared number of states, or names that are known.
"""

import math
import re
from collections.abc import Callable, Iterator
from graphlib import CycleError, TopologicalSorter

import numpy as np

from lightnson._base.checks import listed
from lightnson._base.limits import TEXT
from lightnson._files.archive import FilePath
from lightnson.backends.arrays import Array

from .graph import FactorGraph
from .text_files import MOST_SCOPE, SUM_TOLERANCE, Cursor, off_one, read_text

_MOST_CELLS = TEXT / 8  # in all tables; a `default` row could else make a small file huge
_QUOTED = r'"[^"\n]*"'
# Straight after a letter, slashes may belong to a name or a path, as in file:///a/*.csv. There a
# comment must look like one: it has a space, or it holds none of the marks that end a name.
_COMMENT = re.compile(
    rf"""{_QUOTED} | (
        (?<![^\s;{{}}()\[\],|"\d]) (?: //[^\n]* | /\*.*?(?:\*/|\Z) )
        | //(?=[\s"])[^\n]* | (?<![:/])//[^\n/,;{{}}()]*+(?=\n) | /\*(?:[^\n;{{}}/]|/(?!\*))*?\*/
    )""",
    re.DOTALL | re.VERBOSE,
)
_WORD = re.compile(rf"[\s,]*+({_QUOTED}|[{{}}()\[\];|]|[^\s{{}}()\[\];|,]*)")
_END_OF_NAME = re.compile(r"\{(?=\s*+(?:type|property|\}))", re.IGNORECASE)
_END_OF_STATES = re.compile(r"\}\s*+;")
_END_OF_FAMILY = re.compile(r"\)\s*+\{")
_END_OF_ROW = re.compile(r"\)(?=\s*+(?:[-+.]*+\d|nan)[^\s,;()]*+[\s,;]|[\s,]*+[-+.\d][^();]*+;)")
_FAMILY = re.compile(rf'((?:{_QUOTED}|[^|"])*+)\|(.*)', re.DOTALL)
_PIECE = re.compile(rf"{_QUOTED}|,\s*|\s+|[^\s,]")


def _name(text: str) -> str:
    return text.strip()[1:-1] if re.fullmatch(_QUOTED, text.strip()) else " ".join(text.split())


def _splits(text: str) -> Iterator[list[str]]:
    """Yield the ways to read a list: by commas outside brackets, before a space, or anywhere."""
    pieces = _PIECE.findall(text)
    ways: tuple[Callable[[str, int], bool], ...] = (
        lambda piece, depth: piece[0] == "," and not depth,
        lambda piece, depth: piece[0] == "," and len(piece) > 1 and not depth,
        lambda piece, depth: piece[0] == "," and len(piece) > 1,
        lambda piece, depth: piece[0] == ",",
        lambda piece, depth: piece[0] == "," or piece.isspace(),
    )
    for separates in ways:
        parts: list[list[str]] = [[]]
        depth = 0
        for piece in pieces:
            depth = max(depth + (piece in ("(", "[")) - (piece in (")", "]")), 0)
            if separates(piece, depth):
                parts.append([])
            else:
                parts[-1].append(piece)
        yield [_name(name) for name in map("".join, parts) if name.strip()]


class _Reader:
    """Reads the blocks of one file."""

    def __init__(self, path: FilePath) -> None:
        # A comment's line ends stay, so errors name the right line.
        text = _COMMENT.sub(
            lambda m: " " + "\n" * m[0].count("\n") if m[1] else m[0], read_text(path)
        )
        self.text = Cursor(path, text, _WORD)
        self.states: dict[str, dict[str, int]] = {}
        self.tables: dict[str, tuple[list[str], Array]] = {}  # parents, and energies
        self._cells = 0

    def _expect(self, *options: str) -> str:
        wanted = " or ".join(map(repr, options))
        word = self.text.word(wanted)
        if word.lower() not in options:
            raise self.text.error(f"expected {wanted}, not {word[:20]!r}")
        return word.lower()

    def _statements(self, *options: str) -> Iterator[str]:
        """Yield the first word of each statement up to the block's end. Properties are skipped."""
        while (word := self._expect(*options, "property", "}")) != "}":
            if word == "property":
                while self.text.word("';'") != ";":
                    pass
            else:
                yield word

    def _variable(self) -> None:
        name = _name(self.text.up_to(_END_OF_NAME, "a variable's '{ type'"))
        states: list[str] = []
        for _ in self._statements("type"):
            self._expect("discrete")
            self._expect("[")
            count = self.text.integer(f"the number of states of {name[:40]!r}")
            self._expect("]")
            self._expect("{")
            found = self.text.up_to(_END_OF_STATES, "the '};' after the states")
            states = next((s for s in _splits(found) if count == len(s) == len(set(s))), [])
            if not states:
                raise self.text.error(
                    f"{name[:40]!r} must list {count} different states, not {found.strip()[:80]!r}"
                )
        if not states or name in self.states:
            raise self.text.error(f"{name[:40]!r} must be declared once, with its states")
        self.states[name] = {state: i for i, state in enumerate(states)}

    def _family(self) -> list[str]:
        """Read a child and its parents."""
        self._expect("(")
        found = self.text.up_to(_END_OF_FAMILY, "the ') {' after a probability's variables")
        parts = [match.groups()] if (match := _FAMILY.fullmatch(found)) else []
        parts.append(found.partition(" | ")[::2])  # where a name has a bar of its own
        readings = [
            [_name(child.rstrip(", ")), *names]
            for child, given in parts
            for names in _splits(given)
        ]
        readings += _splits(found)
        for names in [[_name(found)], *readings]:
            if names and self.states.keys() >= {*names}:
                return names
        unknown = next(name for name in readings[0] if name not in self.states)
        raise self.text.error(f"{unknown[:40]!r} has not been declared")

    def _row(self, parents: list[str]) -> tuple[int, ...]:
        """Read a state of each parent."""
        found = self.text.up_to(_END_OF_ROW, "the end of a row of probabilities")
        for names in _splits(found):
            pairs = list(zip(parents, names, strict=False))
            if len(names) == len(parents) and all(s in self.states[p] for p, s in pairs):
                return tuple(self.states[parent][state] for parent, state in pairs)
        raise self.text.error(f"({found.strip()[:80]}) are no states of {listed(parents)}")

    def _table(self, parents: list[str], shape: list[int], what: str) -> Array:
        """Read energies, with NaN for the rows that are missing."""
        table = np.full(shape, np.nan)
        default = np.full(shape[-1], np.nan)
        is_begun = False
        for word in self._statements("(", "table", "default"):
            if word == "(":
                row = self._row(parents)
                if not np.isnan(table[row][0]):
                    raise self.text.error(f"{what} have this row twice")
                table[row] = self.text.energies(shape[-1], what)
            elif word == "table":  # in which the child's state changes most slowly
                if is_begun:
                    raise self.text.error(f"{what} are given twice")
                table = self.text.energies(table.size, what).reshape(shape[-1], -1).T.reshape(shape)
            else:
                default = self.text.energies(shape[-1], what)
            is_begun |= word != "default"
            self._expect(";")
        return np.where(np.isnan(table), default, table)

    def _probability(self) -> None:
        child, *parents = names = self._family()
        if not len(set(names)) == len(names) <= MOST_SCOPE or child in self.tables:
            raise self.text.error(
                f"a variable has one probability, given up to {MOST_SCOPE - 1} different parents"
            )
        shape = [len(self.states[name]) for name in (*parents, child)]
        self._cells += math.prod(shape)
        if self._cells > _MOST_CELLS:
            raise self.text.error(f"its tables have more than {_MOST_CELLS:,.0f} cells")
        what = f"the probabilities of {child!r}"
        table = self._table(parents, shape, what)
        if not (is_sound := off_one(table) <= SUM_TOLERANCE).all():
            row = np.unravel_index(is_sound.argmin(), is_sound.shape)
            given = listed([[*self.states[p]][i] for p, i in zip(parents, row, strict=True)])
            with np.errstate(over="ignore"):
                total = np.exp(-table[row]).sum()
            problem = "are missing" if np.isnan(total) else f"add up to {total:g}"
            raise self.text.error(f"{what} {f'given {given} ' if given else ''}{problem}")
        self.tables[child] = parents, table

    def read(self) -> None:
        """Read all the blocks, and check that they make a network."""
        while not (self.text.is_at_end and self.states):
            word = self._expect("network", "variable", "probability")
            if word == "network":
                self.text.up_to(_END_OF_NAME, "the network's '{'")
                list(self._statements())
            elif word == "variable":
                self._variable()
            else:
                self._probability()
        if absent := [name for name in self.states if name not in self.tables]:
            raise self.text.error(f"the file ends with no probability for {listed(absent)}")
        try:
            TopologicalSorter({name: table[0] for name, table in self.tables.items()}).prepare()
        except CycleError as error:
            raise self.text.error(f"the network has the cycle {listed(error.args[1])}") from None


def read_bif(path: FilePath) -> FactorGraph:
    """Read a Bayesian network with the names of its variables and states. It may end in .gz.

    Factor v is variable v's table, over its parents and then itself, with energies -log p.
    """
    reader = _Reader(path)
    reader.read()
    names, states = list(reader.states), [list(own) for own in reader.states.values()]
    index = {name: v for v, name in enumerate(names)}
    try:
        graph = FactorGraph(list(map(len, states)), variable_names=names, state_names=states)
        for name in names:
            parents, energies = reader.tables[name]
            graph.add_factor([index[each] for each in (*parents, name)], energies)
    except ValueError as error:
        raise reader.text.error(str(error)) from None
    return graph

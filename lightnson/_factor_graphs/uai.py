"""The UAI competition's files of models and of evidence.

In a table, the last variable of the scope changes fastest. pgmpy and pyAgrum write other orders.
"""

import decimal
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from lightnson._base import checks
from lightnson._base.limits import TEXT, refuse_bytes
from lightnson._files.archive import FilePath, replacing
from lightnson.backends.arrays import Array

from .graph import FactorGraph
from .text_files import MOST_SCOPE, SUM_TOLERANCE, WIDE, Cursor, off_one, read_text

_ORDERS = "auto", "standard", "pgmpy", "pyagrum"
_COMMENT_LINE = re.compile(r"^[ \t]*c.*", re.MULTILINE | re.IGNORECASE)
_WORD = re.compile(r"(?:\s+|#.*|//.*)*+((?:[^\s#/]|/(?!/))*)")
# pyAgrum's comments: after a network's scope, and after the size of a field's table.
_NAME_OF_CHILD = re.compile(r"   # ")
_LISTED_SCOPE = re.compile(r" # \{(\d{1,18}(?:, \d{1,18})*)\}")

_ROUNDING = 1e-6  # of a sum of probabilities
_CLEARLY = 10  # times the other order's error in the sums

_FLOAT_ENERGY = 700  # up to this size, exp(-energy) is a float with all its digits
_PLAIN_ENERGY = 70  # and up to this it is written with no exponent, which pgmpy could not read
_MOST_ENERGY = 1e15  # a larger one would need a longer exponent than is read back
_BYTES_PER_NUMBER = 24  # in a file that is written, about


class _Table(NamedTuple):
    """A factor as the file has it."""

    scope: list[int]
    shape: list[int]
    energies: Array  # flat
    place: int  # in the text
    pyagrums: list[int] | None  # the scope with the fastest first, if it has that writer's comment

    def in_order(self, order: str) -> Array:
        """Return the energies, with an axis for each variable of the scope."""
        fastest_first = {
            "standard": self.scope[::-1],
            "pgmpy": self.scope,
            "pyagrum": self.pyagrums or self.scope[-1:] + self.scope[:-1],
        }[order]
        axes = [self.scope.index(v) for v in reversed(fastest_first)]
        table = self.energies.reshape([self.shape[axis] for axis in axes])
        return table.transpose(np.argsort(axes).tolist())


def _cursor(path: FilePath) -> Cursor:
    return Cursor(path, _COMMENT_LINE.sub("", read_text(path, "replace")), _WORD)


def _read_tables(text: Cursor, sizes: list[int]) -> list[_Table]:
    scopes = []
    for i in range(text.integer("the number of factors")):
        what = f"the scope of factor {i}"
        scope = [text.integer(what) for _ in range(min(text.integer(what), MOST_SCOPE + 1))]
        if not (
            len(set(scope)) == len(scope) <= MOST_SCOPE and max(scope, default=-1) < len(sizes)
        ):
            raise text.error(
                f"{what} must be up to {MOST_SCOPE} different variables below {len(sizes)}"
            )
        scopes.append((scope, _NAME_OF_CHILD.match(text.text, text.place)))
    tables = []
    for i, (scope, is_named) in enumerate(scopes):
        what = f"the table of factor {i}"
        shape = [sizes[v] for v in scope]
        count = text.integer(what)
        if count != math.prod(shape):
            raise text.error(
                f"{what} declares {count} entries, but its scope has {math.prod(shape)}"
            )
        pyagrums = scope[-1:] + scope[:-1] if is_named else None
        if comment := _LISTED_SCOPE.match(text.text, text.place):
            listed = [*map(int, comment[1].split(","))]
            pyagrums = listed if sorted(listed) == sorted(scope) else None
        place = text.last
        tables.append(_Table(scope, shape, text.energies(count, what), place, pyagrums))
    return tables


def _find_order(text: Cursor, tables: list[_Table], is_network: bool) -> str:
    """Return the order that a file's comments or its sums show, or raise if two are possible."""

    def changed_by(order: str) -> Iterator[_Table]:
        return (t for t in tables if not np.array_equal(t.in_order(order), t.in_order("standard")))

    def worst_sum(order: str) -> float:
        errors = (off_one(table.in_order(order)).max() for table in tables if table.scope)
        return max(errors, default=0) + _ROUNDING

    if all(table.pyagrums for table in tables) and (
        not is_network or worst_sum("pyagrum") < SUM_TOLERANCE
    ):
        if is_network and any(changed_by("pyagrum")):
            checks.warn(
                "this file has pyAgrum's comments, so it is read in pyAgrum's order, in which a "
                "table's first parent changes faster than its last. Pass order='pyagrum' to "
                "confirm that, or order='standard'"
            )
        return "pyagrum"
    # Where evidence has been absorbed, the rows add up in no order.
    if not is_network or worst_sum("pgmpy") > min(SUM_TOLERANCE, _CLEARLY * worst_sum("standard")):
        return "standard"
    if worst_sum("standard") > min(SUM_TOLERANCE, _CLEARLY * worst_sum("pgmpy")):
        return "pgmpy"
    for table in changed_by("pgmpy"):
        raise text.error(
            "this table's order is ambiguous: the probabilities add up to 1 if the child changes "
            "fastest, and also if it changes slowest, as pgmpy writes them. Pass order='standard' "
            "or order='pgmpy'",
            table.place,
        )
    return "standard"


def read_uai(path: FilePath, *, order: str = "auto") -> FactorGraph:
    """Read a MARKOV or BAYES model, which may end in .gz. A potential ψ becomes the energy -log ψ.

    Here and in evidence, a comment is a line that starts with "c", or what follows "#" or "//".

    Args:
        path: The file.
        order: Of a table's entries. In "standard", the last variable of the scope changes fastest.
            "pgmpy" and "pyagrum" are those tools' own. "auto" finds pgmpy's by a network's sums,
            and pyAgrum's by its comments.
    """
    checks.choice("order", order, _ORDERS)
    text = _cursor(path)
    kind = text.word("its type")
    if kind.upper() not in ("MARKOV", "BAYES"):
        raise text.error(
            f"a UAI model is UTF-8 text that begins with MARKOV or BAYES, not {kind[:20]!r}"
        )
    is_network = kind.upper() == "BAYES"
    n_variables = text.integer("the number of variables")
    sizes = [text.integer("the numbers of states") for _ in range(n_variables)]
    try:
        graph = FactorGraph(sizes)
    except ValueError as error:
        raise text.error(str(error)) from None
    tables = _read_tables(text, sizes)
    text.finish()
    if order == "auto":
        order = _find_order(text, tables, is_network)
    elif order == "pgmpy" and not is_network:
        order = "standard"  # in which it writes a field
    for table in tables:
        try:
            graph.add_factor(table.scope, table.in_order(order))
        except ValueError as error:
            raise text.error(str(error), table.place) from None
    return graph


def _spans(numbers: list[int], first: int, n_samples: int) -> list[range] | None:
    """Return where each sample's count and pairs lie, if so many fill the numbers from `first`."""
    spans: list[range] = []
    while first < len(numbers):
        spans.append(range(first, first + 1 + 2 * numbers[first]))
        first = spans[-1].stop
    return spans if first == len(numbers) and len(spans) == n_samples else None


def read_uai_evidence(path: FilePath, *, sample: int | None = None) -> dict[int, int]:
    """Read evidence as ``{variable: state}``. A leading count of samples may be there or not.

    Of a file with several samples, `sample` says which to read, from 0 on.
    """
    text = _cursor(path)
    numbers, places = [], []
    while not text.is_at_end:
        numbers.append(text.integer("the evidence"))
        places.append(text.last)
    if not numbers:
        return {}

    def starts_a_line(i: int) -> bool:
        return "\n" in text.text[places[i - 1] : places[i]]

    alone, counted = _spans(numbers, 0, 1), _spans(numbers, 1, numbers[0])
    if alone and counted:  # as a rule a sample has a line, and no pair is split between two
        is_counted = all(starts_a_line(span.start) for span in counted)
        if is_counted and all(map(starts_a_line, range(1, len(numbers)))):
            is_counted = len({*numbers[1::2]}) < numbers[0]  # one sample names no variable twice
        alone = None if is_counted else alone
    if not (spans := alone or counted):
        raise text.error("the numbers do not fit the counts of samples and of variables")
    if sample is None and len(spans) > 1:
        raise text.error(f"it holds {len(spans)} samples; choose one with sample=0", places[0])
    if checks.integer("sample", sample or 0, 0) >= len(spans):
        raise text.error(f"it holds {len(spans)} samples, and so no sample {sample}", places[0])
    evidence: dict[int, int] = {}
    for i in spans[sample or 0][1::2]:
        if evidence.setdefault(numbers[i], numbers[i + 1]) != numbers[i + 1]:
            raise text.error(f"variable {numbers[i]} is given two states", places[i])
    return evidence


def _potential(energy: float) -> str:
    """Return the text of exp(-energy)."""
    if abs(energy) < _PLAIN_ENERGY:
        return np.format_float_positional(math.exp(-energy), trim="0")
    if abs(energy) < _FLOAT_ENERGY or energy == math.inf:
        return repr(math.exp(-energy))
    if abs(energy) > _MOST_ENERGY:
        raise ValueError(f"a UAI file cannot hold the energy {energy:g}; use inf to forbid")
    return f"{decimal.Decimal(-energy).exp(WIDE):e}"


def _lines(graph: FactorGraph) -> Iterator[str]:
    compiled = graph._compiled()
    sizes = graph.n_states.tolist()
    yield from ("MARKOV", str(len(sizes)), " ".join(map(str, sizes)), str(graph.n_factors))
    scopes = [scope for block in compiled.blocks for scope in block.scopes.tolist()]
    # pyAgrum takes the lowest variable for the fastest, whatever the scope says.
    yield from (" ".join(map(str, [len(scope), *sorted(scope)[::-1]])) for scope in scopes)
    for f, scope in enumerate(scopes):
        table = compiled.table(f).transpose(np.argsort(scope)[::-1].tolist())
        yield f"\n{table.size}\n{' '.join(map(_potential, table.ravel().tolist()))}"


def write_uai(graph: FactorGraph, path: FilePath) -> None:
    """Write a MARKOV model, with every factor as a table. If that fails, an older file stays.

    Each scope is written in falling order, in which all readers agree about its table.
    """
    checks.instance("graph", graph, FactorGraph)
    cells = sum(len(block.scopes) * (math.prod(block.shape) + 2) for block in graph._blocks)
    refuse_bytes("the file", _BYTES_PER_NUMBER * cells, TEXT)
    with replacing(path) as file:
        file.writelines(f"{line}\n".encode() for line in _lines(graph))

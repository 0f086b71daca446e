"""What the readers of UAI and BIF files share: a text that is read from the front."""

import decimal
import gzip
import math
import os
import re
import zlib
from array import array

import numpy as np

from lightnson._base.limits import TEXT, refuse_bytes
from lightnson._files.archive import FilePath
from lightnson.backends.arrays import Array

MOST_SCOPE = 32  # variables of a factor, each of which is an axis of an array
SUM_TOLERANCE = 0.0501  # files round their probabilities, some to two digits
# Potentials beyond the range of floats pass through decimals, so no energy is lost or forbidden.
WIDE = decimal.Context(prec=18, Emax=decimal.MAX_EMAX, Emin=decimal.MIN_EMIN)
_FLOAT_POTENTIALS = 1e-300, 1e300  # the range that is read as a float
_MOST_DIGITS = 18  # of a whole number, so that it fits int64
# A number of at least 0. A minus sign is allowed only before a zero.
_NUMBER = re.compile(r"(\+?|-(?=[0.]+$))(\d+(\.\d*)?|\.\d+)([eE][+-]?\d{1,15})?", re.ASCII)


def read_text(path: FilePath, errors: str = "strict") -> str:
    """Return a file's text, which is unpacked if its name ends in .gz."""
    name = os.fspath(path)
    refuse_bytes(f"reading {name!r}", os.path.getsize(path), TEXT)
    data = bytearray()
    try:
        with (gzip.open if name.lower().endswith(".gz") else open)(path, "rb") as file:
            while piece := file.read(1 << 20):
                data += piece
                refuse_bytes(f"unpacking {name!r}", len(data), TEXT)
        text = data.decode("utf-8-sig", errors)
    except (gzip.BadGzipFile, EOFError, zlib.error, UnicodeDecodeError) as error:
        line = 1 + data.count(b"\n", 0, getattr(error, "start", len(data)))
        raise ValueError(
            f"cannot read {name!r}, line {line}: it must be UTF-8 text, gzipped if named .gz "
            f"({error})"
        ) from None
    return re.sub("\r\n?", "\n", text)


def off_one(energies: Array) -> Array:
    """Return how far the probabilities along a table's last axis are from adding up to 1."""
    with np.errstate(over="ignore"):
        return np.abs(np.exp(-energies).sum(axis=-1) - 1)


def _energy(word: str) -> float:
    """Return -log ψ for the text of a potential ψ."""
    low, high = _FLOAT_POTENTIALS
    potential = float(word)
    if low < potential < high:
        return -math.log(potential)
    return -float(WIDE.create_decimal(word).ln(WIDE)) if word.strip("0.") else math.inf


class Cursor:
    """A place in a file's text, with errors that name its line.

    Args:
        path: The file's.
        text: Its text.
        word: Matches what may be skipped, and in its first group a word, or nothing at the end.

    Attributes:
        last: Where the last thing that was read begins.
        place: Where it ends.
    """

    def __init__(self, path: FilePath, text: str, word: re.Pattern[str]) -> None:
        self._path = os.fspath(path)
        self._word = word
        self.text = text
        self.last = self.place = 0

    def error(self, problem: str, place: int | None = None) -> ValueError:
        """Return an error at some place, or at the last thing that was read."""
        line = 1 + self.text.count("\n", 0, self.last if place is None else place)
        return ValueError(f"cannot read {self._path!r}, line {line}: {problem}")

    def _next(self) -> re.Match[str]:
        found = self._word.match(self.text, self.place)
        assert found
        return found

    @property
    def is_at_end(self) -> bool:
        """Whether no word is left."""
        return not self._next()[1]

    def word(self, what: str) -> str:
        """Read a word. `what` names it in an error."""
        found = self._next()
        if not found[1]:
            raise self.error(f"the file ends before {what}")
        self.last, self.place = found.span(1)
        return found[1]

    def up_to(self, end: re.Pattern[str], what: str) -> str:
        """Read all the text before the next match of `end`, and pass that too."""
        found = end.search(self.text, self.place)
        if not found:
            raise self.error(f"the file ends before {what}")
        start, self.last, self.place = self.place, found.start(), found.end()
        return self.text[start : self.last]

    def integer(self, what: str) -> int:
        """Read a whole number."""
        word = self.word(what)
        if not (word.isascii() and word.isdigit() and len(word) <= _MOST_DIGITS):
            raise self.error(f"expected a whole number for {what}, not {word[:20]!r}")
        return int(word)

    def energies(self, count: int, what: str) -> Array:
        """Read so many potentials ψ, and return -log ψ."""
        start = self.last
        found = array("d")  # it grows with the file, whatever count that declares
        for match in self._word.finditer(self.text, self.place) if count else ():
            if not match[1]:
                problem = f"the file ends before {what}: {len(found)} of {count} values follow"
                raise self.error(problem, start)
            self.last, self.place = match.span(1)
            if not _NUMBER.fullmatch(word := match[1]):
                raise self.error(f"expected a number of at least 0 in {what}, not {word[:20]!r}")
            found.append(_energy(word))
            if len(found) == count:
                break
        return np.array(found)

    def finish(self) -> None:
        """Raise if any word is left."""
        if not self.is_at_end:
            raise self.error(f"{self.word('')[:20]!r} follows where the file should end")

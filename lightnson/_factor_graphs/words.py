"""The words and numbers of a model's text file, with errors that name their line."""

import decimal
import itertools
import math
import os
import re

import numpy as np

from lightnson._files.archive import FilePath
from lightnson.backends.arrays import Array

MOST_SCOPE = 32  # variables of a factor, each of which is an axis of an array
# Potentials beyond the range of floats pass through decimals, so no energy is lost or forbidden.
WIDE = decimal.Context(prec=18, Emax=decimal.MAX_EMAX, Emin=decimal.MIN_EMIN)
_FLOAT_POTENTIALS = 1e-300, 1e300  # the range that is read as a float
_MOST_DIGITS = 18  # of a whole number, so that it fits int64
# A number of at least 0. A minus sign is allowed only before a zero.
_NUMBER = re.compile(r"(\+?|-(?=[0.]+$))(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,15})?", re.ASCII)


def _energy(word: str) -> float:
    """Return -log ψ for the text of a potential ψ."""
    low, high = _FLOAT_POTENTIALS
    potential = float(word)
    if low < potential < high:
        return -math.log(potential)
    return -float(WIDE.create_decimal(word).ln(WIDE))


class Words:
    """A file's words, read from the front."""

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

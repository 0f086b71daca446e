"""Remember which rows a member has trained on, so that a later fit never validates it on those.

A member keeps the smallest of its rows' hashes. Of a large table that is only a part, but it is a
complete part: a row with a hash so small that is not among them is certainly new.
"""

from collections.abc import Sequence

import numpy as np

from lightnson._base.checks import warn
from lightnson.backends.arrays import Array

from .rows import RowBlock, Rows, hashes

_MOST_KEPT = 1 << 14
_LEAST_DISTINCT_SHARE = 0.9  # where rows repeat more, new ones equal old ones by chance
_LEAST_REPORTED_SHARE = 0.2


def fingerprints_of(x: Array, y: Array) -> Array:
    """Return 32 bits for each row of compact inputs (n, C) and outputs (D, n)."""
    with np.errstate(over="ignore"):  # the same rows may come back in another float type
        columns = [*x.T.astype(np.float32), *y.astype(np.float32)]
    return (hashes(columns, len(x)) >> np.uint64(32)).astype(np.uint32)


def fingerprints(rows: Rows) -> Array | None:
    """Return those of a table, or None if it is too large to be held in memory."""
    block = rows.source
    return fingerprints_of(block.x, block.y) if isinstance(block, RowBlock) else None


def n_remembered(kept: Array) -> float:
    """Return about how many rows a member has trained on."""
    return len(kept) * 2**32 / float(kept[-1]) if len(kept) >= _MOST_KEPT else len(kept)


def remembered(prints: Array | None, runs: Array, before: Array | None = None) -> Array:
    """Return what a member keeps after training on these runs, besides what it kept before."""
    kept = np.empty(0, np.uint32) if before is None else before
    return kept if prints is None else np.union1d(kept, prints[runs])[:_MOST_KEPT]


def _covered(prints: Array, kept: Array) -> Array:
    """Return of which rows a member would know, had it trained on them."""
    return prints <= kept[-1] if len(kept) >= _MOST_KEPT else np.ones(len(prints), bool)


def share_of_new_rows(prints: Array | None, all_kept: Sequence[Array]) -> float:
    """Return about what share of the rows none of the members has trained on."""
    if prints is None:
        return 1.0
    covered = np.logical_and.reduce([_covered(prints, kept) for kept in all_kept])
    seen = np.isin(prints[covered], np.concatenate(all_kept))
    return 1 - float(seen.sum()) / max(len(seen), 1)


def unseen(rows: Rows, prints: Array | None, kept: Array) -> Array:
    """Return which runs a member has not trained on, nor on others of their group.

    Where nothing is known, as of a streamed table, all count as unseen.
    """
    if prints is None:
        return np.ones(rows.n_runs, bool)
    seen = np.isin(prints, kept)
    certain = _covered(prints, kept)
    if rows.groups is None:
        return certain & ~seen
    return np.isin(rows.groups, np.setdiff1d(rows.groups[certain], rows.groups[seen]))


def share_of_training_rows(x: Array, y: Array, all_kept: Sequence[Array]) -> float:
    """Return what share of some rows was trained on, or 0 if they could be alike by chance."""
    prints = fingerprints_of(x, y)
    if len(np.unique(prints)) < _LEAST_DISTINCT_SHARE * len(prints):
        return 0.0
    return 1 - share_of_new_rows(prints, all_kept)


def warn_of_training_rows(x: Array, y: Array, all_kept: Sequence[Array]) -> None:
    """Warn if many of the rows that are given to `conformalize` were trained on."""
    share = share_of_training_rows(x, y, all_kept)
    if share >= _LEAST_REPORTED_SHARE:
        warn(
            f"about {share:.0%} of these rows are also training rows, so the conformal sets have "
            "no guarantee and may be too narrow; give rows that fit never saw"
        )


def warn_of_repeated_validation(held: Rows, rows: Rows) -> None:
    """Warn if `validation_data` is nothing but training rows."""
    block = held.source
    if not isinstance(block, RowBlock):
        return
    kept = remembered(fingerprints(rows), np.arange(rows.n_runs))
    if share_of_training_rows(block.x, block.y, [kept]) == 1:
        warn(
            "every row of validation_data is also a training row, so nothing stops the model from "
            "overfitting, and its intervals may be too narrow; give other rows, or none"
        )

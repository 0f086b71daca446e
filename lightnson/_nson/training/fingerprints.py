"""Remember which rows a member has trained on, so that a later fit never validates it on those.

A member keeps the smallest of its rows' hashes. Of a large table that is only a part, but it is a
complete part: a row with a hash so small that is not among them is certainly new.
"""

from collections.abc import Sequence

import numpy as np

from lightnson.backends.arrays import Array

from .copies import hashes
from .rows import RowBlock, Rows

_MOST_KEPT = 1 << 14


def fingerprints(rows: Rows) -> Array | None:
    """Return 32 bits for each row, or None for a table that is too large to be held in memory."""
    block = rows.source
    if not isinstance(block, RowBlock):
        return None
    with np.errstate(over="ignore"):  # the same rows may come back in another float type
        columns = [*block.x.T.astype(np.float32), *block.y.astype(np.float32)]
    return (hashes(columns, rows.n_rows) >> np.uint64(32)).astype(np.uint32)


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

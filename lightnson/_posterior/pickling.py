"""A query as plain data with a version, for `Posterior`'s pickles, and back."""

from collections.abc import Callable
from typing import Any

from lightnson._files.old_pickles import as_version_1
from lightnson._files.saving import as_in_a_file
from lightnson._files.upgrade import Arrays, Header, upgrade
from lightnson._inference.points import PointSet
from lightnson.backends import get_backend

from .queries import Provider, Query

# For each kind of provider, what packs one and what unpacks it.
_PACKERS: dict[str, Callable[[Any], tuple[Header, Arrays]]] = {}
_UNPACKERS: dict[str, Callable[[Header, Arrays], Provider]] = {}


def register(
    provider: type[Provider],
    pack: Callable[[Any], tuple[Header, Arrays]],
    unpack: Callable[[Header, Arrays], Provider],
) -> None:
    """Say how a kind of provider goes into the pickle of a `Posterior`, and comes back."""
    _PACKERS[provider.kind] = pack
    _UNPACKERS[provider.kind] = unpack


def _state(query: Any, kind: str, header: Header, arrays: Arrays, seed: int) -> dict[str, Any]:
    return {
        "model": (as_in_a_file(kind, header), arrays),
        "backend": query.backend.name,
        "n_threads": query.backend.n_threads,
        "x": query.x,
        "known": query.known,
        "tol": query.tol,
        "seed": seed,
        "verbose": query.verbose,
    }


def pack_query(query: Query) -> dict[str, Any]:
    """Return all that the query's answers depend on."""
    kind = query.model.kind
    state = _state(query, kind, *_PACKERS[kind](query.model), query.points.seed)
    return state | {"ranges": query.ranges, "library": query.library}


def unpack_query(state: Any) -> Query:
    """Undo `pack_query`."""
    if not isinstance(state, dict):  # 0.1.0 pickled the objects themselves
        _, seed = state.points.arguments
        state = _state(state, "NSON", *as_version_1(state.model), seed)
    header, arrays = upgrade(*state["model"])
    model = _UNPACKERS[header["kind"]](header, arrays)
    backend = get_backend(state["backend"], state["n_threads"])
    points = PointSet(len(model.outputs), state["seed"])
    fields = {name: state[name] for name in ("x", "known", "tol", "verbose")}
    added = {name: state[name] for name in ("ranges", "library") if name in state}
    return Query(model, backend, points=points, **fields, **added)

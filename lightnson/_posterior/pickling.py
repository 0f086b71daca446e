"""A query as plain data with a version, for `Posterior`'s pickles, and back."""

from typing import Any

from lightnson._estimators import storage
from lightnson._files.old_pickles import as_version_1
from lightnson._files.saving import as_in_a_file
from lightnson._files.upgrade import Arrays, Header, upgrade
from lightnson._inference.points import PointSet
from lightnson.backends import get_backend

from .queries import Query


def _state(query: Any, header: Header, arrays: Arrays, seed: int) -> dict[str, Any]:
    return {
        "model": (as_in_a_file("NSON", header), arrays),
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
    return _state(query, *storage.pack(query.model), query.points.seed) | {"ranges": query.ranges}


def unpack_query(state: Any) -> Query:
    """Undo `pack_query`."""
    if not isinstance(state, dict):  # 0.1.0 pickled the objects themselves
        _, seed = state.points.arguments
        state = _state(state, *as_version_1(state.model), seed)
    model = storage.unpack(*upgrade(*state["model"]))
    backend = get_backend(state["backend"], state["n_threads"])
    points = PointSet(len(model.outputs), state["seed"])
    fields = {name: state[name] for name in ("x", "known", "tol", "verbose")}
    return Query(model, backend, points=points, ranges=state.get("ranges"), **fields)

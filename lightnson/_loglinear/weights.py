"""What each name stands for: some weights, or a spring.

F weights are kept as (1, F, 1), and a spring as its offsets above its stiffnesses, (2, axes).
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from lightnson._base import checks
from lightnson._factor_graphs.forms import Spring
from lightnson.backends.arrays import Array

from .graph import Factors, FeatureGraph


class Role(NamedTuple):
    """How a name is used."""

    size: int  # the number of features, or of a spring's axes
    is_spring: bool
    cyclic: tuple[int, ...]  # of those axes

    @classmethod
    def of(cls, block: Factors) -> "Role":
        """Return how these factors use their name."""
        if isinstance(block.features, Spring):
            axes = tuple(sorted(set(np.ravel(block.features.cyclic).tolist())))
            return cls(len(block.features.shape), True, axes)
        return cls(block.features.shape[2], False, ())

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of its array of weights."""
        return (2, self.size) if self.is_spring else (1, self.size, 1)

    def __str__(self) -> str:
        if self.is_spring:
            return f"a spring of {self.size} axes, of which {list(self.cyclic)} are cyclic"
        return f"{self.size} features"


def find_roles(graphs: Sequence[FeatureGraph], known: Mapping[str, Role] | None) -> dict[str, Role]:
    """Return each name's role, and check that it has just one: the `known` one, if any are."""
    roles = dict(known or {})
    for i, graph in enumerate(graphs):
        for block in graph._blocks:
            if known is not None and block.name not in known:
                raise ValueError(
                    f"X[{i}] uses the weights {block.name!r}, but fit saw only "
                    f"{checks.listed(list(known))}"
                )
            role = Role.of(block)
            if role != roles.setdefault(block.name, role):
                raise ValueError(
                    f"X[{i}] uses the weights {block.name!r} for {role}, but they are for "
                    f"{roles[block.name]}"
                )
    return roles


def energies(block: Factors, weights: Array) -> Any:
    """Return some factors' tables (m or 1, cells), or their `Spring`."""
    if isinstance(block.features, Spring):
        return replace(block.features, offset=weights[0], stiffness=weights[1])
    # In double precision, or a line search would see the rounding.
    rows = block.features.reshape(-1, weights.size)
    return (rows @ weights.ravel()).reshape(block.features.shape[:2])


def shown(role: Role, weights: Array) -> Any:
    """Return a name's weights as users read them."""
    if role.is_spring:
        return {"offset": weights[0].copy(), "stiffness": weights[1].copy()}
    return weights.ravel().copy()

"""What a fit costs, and how much it may spend. Estimates come from shapes, never from a clock."""

import itertools
import math
from dataclasses import replace
from typing import Any, NamedTuple

from .. import _limits
from .._graph import Structure
from .._recipe import Recipe, count_parameters


class Shape(NamedTuple):
    """The size of a problem."""

    rows: int
    inputs: int  # features without bins
    binnable: int  # numeric inputs with more than two values
    outputs: int
    peaked: bool  # whether an output has a point mass
    batch_factor: int = 1  # by how much batches are larger at no cost, on a GPU

    @property
    def wide(self) -> bool:
        """Whether the nodes, and not the encoder, take most of a step."""
        return self.outputs >= 50


def refuse_oversized(recipe: Recipe, structure: Structure, shape: Shape, members: int) -> None:
    """Raise if so many members of this kind are beyond the limits."""
    frames, constants, predicted = count_parameters(recipe, structure)
    widths = [shape.inputs + recipe.bins * shape.binnable, *recipe.hidden, predicted]
    size = frames + constants + sum(a * b for a, b in itertools.pairwise(widths))
    size += widths[0] * sum(len(factor.parents + factor.outputs) for factor in structure)
    advice = "(fewer kernels, parents or hidden units need less)"
    _limits.refuse_count(f"parameters in one member {advice}", size, _limits.PARAMETERS)
    _limits.refuse_large(f"the weights of {members} members", members * size)
    rows = max(min(recipe.batch_size, shape.rows), 512)  # validation takes that many at once
    _limits.refuse_large(f"the activations for {rows} rows {advice}", rows * sum(widths[1:]))


def batch_factor(rows: int, most: int) -> int:
    """Return by how much to enlarge the batches, such that an epoch keeps some 32 steps."""
    return min(most, 1 << max((rows // 4096).bit_length() - 1, 0))


def budget(shape: Shape) -> float:
    """Return the work that a whole fit may take, in the units of `epoch_cost`."""
    rows = shape.rows * max(1, shape.outputs / 10)
    table = min(max(8 * (rows / 1000) ** 1.3, 7), 24)
    return table * max(1, (shape.rows / 8_000) ** 0.3, (shape.rows * shape.outputs / 2e5) ** 0.64)


def epoch_cost(recipe: Recipe, shape: Shape) -> float:
    """Estimate an epoch's work, in about seconds of one core."""
    joint = recipe.graph == "joint"
    parents = (
        0 if joint else recipe.max_parents * (1 - (recipe.max_parents + 1) / 2 / shape.outputs)
    )
    links = {"full": parents, "block": 0, "diagonal": 0}[recipe.bandwidth_form]
    links += joint * (recipe.bandwidth_form != "diagonal") * shape.outputs / 2
    gains = {group: gain != 0 for group, gain in recipe.gains.items()}
    per_kernel = (
        gains.get("logit", 0)
        + 2 * gains.get("centre", 0)
        + 2 * parents * gains.get("parent_centre", 0)
        + links * gains.get("slope", 0)
    )
    predicted = shape.outputs * (
        2 + parents * recipe.residual_parents + recipe.n_kernels * per_kernel
    )
    widths = [shape.inputs + recipe.bins * shape.binnable / 2, *recipe.hidden, predicted]
    weights = sum(a * b for a, b in itertools.pairwise(widths))
    terms = shape.outputs * recipe.n_kernels * (1 + parents + links / 4)
    per_row = (1e-10 * weights + 3e-9 * (terms + predicted)) / shape.batch_factor
    per_step = 1e-4 + 1e-9 * weights
    return 1.05 * shape.rows * per_row + math.ceil(shape.rows / recipe.batch_size) * per_step + 5e-4


def scheduled(recipe: Recipe, shape: Shape, work: float, fixed: dict[str, Any]) -> Recipe:
    """Give a recipe as many epochs as this work pays for, unless the user has set them."""
    steps = math.ceil(shape.rows / recipe.batch_size)
    epochs = min(max(round(work / epoch_cost(recipe, shape)), 2), 4000)
    patience = max(
        min(math.ceil(250 / steps), 100), 3, max(epochs, fixed.get("max_epochs", 0)) // 6
    )
    return replace(replace(recipe, max_epochs=epochs, patience=patience), **fixed)

"""The size of a problem, and the epochs that follow from it. No clock is ever read."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from lightnson._base import limits
from lightnson._estimators.recipe import Recipe
from lightnson._estimators.training.validation import ROWS_AT_ONCE
from lightnson._graphs.graph import Structure
from lightnson._head.settings import count_parameters
from lightnson.backends.domains import Domain
from lightnson.nn._features import Features
from lightnson.nn._layers import Encoder

# The rows that all of a fit's members visit together. A larger table needs fewer passes.
_VISITS_AT_1000_ROWS = 1.4e6
_POWER_OF_ROWS = 0.28
# Wider rows take longer, and each tells more, so fewer are visited.
_NARROW = 5  # outputs
_INPUTS_PER_OUTPUT = 60
_POWER_OF_WIDTH = 0.55
# With no network, a step costs about the square of the columns, so a narrow table takes more.
_COSTLY_COLUMNS = 15
_CLASSES_PER_COLUMN = 16
_MOST_CHEAPNESS = 6

_LEAST_EPOCHS = 2
_MOST_EPOCHS = 600
_PATIENT_STEPS = 150  # a stall that is shorter than this is noise
_LEAST_PATIENCE = 3
_MOST_PATIENCE_FOR_STEPS = 50
_EPOCHS_PER_PATIENCE = 6  # a long fit gains slowly, so it waits longer

# The fields of a recipe that say how it trains, and not what the member is.
SCHEDULE = {"batch_size", "learning_rate", "max_epochs", "patience"}


class Shape(NamedTuple):
    """The size of a problem."""

    rows: int
    inputs: int  # features
    graded: int  # numeric inputs with more than two values
    outputs: int
    peaked: bool  # whether an output has a peak that only the floor keeps finite
    skewed: bool  # whether an output is bent by a power
    grid: Features | None = None  # those of a member with convolutions, if there is an input grid
    domains: Sequence[Domain] = ()  # the outputs'
    framed: bool = False  # as in `Settings`

    @property
    def whole_table(self) -> bool:
        """Whether there are no inputs, and several outputs of which some have probabilities."""
        return (
            not self.inputs
            and self.outputs > 1
            and any(domain.has_cells for domain in self.domains)
        )

    @property
    def placed(self) -> bool:
        """Whether outputs have places on the input grid."""
        return self.grid is not None and self.grid.output_cells.size > 0


def refuse_oversized(recipe: Recipe, structure: Structure, shape: Shape, members: int) -> None:
    """Raise if so many members of this kind are beyond the limits."""
    frames, constants, predicted = count_parameters(recipe, structure, shape.domains)
    encoder: Encoder = recipe.mlp(shape.inputs, shape.graded)
    if recipe.channels and shape.grid:
        encoder = recipe.encoder(shape.grid)
    n_weights = sum(map(math.prod, encoder.shapes.values()))
    path = shape.inputs * sum(len(node.parents + node.outputs) for node in structure)
    size = frames + constants + n_weights + encoder.width * predicted + path
    advice = "(fewer kernels, parents or hidden units need less)"
    limits.refuse_count(f"parameters in one member {advice}", size, limits.PARAMETERS)
    limits.refuse_large(f"the weights of {members} members", members * size)
    rows = max(min(recipe.batch_size, shape.rows), ROWS_AT_ONCE)
    activations = sum(encoder.layer_widths) + predicted
    limits.refuse_large(f"the activations for {rows} rows {advice}", rows * activations)


def scheduled(
    recipe: Recipe,
    shape: Shape,
    share: float,
    fixed: dict[str, Any],
    most_epochs: int | None = None,
) -> Recipe:
    """Give a recipe the epochs for its share of a fit, up to `most_epochs`, or else the user's."""
    width = max((shape.outputs + shape.inputs / _INPUTS_PER_OUTPUT) / _NARROW, 1)
    visits = _VISITS_AT_1000_ROWS * (shape.rows / 1000) ** _POWER_OF_ROWS / width**_POWER_OF_WIDTH
    if not shape.inputs:
        columns = shape.outputs + sum(d.n_classes for d in shape.domains) / _CLASSES_PER_COLUMN
        visits *= min(max(_COSTLY_COLUMNS / columns, 1) ** 2, _MOST_CHEAPNESS)
    epochs = min(max(round(share * visits / shape.rows), _LEAST_EPOCHS), _MOST_EPOCHS)
    steps = math.ceil(shape.rows / recipe.batch_size)
    for_steps = min(math.ceil(_PATIENT_STEPS / steps), _MOST_PATIENCE_FOR_STEPS)
    for_length = max(epochs, fixed.get("max_epochs", 0)) // _EPOCHS_PER_PATIENCE
    patience = max(for_steps, for_length, _LEAST_PATIENCE)
    epochs = min(epochs, most_epochs or epochs)
    return replace(replace(recipe, max_epochs=epochs, patience=patience), **fixed)

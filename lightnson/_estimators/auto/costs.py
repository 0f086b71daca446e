"""What a fit costs, and how much it may spend. Estimates come from shapes, never from a clock."""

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

# An epoch's work, in about seconds of one core. These were fitted to timed epochs of the CPU
# backend. They only share out the work, so their ratios matter and their unit does not.
_PER_WEIGHT_AND_ROW = 1e-10  # the matrix products, forward and backward
_PER_TERM_AND_ROW = 3e-9  # a kernel in one dimension, or a predicted parameter
_PER_STEP = 1e-4  # what does not shrink with the batch or the network
_PER_WEIGHT_AND_STEP = 1e-9  # the optimizer's update
_PER_EPOCH = 1e-3  # planning the steps, spreading rounded outputs, and scoring
_VALIDATION_OVERHEAD = 1.05  # a factor on the rows' work
_TERMS_PER_LINK = 0.25  # a slope is a product, where a term takes a logarithm

# A whole fit's work, in the same unit. Small tables overfit before they could use much, so the
# budget first grows faster than the rows. Large ones need fewer passes, so then it grows slower.
_BUDGET_AT_1000_ROWS = 7
_SMALL_TABLE_POWER = 1.3
_LEAST_BUDGET = 7
_USUAL_BUDGET = 22
_OUTPUTS_PER_ROW = 10  # a row with more outputs counts as several
_MANY_ROWS = 8_000
_MANY_ROWS_POWER = 0.3
_MANY_VALUES = 200_000  # rows × outputs
_MANY_VALUES_POWER = 0.64
_PLACED_FACTOR = 0.5  # convolutions learn from every place at once, and so need fewer passes
_WHOLE_TABLE_FACTOR = 2.0  # many kernels take long to settle, and cost most of the step

_LEAST_EPOCHS = 2
_MOST_EPOCHS = 4_000
_PATIENT_STEPS = 250  # a stall that is shorter than this is noise
_LEAST_PATIENCE = 3
_MOST_PATIENCE_FOR_STEPS = 50
_EPOCHS_PER_PATIENCE = 6  # a long fit gains slowly, so it waits longer
_WIDE_OUTPUTS = 50
_SMALL_ROWS = 5_000
_SMALL_OUTPUTS = 10  # with more, members with other graphs gain more than other recipes would
_SMALL_TABLE_FACTOR = 1.15  # on the budget, so that its further recipes spare the second round

# The fields of a recipe that say how it trains, and not what the member is.
SCHEDULE = {"batch_size", "learning_rate", "max_epochs", "patience"}


class Shape(NamedTuple):
    """The size of a problem."""

    rows: int
    inputs: int  # features without bins
    graded: int  # numeric inputs with more than two values
    outputs: int
    peaked: bool  # whether an output has a point mass
    skewed: bool  # whether an output has an asinh
    grid: Features | None = None  # those of a member with convolutions, if there is an input grid
    domains: Sequence[Domain] = ()  # the outputs'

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

    @property
    def wide(self) -> bool:
        """Whether the nodes, and not the encoder, take most of a step."""
        return self.outputs >= _WIDE_OUTPUTS

    @property
    def small(self) -> bool:
        """Whether it is worth trying further recipes."""
        return self.rows < _SMALL_ROWS and self.outputs < _SMALL_OUTPUTS


def _encoder(recipe: Recipe, shape: Shape, bins: int) -> Encoder:
    if recipe.channels and shape.grid:
        return recipe.encoder(shape.grid)
    return recipe.mlp(shape.inputs + bins * shape.graded, shape.graded)


def _n_weights(encoder: Encoder) -> int:
    return sum(map(math.prod, encoder.shapes.values()))


def refuse_oversized(recipe: Recipe, structure: Structure, shape: Shape, members: int) -> None:
    """Raise if so many members of this kind are beyond the limits."""
    frames, constants, predicted = count_parameters(recipe, structure, shape.domains)
    n_features = shape.inputs + recipe.bins * shape.graded
    encoder = _encoder(recipe, shape, recipe.bins)
    path = n_features * sum(len(node.parents + node.outputs) for node in structure)
    size = frames + constants + _n_weights(encoder) + encoder.width * predicted + path
    advice = "(fewer kernels, parents or hidden units need less)"
    limits.refuse_count(f"parameters in one member {advice}", size, limits.PARAMETERS)
    limits.refuse_large(f"the weights of {members} members", members * size)
    rows = max(min(recipe.batch_size, shape.rows), ROWS_AT_ONCE)
    activations = sum(encoder.layer_widths) + predicted
    limits.refuse_large(f"the activations for {rows} rows {advice}", rows * activations)


def budget(shape: Shape) -> float:
    """Return the work that a whole fit may take, in the units of `epoch_cost`."""
    rows = shape.rows * max(1, shape.outputs / _OUTPUTS_PER_ROW)
    small = _BUDGET_AT_1000_ROWS * (rows / 1000) ** _SMALL_TABLE_POWER
    for_rows = (shape.rows / _MANY_ROWS) ** _MANY_ROWS_POWER
    for_values = (shape.rows * shape.outputs / _MANY_VALUES) ** _MANY_VALUES_POWER
    if shape.placed:
        for_values *= _PLACED_FACTOR
    for_recipes = _SMALL_TABLE_FACTOR if shape.small else 1
    if shape.whole_table:
        for_values = _WHOLE_TABLE_FACTOR * max(for_values, 1)
    return min(max(small, _LEAST_BUDGET), _USUAL_BUDGET) * max(for_recipes, for_rows, for_values)


def _parents_and_links(recipe: Recipe, n_outputs: int) -> tuple[float, float]:
    """Return how many parents an output has on average, and how many slopes in each kernel."""
    if recipe.graph == "joint":
        return 0, 0 if recipe.bandwidth_form == "diagonal" else n_outputs / 2
    # The first outputs have fewer before them than `max_parents`.
    parents = recipe.max_parents * (1 - (recipe.max_parents + 1) / 2 / n_outputs)
    return parents, parents if recipe.bandwidth_form == "full" else 0


def _predicted_per_output(recipe: Recipe, parents: float, links: float) -> float:
    """Return how many of an output's parameters the network emits."""
    emitted = {group for group, gain in recipe.gains.items() if gain}
    # A bandwidth is emitted wherever its centre is.
    sizes = {"logit": 1, "centre": 2, "parent_centre": 2 * parents, "slope": links}
    per_kernel = sum(size for group, size in sizes.items() if group in emitted)
    shifts_and_scale = 2 + parents * recipe.residual_parents
    return shifts_and_scale + recipe.n_kernels * per_kernel


def epoch_cost(recipe: Recipe, shape: Shape) -> float:
    """Estimate an epoch's work, in about seconds of one core."""
    parents, links = _parents_and_links(recipe, shape.outputs)
    # A category has more kernels than other outputs, and takes several dimensions as a parent.
    views = 1 + sum(domain.n_views - 1 for domain in shape.domains) / shape.outputs
    parents *= views
    links *= views
    extra = sum(domain.n_kernels(recipe.n_kernels) - recipe.n_kernels for domain in shape.domains)
    predicted = shape.outputs * _predicted_per_output(recipe, parents, links) + extra
    terms = (shape.outputs * recipe.n_kernels + extra) * (1 + parents + _TERMS_PER_LINK * links)
    # Ties merge bins, so the truth lies between an encoder with none and one with all.
    encoders = [_encoder(recipe, shape, bins) for bins in (0, recipe.bins)]
    products = sum(encoder.cost + encoder.width * predicted for encoder in encoders) / 2
    # A convolution uses each of its weights at every place.
    weights = (
        _n_weights(encoders[0]) + encoders[0].width * predicted if recipe.channels else products
    )
    per_row = _PER_WEIGHT_AND_ROW * products + _PER_TERM_AND_ROW * (terms + predicted)
    per_step = _PER_STEP + _PER_WEIGHT_AND_STEP * weights
    for_rows = _VALIDATION_OVERHEAD * shape.rows * per_row
    return for_rows + math.ceil(shape.rows / recipe.batch_size) * per_step + _PER_EPOCH


def scheduled(
    recipe: Recipe, shape: Shape, work: float, fixed: dict[str, Any], most_epochs: int | None = None
) -> Recipe:
    """Give a recipe the epochs that this work pays for, up to `most_epochs`, or else the user's."""
    steps = math.ceil(shape.rows / recipe.batch_size)
    epochs = min(max(round(work / epoch_cost(recipe, shape)), _LEAST_EPOCHS), _MOST_EPOCHS)
    for_steps = min(math.ceil(_PATIENT_STEPS / steps), _MOST_PATIENCE_FOR_STEPS)
    for_length = max(epochs, fixed.get("max_epochs", 0)) // _EPOCHS_PER_PATIENCE
    patience = max(for_steps, for_length, _LEAST_PATIENCE)
    epochs = min(epochs, most_epochs or epochs)
    return replace(replace(recipe, max_epochs=epochs, patience=patience), **fixed)

"""What "auto" tries."""

from dataclasses import replace
from typing import Any

from lightnson._estimators.recipe import Recipe

from .costs import Shape

# Each suits a kind of data, and validation rows decide among them. The first must do well alone.
_CANDIDATES: tuple[dict[str, Any], ...] = (
    {"periodic": 4.0, "dropout": 0.05, "n_kernels": 6, "own_gain": 0.15, "slope_gain": 0.05},
    # Smooth and precise.
    {"kernel": "logistic", "weight_decay": 0.03, "learning_rate": 0.008, "n_kernels": 3},
    # Thin, curved or separate modes.
    {
        "periodic": 2.0,
        "n_kernels": 16,
        "kernel": "gaussian",
        "weight_gain": 0.6,
        "own_gain": 0.6,
        "parent_gain": 0.6,
        "slope_gain": 0.6,
        "learning_rate": 0.005,
        "spread": 1.0,
        "max_parents": 2,
        "residual_parents": False,
        "weight_decay": 0.02,
        "bias_rate": 1.0,
    },
    # Few, noisy rows.
    {"dropout": 0.3, "n_kernels": 3, "batch_size": 64, "slope_gain": 0.0, "weight_decay": 0.15},
    # Smooth in each input, but not linear.
    {"bins": 16, "input_noise": 0.08, "dropout": 0.1, "n_kernels": 5, "max_parents": 6},
    # Noisy outputs whose means matter.
    {
        "periodic": 1.5,
        "graph": "coarse_to_fine",
        "kernel": "gaussian",
        "n_kernels": 6,
        "own_gain": 0.1,
        "slope_gain": 0.03,
        "dropout": 0.1,
        "weight_decay": 0.3,
    },
)

# A small table's members stop early, and which suits it is harder to foresee. So it tries more.
_SMALL_TABLE_CANDIDATES: tuple[dict[str, Any], ...] = (
    # Smooth functions of many inputs, which embeddings would only overfit.
    {"dropout": 0.05},
    # The same, with noisy inputs.
    {
        "kernel": "logistic",
        "n_kernels": 5,
        "max_parents": 6,
        "input_noise": 0.05,
        "dropout": 0.1,
        "weight_decay": 0.2,
    },
)

# With many outputs a kernel's own parameters are constants, which pays for more parents.
_WIDE: dict[str, Any] = {
    "max_parents": 10,
    "n_kernels": 6,
    "own_gain": 0.0,
    "weight_gain": 0.0,
    "slope_gain": 0.0,
    "hidden": (128, 128),
    "dropout": 0.1,
    "spread": 0.1,
    "learning_rate": 0.006,
    "bias_rate": 1.0,
}
_EMBEDDED: dict[str, Any] = {"periodic": 1.5}
_SHALLOW: dict[str, Any] = {"graph": "coarse_to_fine"}
_WIDE_CANDIDATES: tuple[dict[str, Any], ...] = (
    _WIDE | _EMBEDDED | _SHALLOW | {"residual_parents": False, "weight_gain": 0.25},
    _WIDE | _EMBEDDED | {"residual_parents": False},
    _WIDE | _EMBEDDED | _SHALLOW | {"max_parents": 4},
    _WIDE | {"max_parents": 3, "n_kernels": 3, "own_gain": 0.25, "weight_gain": 0.25},
)

# Outputs on a grid. Parents are residuals here, without which the means would be blurred.
_PLACED = _WIDE | {
    "kernel": "logistic",
    "n_kernels": 10,
    "hidden": (64, 64),
    "dropout": 0.0,
    "weight_gain": 0.25,
    "learning_rate": 0.008,
    "batch_size": 64,
}
_PLACED_CANDIDATES = _PLACED | _SHALLOW, _PLACED

# A whole table of mixed kinds, with no inputs. There is no network to help, so the nodes must
# hold all the structure, with many kernels and parents.
_TABLE: dict[str, Any] = {
    "kernel": "logistic",
    "weight_gain": 0.0,
    "own_gain": 0.0,
    "slope_gain": 0.0,
    "residual_parents": False,
    "tie_scales": False,
    "spread": 1.0,
    "learning_rate": 0.01,
    "bias_rate": 6.0,
}
_TABLE_CANDIDATES = (
    _TABLE | {"n_kernels": 32, "max_parents": 7},
    _TABLE | {"n_kernels": 48, "max_parents": 5, "kernel": "gaussian"},
    _TABLE | {"n_kernels": 4, "max_parents": 8, "spread": 0.5, "graph": "coarse_to_fine"},
)
_ROWS_PER_KERNEL = 100  # in those nodes
_LEAST_KERNELS = 3

_CHANNELS = 16
# Outputs with places need maps that mix several neighbours. Along a series that costs less.
_IMAGE_DILATIONS = (1, 1, 1)
_SERIES_DILATIONS = (1, 2, 4, 1)
_WITHOUT_CONVOLUTIONS = (1, 4)  # the candidates that suit inputs which are no pattern after all

_PEAKED_ONE_IN = 3  # of the candidates, which are adapted where an output has a point mass
_MOST_RAMPS = 512  # over all inputs, since each is a feature that the first layer must read
_LEAST_BINS = 4  # fewer add little to the plain input
_LEAST_ROWS_PER_GRADED_INPUT = 20
_LARGE_TABLE = 50_000  # rows, from which batches are twice as large
_HIDDEN_WITHOUT_INPUTS = (8,)  # such a network computes only constants


def _for_peaks(recipe: Recipe) -> Recipe:
    """Do without the shared scale, which would shrink to a peak and drag the other kernels in."""
    return replace(recipe, shared_scale=False, spread=1.0, own_gain=0.5, n_kernels=8)


def _for_skews(recipe: Recipe) -> Recipe:
    """Do without Student-t's tails, which an asinh would stretch until they carry the variance."""
    return replace(recipe, kernel="logistic")


def _affords_detail(shape: Shape) -> bool:
    """Return whether there are rows enough to learn the detail of every input."""
    return 0 < _LEAST_ROWS_PER_GRADED_INPUT * shape.graded <= shape.rows


def _affordable_bins(bins: int, shape: Shape) -> int:
    bins = min(bins, _MOST_RAMPS // shape.graded) if _affords_detail(shape) else 0
    return bins if bins >= _LEAST_BINS else 0


def _sized(recipe: Recipe, shape: Shape) -> Recipe:
    """Adapt a recipe to the numbers of rows, inputs and outputs."""
    if shape.whole_table:
        affordable = max(shape.rows // _ROWS_PER_KERNEL, _LEAST_KERNELS)
        recipe = replace(recipe, n_kernels=min(recipe.n_kernels, affordable))
    batch_factor = 2 if shape.rows >= _LARGE_TABLE else 1
    return replace(
        recipe,
        bins=_affordable_bins(recipe.bins, shape),
        periodic=recipe.periodic if _affords_detail(shape) else 0.0,
        max_parents=min(recipe.max_parents, shape.outputs - 1),
        hidden=recipe.hidden if shape.inputs else _HIDDEN_WITHOUT_INPUTS,
        batch_size=recipe.batch_size * batch_factor,
    )


def _with_convolutions(recipe: Recipe, shape: Shape) -> Recipe:
    assert shape.grid
    dilations: tuple[int, ...] = ()
    if shape.placed:
        dilations = _IMAGE_DILATIONS if min(shape.grid.cells.shape[1:]) > 1 else _SERIES_DILATIONS
    return replace(recipe, channels=_CHANNELS, dilations=dilations, bins=0)


def _tiling(recipe: Recipe) -> Recipe:
    """Spread more kernels over the data, for centres that cannot follow their parents."""
    return replace(
        recipe,
        n_kernels=max(recipe.n_kernels, 8),
        max_parents=min(recipe.max_parents, 2),
        spread=1.0,
        bias_rate=1.0,
        weight_gain=0.25,
        own_gain=0.25,
        parent_gain=0.25,
    )


def _table_of(shape: Shape) -> tuple[dict[str, Any], ...]:
    if shape.whole_table:
        return _TABLE_CANDIDATES
    if shape.wide:
        return _PLACED_CANDIDATES if shape.placed else _WIDE_CANDIDATES
    return _CANDIDATES + _SMALL_TABLE_CANDIDATES if shape.small else _CANDIDATES


def candidates(shape: Shape, fixed: dict[str, Any]) -> list[Recipe]:
    """Return the recipes to try, the most useful first, with the user's settings in each."""
    recipes = []
    for i, changes in enumerate(_table_of(shape)):
        recipe = Recipe(**changes)
        if shape.skewed and recipe.kernel == "student_t":
            recipe = _for_skews(recipe)
        if shape.peaked and i % _PEAKED_ONE_IN == 0 and not shape.whole_table:
            recipe = _for_peaks(recipe)
        recipe = replace(_sized(recipe, shape), **fixed)
        if shape.grid and (shape.placed or i not in _WITHOUT_CONVOLUTIONS):
            recipe = _with_convolutions(recipe, shape)
        if recipe.n_kernels == 1:
            recipe = replace(recipe, shared_scale=True)
        if recipe.bandwidth_form != "full":
            recipe = replace(_tiling(recipe), **fixed)
        recipes.append(recipe)
    return recipes

"""What "auto" tries."""

from dataclasses import replace
from typing import Any, NamedTuple

from lightnson._estimators.recipe import Recipe

from .sizes import Shape

# Each suits a kind of data, and held-out rows decide among them.
_GENERAL: dict[str, Any] = {
    "periodic": 4.0,
    "dropout": 0.05,
    "n_kernels": 6,
    "own_gain": 0.15,
    "slope_gain": 0.05,
}
_PRECISE = {"kernel": "logistic", "weight_decay": 0.03, "learning_rate": 0.008, "n_kernels": 3}
_FEW_INPUTS = {"dropout": 0.05, "least_relevance": 0.15}  # a smooth function of those that matter
_NO_INPUTS = {"least_relevance": 2.0, "hidden": (8,), "n_kernels": 6, "spread": 1.0}
_FEW_ROWS = {
    "dropout": 0.3,
    "n_kernels": 3,
    "batch_size": 64,
    "slope_gain": 0.0,
    "weight_decay": 0.15,
}
# Thin, curved or separate modes.
_MODES = {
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
}
# Noisy outputs whose means matter.
_NOISY = {
    "periodic": 1.5,
    "graph": "coarse_to_fine",
    "kernel": "gaussian",
    "n_kernels": 6,
    "own_gain": 0.1,
    "slope_gain": 0.03,
    "dropout": 0.1,
    "weight_decay": 0.3,
}
_BROAD = {"hidden": (256, 256, 256), "dropout": 0.1}
_KERNEL = _GENERAL | {"start": "kernel"}
# For where the process leaves little but the noise's shape to learn.
_SLIGHT = {
    "start": "kernel",
    "hidden": (64, 64),
    "dropout": 0.2,
    "weight_decay": 0.3,
    "learning_rate": 0.008,
}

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
_DEEP = _WIDE | {"periodic": 1.5, "residual_parents": False}
_SHALLOW = {"graph": "coarse_to_fine"}
_WIDE_CANDIDATES = _DEEP | _SHALLOW | {"weight_gain": 0.25}, _DEEP | {"start": "kernel"}, _DEEP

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


class Lineup(NamedTuple):
    """What a fit trains. The first recipe must do well alone."""

    recipes: tuple[dict[str, Any], ...]
    n_folds: int
    work: float  # as a factor on what `sizes` allows


_TINY_ROWS = 300  # among fewer, any input seems to matter by chance
_SMALL_ROWS = 5_000  # fewer overfit soon, which leaves time for more members
_MANY_OUTPUTS = 6  # with so many, members gain more from other graphs than from more kernels
_WIDE_OUTPUTS = 50
_MOST_KERNEL_ROWS = 30_000  # beyond them, a process of bounded size does not earn its cost
# By whether the table is small, and has many outputs.
_PLANS = {
    (True, False): Lineup((_GENERAL, _KERNEL, _FEW_INPUTS, _SLIGHT, _MODES), 3, 1.0),
    (False, False): Lineup((_GENERAL, _KERNEL, _PRECISE, _MODES), 2, 1.0),
    (True, True): Lineup((_GENERAL, _KERNEL, _PRECISE, _NOISY, _FEW_ROWS), 3, 1.3),
    (False, True): Lineup((_GENERAL, _KERNEL, _PRECISE, _NOISY), 2, 1.05),
}
_TINY_PLAN = Lineup((_GENERAL, _KERNEL, _FEW_INPUTS, _NO_INPUTS), 5, 1.0)
_WIDE_PLAN = Lineup(_WIDE_CANDIDATES, 2, 3.0)
_PLACED_PLAN = Lineup(_PLACED_CANDIDATES, 2, 0.55)
# Many windows of series tell a precise function, which takes few members and long training.
_WINDOWS = _PRECISE | {"kernel": "student_t"}, _PRECISE | _SHALLOW, _KERNEL, _PRECISE | _BROAD
_WINDOWS_PLAN = Lineup(_WINDOWS, 1, 2.0)
# Members with no network hardly differ by their rows, so a large table has just one fold.
_TABLE_PLANS = {True: Lineup(_TABLE_CANDIDATES, 3, 0.85), False: Lineup(_TABLE_CANDIDATES, 1, 0.85)}

_ROWS_PER_KERNEL = 100  # in the nodes of a whole table
_LEAST_KERNELS = 3

_CHANNELS = 16
# Outputs with places need maps that mix several neighbours. Along a series that costs less.
_IMAGE_DILATIONS = (1, 1, 1)
_SERIES_DILATIONS = (1, 2, 4, 1)
_WITHOUT_CONVOLUTIONS = 2  # the recipe that suits inputs which are no pattern after all

_PEAKED_ONE_IN = 3  # of the candidates, which are adapted where an output is `floored`
_LEAST_ROWS_PER_GRADED_INPUT = 20
_LARGE_TABLE = 50_000  # rows, from which batches are twice as large
_HIDDEN_WITHOUT_INPUTS = (8,)  # such a network computes only constants


def _for_peaks(recipe: Recipe) -> Recipe:
    """Do without the shared scale, which would shrink to a peak and drag the other kernels in."""
    return replace(recipe, shared_scale=False, spread=1.0, own_gain=0.5, n_kernels=8)


def _for_skews(recipe: Recipe) -> Recipe:
    """Do without Student-t's tails, which a power would stretch until they carry the variance."""
    return replace(recipe, kernel="logistic")


def _affords_detail(shape: Shape) -> bool:
    """Return whether there are rows enough to learn the detail of every input."""
    return 0 < _LEAST_ROWS_PER_GRADED_INPUT * shape.graded <= shape.rows


def _sized(recipe: Recipe, shape: Shape) -> Recipe:
    """Adapt a recipe to the numbers of rows, inputs and outputs."""
    if shape.whole_table:
        affordable = max(shape.rows // _ROWS_PER_KERNEL, _LEAST_KERNELS)
        recipe = replace(recipe, n_kernels=min(recipe.n_kernels, affordable))
    batch_factor = 2 if shape.rows >= _LARGE_TABLE else 1
    return replace(
        recipe,
        start=recipe.start if shape.rows <= _MOST_KERNEL_ROWS else "linear",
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
    return replace(recipe, channels=_CHANNELS, dilations=dilations)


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


def _plan_for(shape: Shape) -> Lineup:
    if shape.whole_table:
        return _TABLE_PLANS[shape.rows < _SMALL_ROWS]
    if shape.framed and shape.rows >= _SMALL_ROWS:
        return _WINDOWS_PLAN
    if shape.outputs >= _WIDE_OUTPUTS:
        return _PLACED_PLAN if shape.placed else _WIDE_PLAN
    if shape.inputs and shape.rows < _TINY_ROWS:
        return _TINY_PLAN
    return _PLANS[shape.rows < _SMALL_ROWS, shape.outputs >= _MANY_OUTPUTS]


def candidates(shape: Shape, fixed: dict[str, Any]) -> tuple[list[Recipe], Lineup]:
    """Return the recipes to try, with the user's settings in each, and the plan that has them."""
    plan = _plan_for(shape)
    recipes = []
    for i, changes in enumerate(plan.recipes):
        recipe = Recipe(**changes)
        if shape.skewed and recipe.kernel == "student_t":
            recipe = _for_skews(recipe)
        if shape.peaked and i % _PEAKED_ONE_IN == 0 and not shape.whole_table:
            recipe = _for_peaks(recipe)
        recipe = replace(_sized(recipe, shape), **fixed)
        if not shape.inputs:
            recipe = replace(recipe, start="linear")
        if shape.grid and (shape.placed or i != _WITHOUT_CONVOLUTIONS):
            recipe = _with_convolutions(recipe, shape)
        if recipe.n_kernels == 1 or shape.framed:
            recipe = replace(recipe, shared_scale=True)
        if recipe.bandwidth_form != "full":
            recipe = replace(_tiling(recipe), **fixed)
        recipes.append(recipe)
    return recipes, plan

"""What "auto" tries."""

from dataclasses import replace
from typing import Any

from lightnson._nson.model.recipe import Recipe

from .costs import Shape

# Each suits a kind of data, and validation rows decide among them. The first must do well alone.
_CANDIDATES: tuple[dict[str, Any], ...] = (
    {"dropout": 0.05},
    # Steps and codes in the inputs.
    {"bins": 48, "dropout": 0.1},
    # Thin, curved or separate modes.
    {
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
    # Smooth and precise.
    {"kernel": "logistic", "weight_decay": 0.03, "learning_rate": 0.008, "n_kernels": 3},
    # Smooth in each input, but not linear.
    {"bins": 16, "input_noise": 0.08, "dropout": 0.1, "n_kernels": 5, "max_parents": 6},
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
_WIDE_CANDIDATES: tuple[dict[str, Any], ...] = (
    _WIDE | {"residual_parents": False, "weight_gain": 0.25},
    _WIDE | {"residual_parents": False},
    _WIDE | {"max_parents": 4},
    _WIDE | {"max_parents": 3, "n_kernels": 3, "own_gain": 0.25, "weight_gain": 0.25},
)


def candidates(shape: Shape, fixed: dict[str, Any]) -> list[Recipe]:
    """Return the recipes to try, the most useful first, with the user's settings in each."""
    recipes: list[Recipe] = []
    for changes in _WIDE_CANDIDATES if shape.wide else _CANDIDATES:
        recipe = Recipe(**changes)
        if shape.peaked and len(recipes) % 3 == 0:
            # A shared scale would shrink to the peak, and drag the other kernels' centres in.
            recipe = replace(recipe, shared_scale=False, spread=1.0, own_gain=0.5, n_kernels=8)
        bins = min(recipe.bins, 512 // max(shape.binnable, 1)) if shape.binnable else 0
        recipe = replace(
            recipe,
            bins=bins if bins >= 4 and shape.rows >= 20 * shape.binnable else 0,
            max_parents=min(recipe.max_parents, shape.outputs - 1),
            hidden=recipe.hidden if shape.inputs else (8,),
            batch_size=recipe.batch_size * (2 if shape.rows >= 50_000 else 1) * shape.batch_factor,
        )
        recipe = replace(recipe, **fixed)
        if recipe.n_kernels == 1:
            recipe = replace(recipe, shared_scale=True)
        if recipe.bandwidth_form != "full":
            # Centres that cannot follow their parents must tile the data instead.
            tiling: dict[str, Any] = {
                "n_kernels": max(recipe.n_kernels, 8),
                "spread": 1.0,
                "bias_rate": 1.0,
            }
            tiling |= dict.fromkeys(["weight_gain", "own_gain", "parent_gain"], 0.25)
            tiling["max_parents"] = min(recipe.max_parents, 2)
            recipe = replace(recipe, **tiling | fixed)
        recipes.append(recipe)
    return recipes

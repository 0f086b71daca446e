"""Boosted trees as peers. They give draws, but no log density."""

import numpy as np
from catboost import CatBoostRegressor
from treeffuser import Treeffuser

from benchmarks.comparison.fast_forest import FastForest
from benchmarks.comparison.scoring import Fitted
from benchmarks.tasks import Floats, Split

# CatBoost's usual rate at 1,000 trees, with room for more where the validation rows still gain.
CATBOOST_RATE = 0.08
MOST_TREES = 3_000  # for each output; also Treeffuser's default
PATIENCE_TREES = 50  # likewise
# Treeffuser's default number of noisy copies of each row. A third as many save time on long tables,
# but on the validation rows of `enb` they nearly double the error.
NOISY_COPIES = 30
LONG_TABLE_NOISY_COPIES = 10
LONG_TABLE_ROWS = 10_000
DIFFUSION_STEPS = 30  # its default of 50 is slower, and scored the same on those rows


def fit_catboost(rows: Split, seed: int) -> Fitted:
    """Boost each output's mean. A draw adds a whole row of the validation rows' residuals."""
    models = []
    for output in range(rows.y.shape[1]):
        model = CatBoostRegressor(
            iterations=MOST_TREES,
            learning_rate=CATBOOST_RATE,
            early_stopping_rounds=PATIENCE_TREES,
            thread_count=1,
            random_seed=seed,
            verbose=False,
            allow_writing_files=False,
        )
        validation = rows.x_validation, rows.y_validation[:, output]
        models.append(model.fit(rows.x, rows.y[:, output], eval_set=validation))

    def mean(x: Floats) -> Floats:
        return np.column_stack([model.predict(x, thread_count=1) for model in models])

    residuals = rows.y_validation - mean(rows.x_validation)
    rng = np.random.default_rng(seed)

    def sample(x: Floats, count: int) -> Floats:
        return mean(x) + rng.choice(residuals, size=(count, len(x)))

    return Fitted(sample, cut_off=_ran_out([model.tree_count_ for model in models]))


def fit_treeffuser(rows: Split, seed: int) -> Fitted:
    """Fit a diffusion whose score is boosted trees. It picks its own validation rows."""
    model = Treeffuser(
        n_repeats=LONG_TABLE_NOISY_COPIES if len(rows.y) >= LONG_TABLE_ROWS else NOISY_COPIES,
        n_estimators=MOST_TREES,
        early_stopping_rounds=PATIENCE_TREES,
        n_jobs=1,
        seed=seed,
        extra_lightgbm_params={"force_col_wise": True},  # or LightGBM chooses by a timing
    )
    model.fit(np.vstack([rows.x, rows.x_validation]), np.vstack([rows.y, rows.y_validation]))
    forests = model.score_model.models

    def sample(x: Floats, count: int) -> Floats:
        model.score_model.models = [FastForest(forest) for forest in forests]
        # All at once: Treeffuser would start each further batch from the same seed.
        return model.sample(x, count, n_parallel=count, n_steps=DIFFUSION_STEPS, seed=seed)

    return Fitted(sample, cut_off=_ran_out(model.n_estimators_true))


def _ran_out(trees_kept: list[int]) -> bool:
    """Return whether some output reached the limit on trees before its patience ended."""
    return max(trees_kept) + PATIENCE_TREES > MOST_TREES

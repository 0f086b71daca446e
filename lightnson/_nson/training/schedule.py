"""The learning rate's schedule: steady until validation stalls, then a decay to zero."""

from collections.abc import Callable

from lightnson._nson.model.recipe import Recipe

from .trainer import Trainer

_STEADY_SHARE = 0.5  # of `max_epochs`, at the most


def run_schedule(trainer: Trainer, recipe: Recipe, progress: Callable[[int], object]) -> None:
    """Step a trainer to its end. Without validation rows, that takes exactly `max_epochs`.

    `progress` is told of epochs that are done or no longer needed.
    """
    n_steady = best_epoch = 0
    stalled = False
    while n_steady < int(_STEADY_SHARE * recipe.max_epochs) and not stalled:
        n_steady += 1
        if trainer.epoch(1, 1) or not trainer.validates:
            best_epoch = n_steady
        stalled = n_steady - best_epoch >= recipe.patience
        progress(1)

    n_decaying = recipe.max_epochs - n_steady
    if stalled:
        trainer.rewind()
        n_decaying = min(n_decaying, max(best_epoch, recipe.patience // 2, 1))
    last_gain = 0
    for done in range(n_decaying):
        if trainer.epoch(1 - done / n_decaying, 1 - (done + 1) / n_decaying):
            last_gain = done + 1
        progress(1)
    trainer.history.overfitted = stalled and 2 * last_gain < n_decaying
    progress(recipe.max_epochs - n_steady - n_decaying)

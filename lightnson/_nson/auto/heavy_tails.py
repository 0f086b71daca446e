"""Keep one wild row from ruining the score of an ensemble whose kernels all have light tails."""

from dataclasses import replace

from lightnson._nson.model.ensemble import Ensemble

from .judging import LEAST_WEIGHT


def with_heavy_tails(model: Ensemble) -> Ensemble:
    """Return the model with a Student-t twin of its heaviest member, if it has no such member.

    The twin is too light to move a mean or an interval. But far out its log density falls by the
    logarithm of the distance, where the others' fall by the distance or its square.
    """
    if any(member.recipe.kernel == "student_t" for member in model.members):
        return model
    first = model.members[0]
    twin = first.rebuilt(replace(first.recipe, kernel="student_t"), first.layout.domains)
    return replace(
        model,
        members=[*model.members, twin],
        weights=[*(weight * (1 - LEAST_WEIGHT) for weight in model.weights), LEAST_WEIGHT],
        histories=[*model.histories, model.histories[0]],
        seen=[*model.seen, model.seen[0]],
    )

"""Which recipes get further members, with how much work, and what weight those then have."""

from typing import NamedTuple

import numpy as np

from lightnson.backends.arrays import Array

_MOST_MEMBERS = 6
_LEAST_MEMBERS = 2  # members are dropped in pairs, so that two cores stay busy
# The work that a further member should get, as a multiple of what its recipe's first one took.
# A recipe that had begun to overfit needs more members; one that had not, a longer fit.
_GROWTH_IF_OVERFITTED = 1.5
_GROWTH = 4.0
_MOST_SHORTFALL = 1.3  # if the members need more than this times the work, fewer are trained
_MOST_SURPLUS = 1.5  # no member gets more than this times what it needs
_DIVERGED_SHARE = 0.1  # of the weight that the member would else have


class Further(NamedTuple):
    """A member of the second round."""

    recipe: int  # its recipe's place in the first round
    work: float  # in the units of `costs.epoch_cost`
    growth: float  # the multiple of its recipe's first fit that it was meant to get


def apportion(weights: Array, count: int) -> list[int]:
    """Return `count` indices in proportion to the weights (Sainte-Laguë), the strongest first."""
    times_chosen = np.zeros(len(weights))
    chosen = []
    for _ in range(count):
        chosen.append(int(np.argmax(weights / (2 * times_chosen + 1))))
        times_chosen[chosen[-1]] += 1
    return chosen


def plan(weights: Array, spent: Array, overfitted: Array, work: float) -> list[Further]:
    """Share out the work that is left. The longest fit comes first, so that threads end together.

    Args:
        weights: What each of the first round's members earned on the validation rows.
        spent: The work that each of them took.
        overfitted: Whether each had begun to overfit.
        work: What the second round may take.
    """
    growth = np.where(overfitted, _GROWTH_IF_OVERFITTED, _GROWTH)
    needed = growth * spent
    chosen = apportion(weights, _MOST_MEMBERS)
    while len(chosen) > _LEAST_MEMBERS and needed[chosen].sum() > _MOST_SHORTFALL * work:
        chosen = chosen[:-2]
    chosen.sort(key=lambda recipe: -needed[recipe])
    share = min(work / needed[chosen].sum(), _MOST_SURPLUS)
    return [Further(i, min(needed[i] * share, work / _LEAST_MEMBERS), growth[i]) for i in chosen]


def share_weights(weights: Array, further: list[Further], longer: bool, diverged: Array) -> Array:
    """Return the weights of both rounds' members. Each recipe's is shared among its members.

    Args:
        weights: What each of the first round's members earned.
        further: The second round.
        longer: Whether its members did train for longer. If so, they count for more.
        diverged: For the members of both rounds, whether their training diverged.
    """
    recipes = np.array([*range(len(weights)), *(member.recipe for member in further)])
    shares = np.ones(len(recipes))
    if longer:
        shares[len(weights) :] = [member.growth for member in further]
    shares[diverged] *= _DIVERGED_SHARE
    return weights[recipes] * shares / np.bincount(recipes, shares)[recipes]

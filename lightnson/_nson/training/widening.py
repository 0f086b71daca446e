"""Widen a trained member as far as its validation rows ask for it.

A member fits its training rows more closely than new ones. In an ensemble, the members'
disagreement makes up for that. It does not for a lone member, nor where rows are alike within a
group or a period: there even the linear start fits too closely, and so do all members alike.
"""

from lightnson._nson.model.member import Member
from lightnson.backends.protocol import Backend

from .validation import Scorer, Validation

_STEP = 0.1  # in the log of the scale
_MOST_STEPS = 30
_LEAST_GAIN = 1.0  # nats over all the rows: what chance alone gives one more parameter (Akaike)


def widened(backend: Backend, member: Member, validation: Validation) -> Member:
    """Return the member with its outputs' scales raised while the validation rows gain by it."""
    step = _STEP * member.layout.mask("log_scale")

    def score(candidate: Member) -> float:
        return Scorer(backend, validation, candidate.on(backend), often=False)()

    best = member
    best_score = first_score = score(member)
    for _ in range(_MOST_STEPS):
        wider = best.with_weights(best.weights | {"head.bias": best.weights["head.bias"] + step})
        wider_score = score(wider)
        if not wider_score > best_score:
            break
        best = wider
        best_score = wider_score
    return best if (best_score - first_score) * len(validation.x) > _LEAST_GAIN else member

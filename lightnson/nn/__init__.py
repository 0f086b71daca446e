"""A small network and its optimizer, to train a `Head` with."""

from ._mlp import MLP
from ._optimizer import AdamW

__all__ = ["MLP", "AdamW"]

# Pickles name a class by its module. This one stays, wherever the code moves.
MLP.__module__ = AdamW.__module__ = __name__

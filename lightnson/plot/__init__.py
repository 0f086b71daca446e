"""Pictures of graphs, posteriors and fits. They need matplotlib: ``pip install ".[plot]"``.

Each function draws on the axes that it is given, or else on a new figure, and returns them.
Nothing is shown or saved until you call ``plt.show()`` or ``ax.figure.savefig(path)``.
"""

from ._diagnostics import calibration, history
from ._distribution import marginals, pairs
from ._fan import fan
from ._graph import graph

__all__ = ["calibration", "fan", "graph", "history", "marginals", "pairs"]

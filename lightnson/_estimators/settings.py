"""The estimator's arguments that concern training, checked before any work."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lightnson._base import checks, limits
from lightnson._graphs.graph import Graph, Structure, named_nodes
from lightnson._head.settings import HeadSettings, read_graph, read_head_settings

_OF_HEAD = "n_kernels", "kernel", "bandwidth_form", "learn_weights", "learn_bandwidths"
_STARTS = "linear", "kernel"


@dataclass(frozen=True)
class Settings:
    """What the user has decided."""

    fixed: dict[str, Any]  # the fields of `Recipe` that every member must have
    structure: Structure | None  # None where it is to be learned
    node_names: dict[str, tuple[int, ...]]
    n_members: int | None
    validation_fraction: float | None
    in_time: bool  # whether the last rows are held out, and not random ones
    transform: bool
    dtype: str
    framed: bool = False  # whether the rows are a forecaster's windows, each in its own frame

    def clustered(self, groups: object) -> bool:
        """Return whether rows come in groups or periods, within which they are alike.

        A forecaster's held-out windows are of all its series, and so are like new ones.
        """
        return (self.in_time or groups is not None) and not self.framed


def _read_fixed(params: Mapping[str, Any]) -> dict[str, Any]:
    """Return the members' settings, and their number, where those are not left as "auto"."""
    automatic = {name for name, value in params.items() if checks.is_text(value, "auto")}
    unset = automatic & {"n_kernels", "kernel"}
    given = [getattr(HeadSettings, name) if name in unset else params[name] for name in _OF_HEAD]
    fixed = {name: value for name, value in read_head_settings(*given).items() if name not in unset}
    chosen = {name: value for name, value in params.items() if name not in automatic}
    for name in "batch_size", "max_epochs", "patience", "n_members":
        if name in chosen:
            fixed[name] = checks.integer(f"{name}, unless it is 'auto',", chosen[name], 1)
    limits.refuse_count("members", fixed.get("n_members", 0), limits.MEMBERS)
    if "learning_rate" in chosen:
        fixed["learning_rate"] = checks.number("learning_rate", chosen["learning_rate"], 0)
    if "start" in chosen:
        fixed["start"] = checks.choice("start, unless it is 'auto',", chosen["start"], _STARTS)
    if "hidden" in chosen:
        fixed["hidden"] = checks.widths(chosen["hidden"])
    return fixed


def _read_fraction(fraction: Any) -> float | None:
    if checks.is_text(fraction, "auto"):
        return None
    if fraction != 0:
        return checks.number("validation_fraction, unless it is 0 or 'auto',", fraction, 0, 1)
    return fraction


def read_settings(params: Mapping[str, Any], output_names: Sequence[str]) -> Settings:
    """Check the constructor's arguments."""
    fixed = _read_fixed(params)
    # Each output has a shift and a scale at least. The exact count needs the data to be measured.
    widths = *fixed.get("hidden", ()), 2 * len(output_names)
    least = sum(a * b for a, b in itertools.pairwise(widths))
    what = "or more parameters in one member (fewer hidden units need less)"
    limits.refuse_count(what, least, limits.PARAMETERS)
    n_members = fixed.pop("n_members", None)
    fraction = _read_fraction(params["validation_fraction"])
    split = checks.choice("validation_split", params["validation_split"], ("random", "last"))
    graph = params["graph"]
    structure, fixed_by_graph = read_graph(graph, output_names)
    transform = checks.choice("output_transform", params["output_transform"], ("auto", None))
    return Settings(
        fixed=fixed | fixed_by_graph,
        structure=structure,
        node_names=named_nodes(graph, output_names) if isinstance(graph, Graph) else {},
        n_members=n_members,
        validation_fraction=fraction,
        in_time=split == "last",
        transform=bool(transform),
        dtype=checks.float_type(params["dtype"]),
    )

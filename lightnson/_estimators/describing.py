"""What a fitted model prints: what it has inferred, and how to say otherwise."""

import math
from collections import defaultdict

import numpy as np

from lightnson._base.checks import listed
from lightnson._outputs.outputs import Outputs
from lightnson._outputs.point_mass import PointMassOutput
from lightnson._outputs.real import RealOutput

from .ensemble import Ensemble

_MOST_LINES = 12  # of outputs


def _details(outputs: Outputs, j: int) -> list[str]:
    """Return an output's kind, and its classes or else its step, its ends and its masses."""
    output = outputs.columns[j]
    dates = outputs.date_type(j)
    if output.labels:
        return [f"{output.shown_kind} of {listed(output.labels.values)}"]

    def spelt(value: float) -> str:
        return str(dates.to_objects(np.array([value]))[0]) if dates else f"{value:g}"

    low, high = output.support
    found = [f"{output.shown_kind} ({dates.form})" if dates else output.shown_kind]
    if isinstance(output, PointMassOutput) and not output.peak_width:
        found[0] += f" at {listed(output.masses, spelt)}"
    if output.step:
        lattice = output.lattice if isinstance(output, RealOutput) else None  # as draws have it
        found.append(f"in steps of {(lattice or output).step:g}" + " seconds" * bool(dates))
    elif output.classes is not None:
        return [*found, f"with the values {listed(output.classes.tolist(), spelt)}"]
    words = ("from", low), ("to" if math.isfinite(low) else "up to", high)
    ends = [f"{word} {spelt(end)}" for word, end in words if math.isfinite(end)]
    return [*found, " ".join(ends)] if ends else found


def _inputs(model: Ensemble) -> list[str]:
    by_kind = defaultdict(list)
    for label, kind in model.inputs.kinds.items():
        by_kind[f"{kind}, not used" if kind in ("constant", "identifier") else kind].append(label)
    return [f"  {kind}: {listed(labels, str)}" for kind, labels in by_kind.items()]


def described(model: Ensemble, remedies: str) -> list[str]:
    """Return the lines. `remedies` are the arguments that overrule what was inferred of outputs."""
    outputs = model.outputs
    names = model.output_names[:_MOST_LINES]
    rows = f" on {model.n_rows:,} rows" * bool(model.n_rows)
    lines = [f"Fitted{rows}. Outputs" + f" (to overrule, set {remedies})" * bool(remedies) + ":"]
    lines += [f"  {name}: {', '.join(_details(outputs, j))}" for j, name in enumerate(names)]
    if len(outputs) > len(names):
        lines.append(f"  and {len(outputs) - len(names)} more, in output_kinds_")
    if model.inputs.columns:
        lines += ["Inputs (to overrule, set categorical=):", *_inputs(model)]
    return lines

"""Write api.md from the docstrings: ``make api``. A test fails while it is out of date."""

import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import lightnson as ln

PAGE = Path(__file__).with_name("api.md")
SECTIONS = {
    "Tables of outputs": "NSON NSONClassifier NSONImputer Posterior Between Graph learn_graph "
    "Grid windows KernelMixture MixtureGradient load",
    "The head, and a network": "Head nn.MLP nn.AdamW",
    "Discrete outputs": "FactorGraph Marginals Labeling Potts TruncatedLinear TruncatedQuadratic "
    "Spring read_bif read_uai read_uai_evidence write_uai CRF FeatureGraph LogLinear",
    "Forecasts": "Forecaster Forecast",
    "Plots": "plot " + " ".join(f"plot.{name}" for name in ln.plot.__all__),
}
# Users do not make these.
RESULTS = ln.Posterior, ln.Forecast, ln.MixtureGradient, ln.Marginals, ln.Labeling
INTRODUCTION = """\
# API reference

Everything here is reached from `import lightnson as ln`, and stays [supported](limits.md);
so does `ln.__version__`. All else is private. `n` counts rows, `D` outputs and `N` kernels.
The pairwise forms are immutable, and have their arguments as attributes.
The examples also assume `import numpy as np`.
This page is made from the docstrings, by `make api`.
"""


def signature(function: Any) -> str:
    """Return the parameters, without `self` and annotations."""
    parameters = inspect.signature(function).parameters.values()
    kept = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return str(inspect.Signature(kept))


def markdown(thing: Any) -> str:
    """Return a docstring, with its arguments as a list and its example as code."""
    paragraphs = []
    for text in (inspect.getdoc(thing) or "").split("\n\n"):
        title, _, entries = text.partition(":\n")
        if title in ("Args", "Attributes"):
            text = re.sub(r"^(\w+):", r"- `\1`:", textwrap.dedent(entries), flags=re.MULTILINE)
            text = f"{title.replace('Args', 'Arguments')}:\n\n{text}"
        paragraphs.append(f"```pycon\n{text}\n```" if text.startswith(">>>") else text)
    return "\n\n".join(paragraphs)


def public_attributes(cls: type) -> list[str]:
    """Return the names that lightnson's own classes give this one, each once and its own first."""
    bases = [base for base in cls.__mro__ if base.__module__.startswith("lightnson")]
    names = dict.fromkeys(name for base in bases for name in vars(base))
    return [name for name in names if not name.startswith("_")]


def entry(name: str) -> Iterator[str]:
    """Yield the paragraphs for one public name, and for its methods and properties."""
    thing: Any = ln
    for part in name.split("."):
        thing = getattr(thing, part)
    if not inspect.ismodule(thing):
        yield f"### {name}"
        if thing not in RESULTS:
            yield f"`{name}{signature(thing)}`"
    yield markdown(thing)
    for attribute in public_attributes(thing) if inspect.isclass(thing) else ():
        member = getattr(thing, attribute, None)
        if isinstance(member, property):
            yield f"**`{name}.{attribute}`**: {markdown(member)}"
        elif inspect.isroutine(member):
            yield f"**`{name}.{attribute}{signature(member)}`**: {markdown(member)}"


def page() -> str:
    """Return the whole reference."""
    contents, body = [], []
    for title, names in SECTIONS.items():
        links = (f"[{n}](#{n.lower().replace('.', '')})" for n in names.split() if n != "plot")
        contents.append(f"- {title}: {', '.join(links)}")
        body += [f"## {title}", *(text for name in names.split() for text in entry(name))]
    return "\n\n".join([INTRODUCTION.strip(), "\n".join(contents), *body]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")

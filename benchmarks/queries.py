"""What the posterior's queries are worth on real data, and what each engine costs."""

import time
import warnings
from collections.abc import Callable
from functools import cache

import numpy as np
import report
from tasks import Task, load_task

import lightnson as ln

parser = report.parser(__doc__)
parser.add_argument("--parts", nargs="+", default=["pose", "patches", "engines"])
args = parser.parse_args()


@cache
def fitted(name: str) -> tuple[ln.NSON, Task]:
    """Return the default model of a task."""
    task = load_task(name, args.data)
    return ln.NSON(random_state=0, backend=args.backend, verbose=False).fit(task.x, task.y), task


def timed(work: Callable[[], np.ndarray]) -> tuple[np.ndarray, float]:
    """Return a result, and the seconds that it took."""
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def pose() -> None:
    """Print what evidence, and partly labelled rows, add."""
    model, (x, y, x_test, y_test) = fitted("pose")
    with np.load(args.data / "tasks" / "pose.npz") as file:
        names, x_more, y_more = file["y_names"], file["x_partial"], file["y_partial"]
    wrists, arms = (
        [j for j, name in enumerate(names) if name[1:4] in part]
        for part in (["wri"], ["elb", "sho"])
    )
    assert (len(wrists), len(arms)) == (4, 8)
    prior = model.posterior(x_test)
    given = prior.condition({j: y_test[:, j] for j in arms})
    before, after = (p.marginal(wrists).log_prob(y_test[:, wrists]).mean() for p in (prior, given))
    more = ln.NSON(**model.get_params()).fit(np.vstack([x, x_more]), np.vstack([y, y_more]))
    scores = [f"{m.score(x_test, y_test):.2f}" for m in (model, more)]
    rows = [
        ["wrists, given elbows and shoulders", f"{before:.2f}", f"{after:.2f}"],
        [f"all joints, with {len(y_more)} partly labelled poses", *scores],
    ]
    report.print_table(["`pose`: log density of", "without", "with"], rows)


def patches() -> None:
    """Print the error on half of the pixels, before and after seeing the other half."""
    task = load_task("patches", args.data)
    model = ln.NSON(n_members=1, random_state=0, backend=args.backend).fit(task.x, task.y)
    y, prior = task.y_test[:100], model.posterior(task.x_test[:100])
    hidden = np.random.default_rng(0).permuted(np.tile([True, False], (100, 50)), axis=1)
    means = prior.mean(), prior.condition(np.where(hidden, np.nan, y)).mean()
    errors = [f"{np.sqrt(np.mean((mean - y)[hidden] ** 2)):.4f}" for mean in means]
    report.print_table(["`patches`", "without", "with"], [["error, given the other half", *errors]])


def engines() -> None:
    """Print both engines' error and speed, on a model that both can answer for."""
    task = load_task("sarcos", args.data)
    model = ln.NSON(
        graph="tree", bandwidth_form="block", n_members=1, random_state=0, backend=args.backend
    )
    x, levels = task.x_test[:64], [0.05, 0.5, 0.95]
    finest = model.fit(task.x, task.y).posterior(x, tol=1e-5)
    truth, std, rows = finest.quantile(levels), finest.std(), []
    for method, tol in [("exact", None), *(("particles", tol) for tol in (0.04, 0.01, 0.003))]:
        posterior = model.posterior(x, tol=tol)
        # The engine is not the user's choice, so the benchmark reaches inside to force it.
        vars(posterior._query)["exact_rows"] = np.full(len(x), method == "exact")
        found, seconds = timed(lambda posterior=posterior: posterior.quantile(levels))
        error = np.sqrt(np.mean(((found - truth) / std) ** 2))
        rows.append([method, tol or "default", f"{error:.1g}", f"{len(x) / seconds:,.0f}"])
    report.print_table(["engine", "tol", "quantiles' error in deviations", "rows a second"], rows)


if __name__ == "__main__":
    warnings.simplefilter("once", UserWarning)
    print(report.machine())
    for part in args.parts:
        {f.__name__: f for f in (pose, patches, engines)}[part]()

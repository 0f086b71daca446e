"""The training step and its density kernel, beside the reference backend, PyTorch and JAX.

The model is a chain of scalar nodes with Gaussian kernels, all six parameters of each kernel
predicted, behind two layers of 128. Every contender runs in a process of its own, in turns.
"""

import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import report
from benchmarks.speed import step_peers
from benchmarks.speed.step_peers import DECAY, RATE, STEPS_PER_WAIT
from lightnson._estimators.member import Member
from lightnson._estimators.recipe import Recipe
from lightnson._estimators.training.jobs import start_member
from lightnson._estimators.training.rows import Sample
from lightnson._estimators.training.steps import Steps
from lightnson._graphs.graph import fixed_structure
from lightnson._outputs.maps import OutputMap
from lightnson._outputs.outputs import Outputs
from lightnson._outputs.real import RealOutput
from lightnson.backends import get_backend, threads
from lightnson.backends.protocol import Backend, Batch
from lightnson.nn._features import plan_features
from lightnson.nn._optimizer import FlatAdamW

SHAPES = {"small": (16, 8, 8), "medium": (100, 100, 16), "large": (100, 100, 100)}  # F, D, N
PEERS = ("torch", "compile", "jax")
BATCH = 128


def problem(shape: str) -> tuple[Member, tuple[Any, Any, Any]]:
    """Return a member with random weights, and a batch."""
    (f, d, n), rng = SHAPES[shape], np.random.default_rng(0)
    recipe = Recipe(
        n_kernels=n,
        kernel="gaussian",
        hidden=(128, 128),
        residual_parents=False,
        tie_scales=False,
        parent_gain=0.25,
        slope_gain=0.25,
    )
    x, y = rng.normal(size=(1000, f)), rng.normal(size=(1000, d))
    features, sample = plan_features(x, [0] * f), Sample(x, y, np.ones(1000))
    outputs = Outputs([RealOutput(OutputMap(0.0, 1.0))] * d, None, False)
    chain = fixed_structure("chain", d)
    member = start_member(recipe, chain, features, sample, outputs, "float32", rng)
    member.weights["head.weight"][:] = rng.normal(0, 0.02, member.weights["head.weight"].shape)
    batch = x[:BATCH], y[:BATCH].T, np.full(BATCH, 1 / BATCH)
    return member, tuple(np.ascontiguousarray(part, np.float32) for part in batch)


def export(shape: str, path: Path) -> None:
    """Write the problem as dense arrays for the peers, with our loss and gradient to check."""
    member, batch = problem(shape)
    layout, gradients = (
        member.layout,
        {name: np.empty_like(w) for name, w in member.weights.items()},
    )
    value = member.gradient(get_backend("cpu"), batch, gradients)
    # Row -1 stands for what the root lacks, and reads zeros.
    kernel_rows, node_rows = (
        np.full((6, layout.n_kernels, len(layout.nodes)), -1),
        np.full((4, len(layout.nodes)), -1),
    )
    frame = np.zeros((3, len(layout.nodes)), np.float32)
    for j, (node, rows) in enumerate(zip(layout.nodes, layout.rows, strict=True)):
        kernel_rows[:3, :, j] = rows.logit, rows.centre[-1], rows.log_bandwidth[-1]
        node_rows[:2, j], frame[0, j] = (rows.shift[-1], rows.log_scale[-1]), node.frame[-1, -1]
        if node.parents:
            kernel_rows[3:, :, j] = rows.centre[0], rows.log_bandwidth[0], rows.slope[1][0]
            node_rows[2:, j], frame[1:, j] = (rows.shift[0], rows.log_scale[0]), node.frame[::-1, 0]

    def dense(arrays: dict[str, Any]) -> dict[str, Any]:
        arrays, source = dict(arrays), np.append(layout.tables.source, -1)
        bias = np.pad(arrays.pop("head.bias"), (0, 1))
        weight = np.pad(arrays.pop("head.weight"), ((0, 1), (0, 0)))
        arrays |= {"kernel.bias": bias[kernel_rows], "kernel.weight": weight[source[kernel_rows]]}
        return arrays | {"node.bias": bias[node_rows], "node.weight": weight[source[node_rows[:2]]]}

    truth = {f"gradient/{name}": array for name, array in dense(gradients).items()}
    weights = {f"weights/{name}": array for name, array in dense(member.weights).items()}
    np.savez(path, x=batch[0], y=batch[1], frame=frame, value=value, **weights, **truth)


def _ones(backend: Backend, *shape: int) -> Any:
    return backend.full(shape, 1, np.float32)


def time_products(backend: Backend, member: Member) -> float:
    """Time a step's matrix products alone, with the BLAS on all cores."""
    work = []
    for name, weight in member.weights.items():
        if weight.ndim == 2:
            m, k = weight.shape
            inputs = _ones(backend, k, BATCH)
            outputs = _ones(backend, m, BATCH)
            work.append((weight, inputs, _ones(backend, m, BATCH)))
            work.append((outputs, inputs.T, _ones(backend, m, k)))
            if name not in ("layer0.weight", "path"):  # x needs no gradient
                work.append((weight.T, outputs, _ones(backend, k, BATCH)))

    def products() -> None:
        for a, b, out in work:
            np.dot(a, b, out=out)

    return report.median_seconds(products)


def time_head(shape: str, name: str) -> float:
    """Time the public `value_and_grad` on the same density, with its checks and its units."""
    member, (x, y, _) = problem(shape)
    backend = get_backend(name)
    layout = member.layout
    parameters = member.forward(get_backend("numpy"), x, None)
    shifts = layout.tables.source[np.concatenate([rows.shift for rows in layout.rows])]
    parameters.predicted[shifts[shifts >= 0]] += parameters.offset[shifts >= 0]
    head = member.head
    head._backend_name = name
    theta = backend.to_device(parameters.predicted).T  # laid out as `ln.nn.MLP` leaves it
    rows = backend.to_device(y.T.copy())
    (found,) = backend.to_host([head.log_prob(theta, rows)])
    expected = get_backend("numpy").log_prob(
        layout, member.forward(get_backend("numpy"), x, None), y[..., None]
    )
    np.testing.assert_allclose(found, expected.sum(axis=0)[:, 0], rtol=1e-4)
    return report.median_seconds(lambda: backend.to_host([head.value_and_grad(theta, rows)[0]]))


def time_ours(shape: str, name: str) -> dict[str, float]:
    """Time a backend's density with its gradient, and its whole step as a fit takes it."""
    member, batch = problem(shape)
    backend = get_backend(name)
    batch = Batch(*map(backend.to_device, batch))
    rates_and_decays = dict.fromkeys(member.weights, (1.0, DECAY))
    optimizer = FlatAdamW(backend, member.weights, rates_and_decays, 1.0, 100)
    member = member.on(backend, optimizer.weights)
    theta = member.forward(backend, batch.features, None)
    n_steps = STEPS_PER_WAIT["cuda" if name == "gpu" else "cpu"]
    rows = backend.to_device(np.arange(n_steps * BATCH) % BATCH)
    block = Batch(batch.features[rows], batch.y[:, rows].copy(), batch.weights[rows])
    order = np.arange(len(rows))
    steps = Steps(backend, member, optimizer, block, BATCH, np.random.default_rng(0))

    def seconds(work: Callable[[], Any]) -> float:
        return report.median_seconds(lambda: backend.to_host([work()]))  # waits for a device

    with threads.serial_blas():
        density = seconds(lambda: backend.log_prob_grad(member.layout, theta, *batch[1:])[0][0])
        step = seconds(lambda: steps.take(order, np.full(n_steps, RATE))) / n_steps
    times = {"density": density, "step": step, "head": time_head(shape, name)}
    return times | {"products": time_products(backend, member)} if name == "cpu" else times


def measure(
    shape: str, ours: Sequence[str], peers: Sequence[str], python: str, turns: int
) -> dict[tuple[str, str], float]:
    """Return the median seconds by measure and contender. `python` has the peers installed."""
    times: dict[tuple[str, str], list[float]] = {}
    device = "cuda" if "gpu" in ours else "cpu"
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "problem.npz"
        export(shape, path)
        commands = {
            n: [sys.executable, "-m", __spec__.name, "--shapes", shape, "--only", n] for n in ours
        }
        commands |= {
            name: [python, "-m", step_peers.__name__, name, path, device] for name in peers
        }
        for _ in range(turns):
            for name, command in commands.items():
                for work, seconds in json.loads(subprocess.check_output(command)).items():
                    times.setdefault((work, name), []).append(seconds)
    return {key: float(np.median(values)) for key, values in times.items()}


def main() -> None:
    """Run the contenders on the CPU in turns, and print the medians. `gpu.py` uses a card."""
    parser = report.parser(__doc__, data=False)
    parser.add_argument("--peers", help="the Python of the peers' environment")
    parser.add_argument("--rivals", nargs="+", default=PEERS, choices=PEERS)
    parser.add_argument("--shapes", nargs="+", default=list(SHAPES))
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--only", help="time this backend here, and print JSON")
    args = parser.parse_args()
    if args.only:
        print(json.dumps(time_ours(args.shapes[0], args.only)))
        return

    ours = args.backend or "cpu"
    peers = args.rivals if args.peers else ()
    times = {s: measure(s, [ours, "numpy"], peers, args.peers, args.turns) for s in args.shapes}

    def row(work: str, shape: str) -> list[str]:
        ms = {key: 1000 * seconds for key, seconds in times[shape].items()}
        own = ms[work, ours]
        rivals = [ms.get((work, n)) or ms["density", n] for n in ("numpy", *peers)]
        others = [f"{rival:.3g} ({rival / own:.1f}×)" for rival in rivals]
        products = ms.get(("products", ours)) if work == "step" else None
        return [f"{work}, {shape}", f"{own:.3g}", *others, f"{products:.3g}" if products else ""]

    print(report.machine())
    rows = [row(work, shape) for work in ("density", "head", "step") for shape in args.shapes]
    report.print_table(["ms", ours, "numpy", *peers, "products alone"], rows)


if __name__ == "__main__":
    main()

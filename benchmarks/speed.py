"""The training step and its density kernel, beside the reference backend, PyTorch and JAX.

The model is a chain of scalar nodes with Gaussian kernels, all six parameters of each kernel
predicted, behind two layers of 128. Every contender runs in a process of its own, in turns.
"""

import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import report

from lightnson._graphs.graph import fixed_structure
from lightnson._networks.features import plan_features
from lightnson._networks.optimizer import AdamW
from lightnson._nson.model.member import Member
from lightnson._nson.model.recipe import Recipe
from lightnson._nson.training.sample import Sample
from lightnson._nson.training.start import start_member
from lightnson.backends import get_backend, threads
from lightnson.backends.protocol import Batch

SHAPES = {"small": (16, 8, 8), "medium": (100, 100, 16), "large": (100, 100, 100)}  # F, D, N
PEERS = ("torch", "compile", "jax")
BATCH, RATE, DECAY = 128, 1e-4, 0.1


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
    features, sample = plan_features(x, [0] * f, 0), Sample(x, y, np.ones(1000))
    member = start_member(recipe, fixed_structure("chain", d), features, sample, "float32", rng)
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


def time_ours(shape: str, name: str) -> dict[str, float]:
    """Time a backend's density with its gradient, its whole step, and the step's products."""
    (member, batch), backend = problem(shape), get_backend(name)
    batch, settings = Batch(*map(backend.to_device, batch)), (1.0, DECAY)
    optimizer = AdamW(backend, member.weights, dict.fromkeys(member.weights, settings), 1.0, 100)
    matrices = {name: w.shape for name, w in member.weights.items() if w.ndim == 2}
    member = member.on(backend, optimizer.weights)
    theta = member.forward(backend, batch.features)

    def seconds(work: Callable[[], Any]) -> float:
        return report.median_seconds(lambda: backend.to_host([work()]))  # waits for a device

    def step() -> Any:
        member.gradient(backend, batch, optimizer.gradients)
        return optimizer.step(RATE)

    with threads.serial_blas():
        density = seconds(lambda: backend.log_prob_grad(member.layout, theta, *batch[1:])[0][0])
        times = {"density": density, "step": seconds(step)}

    # The same products with the BLAS on all cores, each forward and twice backward.
    arrays = {
        name: [backend.to_device(np.ones(s, "f4")) for s in [(m, k), (k, BATCH), (m, BATCH)] * 2]
        for name, (m, k) in matrices.items()
    }

    def products() -> Any:
        for name, (weight, inputs, outputs, *results) in arrays.items():
            backend.xp.dot(weight, inputs, out=results[2])
            backend.xp.dot(outputs, inputs.T, out=results[0])
            if name not in ("layer0.weight", "path"):  # x needs no gradient
                backend.xp.dot(weight.T, outputs, out=results[1])
        return results[0][0]

    return times | {"products": seconds(products)}


def main() -> None:
    """Run the contenders in turns, and print the medians."""
    parser = report.parser(__doc__, data=False)
    parser.add_argument("--peers", help="the Python of the peers' environment")
    parser.add_argument("--shapes", nargs="+", default=list(SHAPES))
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--only", help="time this backend here, and print JSON")
    args = parser.parse_args()
    if args.only:
        print(json.dumps(time_ours(args.shapes[0], args.only)))
        return

    ours, times = args.backend or "cpu", {}
    with tempfile.TemporaryDirectory() as folder:
        for shape in args.shapes:
            export(shape, path := Path(folder) / "problem.npz")
            commands = {
                name: [sys.executable, __file__, "--shapes", shape, "--only", name]
                for name in (ours, "numpy")
            }
            device, peers = ("cuda", PEERS[:2]) if ours == "gpu" else ("cpu", PEERS)
            peers = peers if args.peers else ()
            script = Path(__file__).with_name("speed_peers.py")
            commands |= {name: [args.peers, script, name, path, device] for name in peers}
            for _ in range(args.turns):
                for name, command in commands.items():
                    for measure, seconds in json.loads(subprocess.check_output(command)).items():
                        times.setdefault((measure, shape, name), []).append(seconds)

    print(report.machine())
    median = {key: 1000 * np.median(values) for key, values in times.items()}
    rows = []
    for measure in "density", "step":
        for shape in args.shapes:
            own = median[measure, shape, ours]
            others = [median[measure, shape, name] for name in list(commands)[1:]]
            limit = median["products", shape, ours]
            rows.append(
                [
                    f"{measure}, {shape}",
                    f"{own:.3g}",
                    *(f"{t:.3g} ({t / own:.1f}×)" for t in others),
                ]
            )
            rows[-1].append(f"{limit:.3g} ({own / limit:.2f})" if measure == "step" else "")
    report.print_table(["ms", *commands, "products alone (our step over them)"], rows)


if __name__ == "__main__":
    main()

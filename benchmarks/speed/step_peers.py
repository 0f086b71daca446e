"""The model of `step.py` in PyTorch and JAX, checked against our loss and gradient, and timed."""

import json
import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.report import median_seconds

RATE, DECAY, BETAS, LIMIT = 1e-4, 0.1, (0.9, 0.99), 8.0
STEPS_PER_WAIT = {"cpu": 1, "cuda": 64}  # a card is kept busy, as it is through an epoch
Arrays = dict[str, Any]


class Model:
    """The mathematics, for either library. Arrays are batch last, which is faster in both."""

    def __init__(self, xp: Any, silu: Any, logsumexp: Any, data: Arrays) -> None:
        self.xp, self.silu, self.logsumexp = xp, silu, logsumexp
        self.x, self.y, self.frame = data["x"], data["y"], data["frame"][..., None]
        self.has_parent = self.frame[2] != 0

    def theta(self, w: Arrays) -> tuple[Any, Any]:
        """Return the kernels' predicted parameters (6, N, D, n) and the nodes' (2, D, n)."""
        h = self.silu(w["layer0.weight"] @ self.x.T + w["layer0.bias"][:, None])
        h = h + self.silu(w["layer1.weight"] @ h + w["layer1.bias"][:, None])
        kernels, nodes = (
            (weight.reshape(-1, len(h)) @ h).reshape(*weight.shape[:-1], -1)
            for weight in (w["kernel.weight"], w["node.weight"])
        )
        return kernels, self.xp.stack([nodes[0] + w["path"] @ self.x.T, nodes[1]])

    def density(self, kernels: Any, nodes: Any, kernel_bias: Any, node_bias: Any) -> Any:
        """Return the mean log density."""
        xp, (own, follow, scale), base = self.xp, self.frame, node_bias[..., None]
        logit, centre, width, parent_centre, parent_width, slope = (
            kernel_bias[..., None] + 0.25 * kernels
        )
        width, parent_width = xp.clip(width, -LIMIT, LIMIT), xp.clip(parent_width, -LIMIT, LIMIT)
        parent, log_scale = xp.roll(self.y, 1, 0), xp.clip(nodes[1] + base[1], -LIMIT, LIMIT)
        d = ((scale * parent - base[2]) * xp.exp(-base[3]) - parent_centre) * self.has_parent
        gate = logit - 0.5 * (d * xp.exp(-parent_width)) ** 2 - parent_width * self.has_parent
        v = (own * self.y + follow * parent - nodes[0] - base[0]) * xp.exp(-log_scale)
        u = (v - centre - slope * d) * xp.exp(-width)
        mixture = self.logsumexp(gate - 0.5 * u**2 - width, 0) - self.logsumexp(gate, 0)
        return (mixture - log_scale + xp.log(own / math.sqrt(2 * math.pi))).sum(0).mean()

    def value(self, w: Arrays) -> Any:
        """Return the mean log density, from the weights."""
        return self.density(*self.theta(w), w["kernel.bias"], w["node.bias"])


def check(value: Any, gradients: Arrays, data: Arrays) -> None:
    """Stop unless this is the loss and the gradient that lightnson has."""
    np.testing.assert_allclose(value, data["value"], rtol=1e-5)
    for name, gradient in gradients.items():
        ours = data[f"gradient/{name}"]
        np.testing.assert_allclose(gradient, ours, atol=1e-4 * np.abs(ours).max(), err_msg=name)


def with_torch(
    data: Arrays, weights: Arrays, compiled: bool, device: str
) -> dict[str, Callable[[], Any]]:
    """Return the two pieces of work in PyTorch."""
    import torch

    tensors = {name: torch.tensor(data[name], device=device) for name in ("x", "y", "frame")}
    model = Model(torch, torch.nn.functional.silu, torch.logsumexp, tensors)
    w = {name: torch.tensor(a, device=device, requires_grad=True) for name, a in weights.items()}
    value, density = (torch.compile(f) if compiled else f for f in (model.value, model.density))
    (found := value(w)).backward()
    check(found.item(), {name: tensor.grad.cpu() for name, tensor in w.items()}, data)
    theta = [
        *(t.detach().requires_grad_() for t in model.theta(w)),
        w["kernel.bias"],
        w["node.bias"],
    ]
    values = list(w.values())
    average = [tensor.detach().clone() for tensor in values]
    optimizer = torch.optim.AdamW(
        values, RATE, BETAS, weight_decay=DECAY, maximize=True, fused=True
    )

    def step() -> None:
        optimizer.zero_grad()
        value(w).backward()
        torch.nn.utils.clip_grad_norm_(values, 1.0, foreach=True)
        optimizer.step()
        with torch.no_grad():
            torch._foreach_lerp_(average, values, 0.01)

    wait = torch.get_device_module(device).synchronize
    return {
        "density": lambda: (torch.autograd.grad(density(*theta), theta), wait()),
        "step": lambda: ([step() for _ in range(STEPS_PER_WAIT[device])], wait()),
    }


def with_jax(data: Arrays, weights: Arrays, device: str) -> dict[str, Callable[[], Any]]:
    """Return the two pieces of work in JAX, and for a card also the steps in a compiled loop."""
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_platforms", device)
    jax.config.update("jax_default_matmul_precision", "highest")  # float32, as the others have
    n_steps = STEPS_PER_WAIT[device]

    arrays = {name: jnp.asarray(data[name]) for name in ("x", "y", "frame")}

    def model(batch: Arrays) -> Model:  # the batch is an argument, or it would be folded in
        return Model(jnp, jax.nn.silu, jax.nn.logsumexp, batch)

    w = jax.tree.map(jnp.asarray, weights)
    gradient = jax.value_and_grad(lambda w, batch: model(batch).value(w))
    check(*jax.jit(gradient)(w, arrays), data)
    theta = (*model(arrays).theta(w), w["kernel.bias"].copy(), w["node.bias"].copy())
    density = jax.jit(jax.value_and_grad(lambda theta, batch: model(batch).density(*theta)))

    def update(state: Any, batch: Arrays) -> Any:
        (w, first, second, average, count), (b1, b2), each = state, BETAS, jax.tree.map
        g = gradient(w, batch)[1]
        clip = 1 / jnp.maximum(jnp.sqrt(sum(jnp.vdot(a, a) for a in g.values())), 1)
        first = each(lambda m, a: b1 * m + (1 - b1) * clip * a, first, g)
        second = each(lambda v, a: b2 * v + (1 - b2) * (clip * a) ** 2, second, g)

        def moved(p: Any, m: Any, v: Any) -> Any:
            direction = m / (1 - b1**count) / (jnp.sqrt(v / (1 - b2**count)) + 1e-8)
            return p + RATE * (direction - DECAY * p)

        w = each(moved, w, first, second)
        return w, first, second, each(lambda a, p: a + 0.01 * (p - a), average, w), count + 1

    def loop(state: Any, batch: Arrays) -> Any:
        return jax.lax.fori_loop(0, n_steps, lambda _, state: update(state, batch), state)

    state = [(w, *(jax.tree.map(f, w) for f in (jnp.zeros_like, jnp.zeros_like, jnp.copy)), 1.0)]

    def calling(function: Any, times: int) -> Callable[[], Any]:
        compiled = jax.jit(function, donate_argnums=0)

        def run() -> None:
            for _ in range(times):
                state[0] = compiled(state[0], arrays)
            jax.block_until_ready(state[0])

        return run

    work = {
        "density": lambda: jax.block_until_ready(density(theta, arrays)),
        "step": calling(update, n_steps),
    }
    return work | {"loop": calling(loop, 1)} if device == "cuda" else work


def main() -> None:
    """Time one contender ("torch", "compile" or "jax") on an exported problem, on a device."""
    name, path, device = sys.argv[1:]
    data = dict(np.load(path))
    weights = {key.partition("/")[2]: a for key, a in data.items() if key.startswith("weights/")}
    if name == "jax":
        work = with_jax(data, weights, device)
    else:
        work = with_torch(data, weights, name == "compile", device)
    times = {measure: median_seconds(f) for measure, f in work.items()}
    for measure in times.keys() - {"density"}:
        times[measure] /= STEPS_PER_WAIT[device]
    print(json.dumps(times))


if __name__ == "__main__":
    main()

"""Run the PyTorch and JAX code of docs/head.md: each library's gradient check, and a short fit."""

import re
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.test_util import check_grads

import lightnson as ln

PAGE = Path(__file__).parents[1] / "docs" / "head.md"
STEPS = 300


def with_torch(layer: Any, head: ln.Head, x: Any, y: Any) -> float:
    """Check the layer's gradient, and return the mean log density after training."""
    x, y = torch.tensor(x), torch.tensor(y)
    torch.manual_seed(0)
    theta = 0.3 * torch.randn(3, head.n_parameters, dtype=torch.float64)
    torch.autograd.gradcheck(lambda t: layer.apply(t, y[:3], head), theta.requires_grad_())
    last = torch.nn.Linear(32, head.n_parameters)
    network = torch.nn.Sequential(torch.nn.Linear(1, 32), torch.nn.SiLU(), last).double()
    for weights in last.parameters():
        torch.nn.init.zeros_(weights)
    optimizer = torch.optim.Adam(network.parameters(), 0.01)
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss = -layer.apply(network(x), y, head).mean()
        loss.backward()
        optimizer.step()
    return -loss.item()


def with_jax(log_prob: Any, head: ln.Head, x: Any, y: Any) -> float:
    """Do the same in JAX, with one layer on fixed features and plain gradient steps."""
    theta = np.random.default_rng(0).normal(0, 0.3, (3, head.n_parameters))
    check_grads(lambda t: log_prob(t, y[:3]), (jnp.asarray(theta),), order=1, modes=["rev"])
    features = jnp.exp(-((x - jnp.linspace(-2, 2, 9)) ** 2))
    step = jax.jit(jax.value_and_grad(lambda w: log_prob(features @ w, y).mean()))
    weights = jnp.zeros((9, head.n_parameters))
    for _ in range(STEPS):
        value, gradient = step(weights)
        weights += 0.05 * gradient
    return float(value)


def main() -> None:
    """Raise if a check fails, and print the log densities."""
    jax.config.update("jax_enable_x64", True)
    names: dict[str, Any] = {}
    for code in re.findall(r"```py\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL):
        exec(code, names)
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, (500, 1))
    y = np.cumsum(np.sin(x) + 0.3 * rng.normal(size=(500, 2)), axis=1)
    head = ln.Head(y, n_kernels=3, dtype="float64")
    start = head.log_prob(np.zeros((500, head.n_parameters)), y).mean()
    print(f"log density at θ = 0: {start:.2f}; the truth: {-np.log(2 * np.pi * np.e * 0.09):.2f}")
    print(f"PyTorch passes, and trains to {with_torch(names['LogProb'], head, x, y):.2f}")
    print(f"JAX passes, and trains to {with_jax(names['log_prob_of'](head), head, x, y):.2f}")


if __name__ == "__main__":
    main()

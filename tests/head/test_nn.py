"""`MLP` and `AdamW`, against their formulas and finite differences."""

import pickle

import numpy as np
import oracles
import pytest
from scipy import special

import lightnson as ln
from lightnson._base.checks import on_host

X = np.random.default_rng(0).normal(size=(7, 3))


def by_formula(weights, n_layers):
    hidden = X
    for i in range(n_layers):
        z = hidden @ weights[f"layer{i}.weight"].T + weights[f"layer{i}.bias"]
        hidden = z * special.expit(z) + (hidden if i and z.shape == hidden.shape else 0)
    return hidden @ weights["output.weight"].T + weights["output.bias"]


@pytest.mark.parametrize("hidden", [(), (5,), (4, 4, 6)])
def test_outputs_follow_the_formula_and_gradients_match_differences(hidden, backend):
    net = ln.nn.MLP(3, hidden, 2, backend=backend, dtype="float64", random_state=0)
    weights = {name: on_host(array).copy() for name, array in net.weights.items()}
    outputs, backward = net(X)
    np.testing.assert_allclose(on_host(outputs), by_formula(weights, len(hidden)), atol=1e-12)
    assert np.abs(on_host(outputs)).max() < 0.1
    upstream = np.random.default_rng(1).normal(size=(7, 2))
    backward(-upstream)  # it may be called again
    for name, gradient in backward(upstream).items():
        numeric = oracles.central_differences(
            lambda: (by_formula(weights, len(hidden)) * upstream).sum(),
            weights[name],
            list(np.ndindex(gradient.shape)),
        )
        oracles.assert_gradient(on_host(gradient).ravel(), numeric)


@pytest.mark.parametrize("max_norm", [None, 1.0])
def test_steps_are_adamws_and_change_the_users_arrays(max_norm, backend):
    rng = np.random.default_rng(0)
    matrix, vector = rng.normal(size=(3, 2)), rng.normal(size=4)
    expected = np.append(matrix, vector)
    options = {"weight_decay": 0.1, "max_norm": max_norm, "backend": backend}
    optimizer = ln.nn.AdamW({"matrix": matrix, "vector": vector}, **options)
    first = second = 0
    for t, gradient in enumerate(rng.normal(size=(5, 10)), 1):
        optimizer.learning_rate = rate = 0.1 / t
        optimizer.step({"vector": gradient[6:], "matrix": gradient[:6].reshape(3, 2)})
        gradient /= np.linalg.norm(gradient) if max_norm else 1
        first = 0.9 * first + 0.1 * gradient
        second = 0.99 * second + 0.01 * gradient**2
        direction = first / (1 - 0.9**t) / np.sqrt(second / (1 - 0.99**t))
        expected -= rate * (direction + 0.1 * expected * (np.arange(10) < 6))
    np.testing.assert_allclose(np.append(matrix, vector), expected, atol=1e-6)


def step(net, optimizer):
    outputs, backward = net(X)
    optimizer.step(backward(outputs - 1))


def test_training_goes_on_from_a_pickle_as_if_it_had_not_stopped():
    net = ln.nn.MLP(3, (8,), 2, random_state=0)
    pair = net, ln.nn.AdamW(net.weights, learning_rate=0.05)
    step(*pair)
    copies = pickle.loads(pickle.dumps(pair))
    for _ in range(40):
        step(*pair)
        step(*copies)
    np.testing.assert_array_equal(copies[0](X)[0], net(X)[0])
    np.testing.assert_allclose(net(X)[0], 1, atol=0.3)


def test_backward_belongs_to_its_forward_pass_and_weights_can_be_restored():
    net = ln.nn.MLP(3, (8,), 2, random_state=0)
    optimizer = ln.nn.AdamW(net.weights, learning_rate=0.5)
    saved = {name: array.copy() for name, array in net.weights.items()}
    outputs, backward = net(X)
    before = backward(outputs)
    optimizer.step(before)
    np.testing.assert_equal(backward(outputs), before)
    net.weights = saved
    np.testing.assert_array_equal(net(X)[0], outputs)
    step(net, optimizer)
    assert (net(X)[0] != outputs).all()


def test_a_bad_gradient_changes_nothing():
    weights = {"w": np.ones(2)}
    optimizer = ln.nn.AdamW(weights, learning_rate=0.5)
    for gradients, message in (
        ({"w": np.array([1, np.nan])}, "not finite"),
        ({"w": np.ones(3)}, r"gradients\['w'\] must have the shape \(2,\)"),
        ({"v": np.ones(2)}, "a dict with the keys 'w'"),
    ):
        with pytest.raises(ValueError, match=message):
            optimizer.step(gradients)
    optimizer.step({"w": np.ones(2)})
    np.testing.assert_allclose(weights["w"], 0.5)


def with_other_weights(net):
    net.weights["layer0.weight"] = np.zeros((2, 2))
    return net


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda net: net(X[:, :2]), r"X must have the shape \(n, 3\), but has \(7, 2\)"),
        (lambda net: net(X * np.nan), r"X must be finite, but X\[0, 0\] is nan"),
        (lambda net: net(np.ma.masked_greater(X, 0)), "X must be finite"),
        (lambda net: ln.nn.AdamW(net.weights, weight_decay=None), "weight_decay"),
        (lambda net: net(X)[1](X), r"gradient must have the shape \(7, 2\)"),
        (lambda net: with_other_weights(net)(X), r"layer0.weight must have the shape \(4, 3\)"),
        (lambda net: ln.nn.MLP(3, (0,), 2), "hidden"),
        (lambda net: ln.nn.MLP(3, (10**5, 10**5), 2), "weights"),
        (lambda net: ln.nn.AdamW(net), "weights must be a dict of arrays"),
        (lambda net: ln.nn.AdamW({"w": np.arange(3)}), "dtype"),
        (lambda net: ln.nn.AdamW(net.weights, learning_rate=-1), "learning_rate"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(ln.nn.MLP(3, (4,), 2))

"""Evidence that the model finds very unlikely, against a grid integral of the joint density."""

import numpy as np
import pytest
from builders import as_estimator, blank_member

from lightnson._graphs.graph import fixed_structure

X = np.zeros((1, 2))
LEVELS = np.array([0.1, 0.3, 0.5, 0.7, 0.9])


def chain(noise, n_outputs=2):
    """A member in which each output is its parent plus Student-t noise."""
    structure = fixed_structure("chain", n_outputs)
    member = blank_member(structure, kernel="student_t", n_kernels=1, slope_gain=0.0)
    for rows in member.layout.rows[1:]:
        member.weights["head.bias"][rows.slope[-1]] = 1
        member.weights["head.bias"][rows.log_bandwidth[-1]] = np.log(noise)
    return member


@pytest.mark.parametrize("noises", [[1.0], [0.8, 1.3]], ids=["member", "ensemble"])
@pytest.mark.parametrize("value", [60.0, -300.0])
def test_both_explanations_of_a_far_child_are_found(value, noises):
    """Either the parent or the child is the outlier, which makes two distant modes."""
    prior = as_estimator([chain(noise) for noise in noises]).posterior(X)
    nodes, step = np.linspace(-400, 400, 40_001, retstep=True)
    joint = prior.log_prob(np.column_stack([nodes, np.full_like(nodes, value)]))
    log_evidence = np.logaddexp.reduce(joint) + np.log(step)
    mass = np.exp(joint - log_evidence) * step
    mean = mass @ nodes
    std = np.sqrt(mass @ (nodes - mean) ** 2)

    def cdf(y):
        return np.interp(y, nodes, np.cumsum(mass))

    posterior = prior.condition({1: value})
    assert prior.log_prob([np.nan, value]).item() == pytest.approx(log_evidence, abs=0.1)
    assert posterior.log_prob([0, value]).item() == pytest.approx(
        np.interp(0, nodes, joint) - log_evidence, abs=0.1
    )
    assert posterior.mean()[0, 0] == pytest.approx(mean, abs=0.1 * std)
    assert posterior.std()[0, 0] == pytest.approx(std, rel=0.1)
    np.testing.assert_allclose(cdf(posterior.quantile(LEVELS)[:, 0, 0]), LEVELS, atol=0.05)
    middle = [value / 2, value]
    assert posterior.marginal_cdf(middle)[0, 0] == pytest.approx(cdf(value / 2), abs=0.05)
    samples = posterior.sample(2000, random_state=0)[:, 0, 0]
    assert (samples < value / 2).mean() == pytest.approx(cdf(value / 2), abs=0.05)
    assert prior.log_prob(posterior.mode()).item() > joint.max() - 0.01
    denser = mass[joint > np.interp(1, nodes, joint)].sum()
    assert posterior.credible_level([1, value]).item() == pytest.approx(denser, abs=0.05)


def test_any_of_three_links_can_take_the_jump():
    prior = as_estimator([chain(1.0, 3)]).posterior(X)
    nodes = np.arange(-30, 130, 0.25)
    points = np.stack(np.meshgrid(nodes, nodes, [100.0]), axis=-1).reshape(-1, 3)
    mass = np.exp(prior.log_prob(points))
    below = mass @ (points[:, :2] < 50) / mass.sum()
    found = prior.condition({2: 100.0}).marginal_cdf([50, 50, 100])[0, :2]
    np.testing.assert_allclose(found, below, atol=0.05)


def test_evidence_beyond_any_reach_gives_a_warning():
    posterior = as_estimator([chain(1.0)]).posterior(X).condition({1: 1e7})
    with pytest.warns(UserWarning, match="far outside the data"):
        posterior.mean()

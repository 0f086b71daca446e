"""`sample(where=)`: draws that keep a rule."""

import numpy as np
import pandas as pd
import pytest
from builders import quick, regression
from scipy import stats

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(scope="module")
def model():
    return quick().fit(*regression())


def test_draws_are_those_of_the_posterior_that_keep_the_rule(model):
    p = model.posterior([[0, -0.5], [1, 0], [-1, 1]])
    draws = p.sample(2000, where=lambda t: t["y0"] <= t["y1"], random_state=0)
    assert draws.shape == (2000, 3, 2)
    assert (draws[..., 0] <= draws[..., 1]).all()
    plain = p.sample(40_000, random_state=1)
    for row in range(3):
        kept = plain[plain[:, row, 0] <= plain[:, row, 1], row]
        assert stats.ks_2samp(draws[:, row], kept).pvalue.min() > 1e-3


def test_a_seed_repeats_the_draws(model):
    p = model.posterior(np.zeros((4, 2)))
    first, again, other = (
        p.sample(50, where=lambda t: t["y0"] > 0.3, random_state=seed) for seed in (0, 0, 1)
    )
    np.testing.assert_array_equal(first, again)
    assert len(np.unique([first, other])) > 0.99 * 2 * first.size


def test_only_rows_that_are_short_are_drawn_again(model):
    x = np.tile([0.0, 2.0], (2000, 1))
    x[7, 1] = -0.6
    sizes = []

    def rule(t):
        sizes.append(len(t["y0"]))
        return t["y1"] > t["y0"]

    draws = model.posterior(x).sample(20, where=rule, random_state=0)
    assert (draws[..., 1] > draws[..., 0]).all()
    assert sum(sizes) < 1.5 * 20 * 2000
    assert len(sizes) < 10


def test_rules_follow_marginals_and_evidence(model):
    p = model.posterior(np.zeros((2, 2))).condition({"y0": [0.0, 0.5]})
    draws = p.marginal(["y1", "y0"]).sample(100, where=lambda t: t["y1"] > 0.5, random_state=0)
    assert draws[..., 0].min() > 0.5
    assert (draws[..., 1] == [0, 0.5]).all()
    assert p.sample(0, where=lambda t: t["y1"] > 0).shape == (0, 2, 2)


def test_the_rule_sees_labels_dates_and_durations():
    rng = np.random.default_rng(0)
    y = pd.DataFrame({"sky": rng.choice(["grey", "clear"], 200), "wet": rng.random(200) < 0.5})
    y["line"] = pd.Categorical(rng.choice([10, 20], 200))
    y["day"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(60, size=200), "D")
    y["stay"] = pd.to_timedelta(rng.integers(1, 20, size=200), "D")
    p = quick(max_epochs=2).fit(None, y).posterior()

    def rule(t):
        early = t["day"] + t["stay"] < np.datetime64("2024-02-01")
        return early & (t["sky"] == "grey") & ~t["wet"] & (t["line"] == 20)

    drawn = p.to_frame(p.sample(200, where=rule, random_state=0))
    assert rule(drawn).all()
    assert drawn["day"].nunique() > 15


def test_a_hopeless_row_is_named_soon(model):
    known = np.ones(5000)
    known[3:] = -1
    p = model.posterior(np.zeros((5000, 2))).condition({"y0": known}).marginal("y0")
    sizes = []

    def rule(t):
        sizes.append(len(t["y0"]))
        return t["y0"] > 0

    with pytest.raises(ValueError, match=r"in row 3: 0 of [\d,]+, a share of 0\."):
        p.sample(10, where=rule, random_state=0)
    assert sum(sizes) < 5e6


@pytest.mark.parametrize(
    ("rule", "error", "message"),
    [
        ("y0 > 0", TypeError, "must be a function"),
        (lambda t: t["y0"], TypeError, "must return booleans.*float64"),
        (lambda t: None, TypeError, "must return booleans"),
        (lambda t: (t["y0"] > 0).all(), ValueError, r"one boolean for each draw.*shape \(\)"),
        (lambda t: [t["y0"] > 0, t["y1"] > 0], ValueError, r"gave shape \(2, "),
    ],
)
def test_a_bad_rule_is_refused(model, rule, error, message):
    with pytest.raises(error, match=message):
        model.posterior([[0, 0]]).sample(5, where=rule)

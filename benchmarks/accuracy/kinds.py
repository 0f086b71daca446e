"""Outputs that are not just real numbers, with defaults, beside the usual tools for each."""

import time
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import statsmodels.api as sm
from scipy import stats
from sklearn.ensemble import ExtraTreesRegressor, HistGradientBoostingClassifier
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.impute import IterativeImputer
from sklearn.linear_model import LogisticRegressionCV
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import cross_val_predict
from sklearn.neighbors import NearestNeighbors
from statsmodels.miscmodels.ordinal_model import OrderedModel

import lightnson as ln
from benchmarks import report

TABLES = "weather", "randhie", "births", "adult"
TEST_SHARE = 0.2
HIDDEN_SHARE = 0.15
ADULT_ROWS = 12_000  # of each kind that the trees see
IMPUTED_ROWS = 1_000
COUNTS = ["mdvis", "notmdvis", "totadm"]
DEFAULTS = {"random_state": 0, "verbose": False}


def split(data: Path, name: str, seed: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return training and test rows without their times. The index is the person, or else the row.

    A seed other than 0 splits the training rows again, for development.
    """
    table = pd.read_csv(data / "tables" / f"{name}.csv").drop(columns="time_hour", errors="ignore")
    table = table.set_index("zper") if "zper" in table else table
    for turn in [0, seed] if seed else [0]:
        units = table.index.unique()
        held = table.index.isin(units[np.random.default_rng(turn).random(len(units)) < TEST_SHARE])
        table, test = table[~held], table[held]
    return table, test


def groups_of(table: pd.DataFrame) -> np.ndarray | None:
    """Return the rows' persons, where one can have several."""
    return None if table.index.is_unique else table.index.to_numpy()


def one_each(table: pd.DataFrame) -> pd.DataFrame:
    """Return one random row of each person. The trees would else recognise persons."""
    shuffled = table.sample(frac=1, random_state=0)
    return shuffled[~shuffled.index.duplicated()].reset_index(drop=True)


def as_numbers(table: pd.DataFrame) -> np.ndarray:
    """Return a table with an indicator for each label, and NaN in all of them for a gap."""
    parts = []
    for _, column in table.items():
        is_number = pd.api.types.is_numeric_dtype(column)
        parts.append(
            column if is_number else pd.get_dummies(column, dtype=float).mask(column.isna())
        )
    return pd.concat(parts, axis=1).to_numpy(float)


def auc(real: pd.DataFrame, synthetic: pd.DataFrame, n_folds: int = 5) -> float:
    """Return how well boosted trees tell two tables apart, by cross-validation."""
    x = as_numbers(pd.concat([real, synthetic], ignore_index=True))
    labels = np.repeat([0, 1], [len(real), len(synthetic)])
    order = np.random.default_rng(0).permutation(len(x))
    trees = HistGradientBoostingClassifier(random_state=0)
    chances = cross_val_predict(trees, x[order], labels[order], cv=n_folds, method="predict_proba")
    return roc_auc_score(labels[order], chances[:, 1])


def imputation_errors(
    filled: pd.DataFrame, truth: pd.DataFrame, hidden: pd.DataFrame
) -> pd.DataFrame:
    """Return each column's mean absolute and root mean squared error. A wrong label counts 1."""
    errors = {}
    for name, column in truth.items():
        rows = hidden[name]
        is_number = pd.api.types.is_numeric_dtype(column)
        off = (filled[name] - column)[rows] if is_number else (filled[name] != column)[rows] * 1.0
        errors[name] = off.abs().mean(), np.sqrt(np.mean(off**2))
    return pd.DataFrame(errors, ["absolute", "squared"]).T


def by_trees(train: pd.DataFrame, gappy: pd.DataFrame) -> pd.DataFrame:
    """Impute with extra trees. Labels take their largest indicator, and 0 or 1 is rounded."""
    both = pd.concat([train, gappy], ignore_index=True)
    trees = ExtraTreesRegressor(30, min_samples_leaf=3, n_jobs=-1, random_state=0)
    values = IterativeImputer(trees, max_iter=4, random_state=0).fit_transform(as_numbers(both))
    columns = iter(values[len(train) :].T)
    filled = {}
    for name, column in both.items():
        if pd.api.types.is_numeric_dtype(column):
            filled[name] = next(columns).round(0 if column.nunique() == 2 else 12)
        else:
            labels = np.sort(column.dropna().unique())
            filled[name] = labels[np.argmax([next(columns) for _ in labels], axis=0)]
    return pd.DataFrame(filled, gappy.index)


def whole_table(data: Path, name: str, seed: int, impute: bool) -> list[str]:
    """Fit the complete rows with all columns as outputs. Judge synthetic rows and imputations."""
    train, test = (part.dropna() for part in split(data, name, seed))
    test = one_each(test)
    start = time.perf_counter()
    model = ln.NSON(**DEFAULTS).fit(None, train, groups=groups_of(train))
    seconds = time.perf_counter() - start
    posterior = model.posterior()
    synthetic = posterior.to_frame(posterior.sample(len(test), random_state=0))
    cells = [f"`{name}`", str(train.shape[1]), f"{seconds:.0f}"]
    cells += [f"{auc(test, rows):.3f}" for rows in (synthetic, one_each(train)[: len(test)])]
    if not impute:
        return cells
    truth = test[:IMPUTED_ROWS]
    hidden = pd.DataFrame(
        np.random.default_rng(0).random(truth.shape) < HIDDEN_SHARE, truth.index, truth.columns
    )
    gappy = truth.mask(hidden)
    ours = imputation_errors(model.impute(None, gappy), truth, hidden)
    theirs = imputation_errors(by_trees(train, gappy), truth, hidden)
    for measure in ours:
        wins, ties = (
            (ours[measure] < theirs[measure]).sum(),
            (ours[measure] == theirs[measure]).sum(),
        )
        cells.append(f"{wins} / {ties} / {len(ours) - wins - ties}")
    return cells


def census(data: Path) -> Iterator[list[str]]:
    """Yield how synthetic `adult` rows differ from test rows, and how near training rows lie."""
    train, test = (pd.read_csv(data / "tables" / f"adult-{p}.csv.gz") for p in ("train", "test"))
    test = test.sample(ADULT_ROWS, random_state=0)
    start = time.perf_counter()
    posterior = ln.NSON(**DEFAULTS).fit(None, train).posterior()
    yield ["seconds to fit", f"{time.perf_counter() - start:.0f}", ""]
    synthetic = posterior.to_frame(posterior.sample(ADULT_ROWS, random_state=0))
    both = synthetic, train.sample(ADULT_ROWS, random_state=0)
    yield ["AUC (real: training rows)", *(f"{auc(test, rows, 3):.3f}" for rows in both)]
    alone = (max(auc(test[[name]], rows[[name]], 3) for name in test) for rows in both)
    yield ["the highest of one column", *(f"{value:.3f}" for value in alone)]
    numbers = as_numbers(pd.concat([train, synthetic, test]))
    numbers /= np.ptp(numbers, axis=0)
    search = NearestNeighbors(n_neighbors=1).fit(numbers[: len(train)])
    distances = search.kneighbors(numbers[len(train) :])[0].reshape(2, -1)
    for level in 0.01, 0.05, 0.5:
        name = f"distance to a training row, {level:.0%} quantile (real: test rows)"
        yield [name, *(f"{value:.4f}" for value in np.quantile(distances, level, axis=1))]


def standardised(train: pd.DataFrame, test: pd.DataFrame) -> list[np.ndarray]:
    """Return the peers' inputs, with the mean in each gap and a flag beside it."""
    gappy = train.columns[train.isna().any()]
    scaled = (((part - train.mean()) / train.std()).fillna(0) for part in (train, test))
    return [
        np.column_stack([s, part[gappy].isna()])
        for s, part in zip(scaled, (train, test), strict=True)
    ]


def each_alone(model: ln.NSON, x: pd.DataFrame, y: pd.DataFrame) -> float:
    """Return the sum of the outputs' marginal mean log probabilities."""
    posterior = model.posterior(x, tol=0.05)
    return sum(posterior.marginal(name).log_prob(y[name]).mean() for name in y)


def counts(data: Path, seed: int) -> list[str]:
    """Compare with a negative binomial regression for each of `randhie`'s counts."""
    train, test = split(data, "randhie", seed)
    inputs = list(train.columns[:-6])
    model = ln.NSON(output_kinds=dict.fromkeys(COUNTS, "discrete"), **DEFAULTS)
    model.fit(train[inputs], train[COUNTS], groups=groups_of(train))
    both = pd.get_dummies(
        pd.concat([train, test])[inputs], columns=["site", "plan"], drop_first=True, dtype=float
    )
    x, x_test = map(sm.add_constant, standardised(both[: len(train)], both[len(train) :]))
    peer = 0.0
    for name in COUNTS:
        # From its own start, the fit can end at Poisson's law, with no overdispersion.
        y = train[name].to_numpy()
        start = np.concatenate([[np.log(y.mean())], np.zeros(x.shape[1] - 1), [2]])
        fit = sm.NegativeBinomial(y, x).fit(start, maxiter=1000, disp=False)
        assert fit.mle_retvals["converged"]
        assert fit.params[-1] > 0.1
        size = 1 / fit.params[-1]
        peer += stats.nbinom.logpmf(test[name], size, size / (size + fit.predict(x_test))).mean()
    ours = model.score(test[inputs], test[COUNTS]), each_alone(model, test[inputs], test[COUNTS])
    return ["`randhie`", *(f"{value:.3f}" for value in ours), f"{peer:.3f} negative binomial"]


def ratings(data: Path, seed: int) -> list[str]:
    """Compare with an ordinal and a penalised logistic regression for each of `wq`'s ratings."""
    train, test = split(data, "wq", seed)
    inputs, outputs = train.columns[:-14], train.columns[-14:]
    model = ln.NSON(**DEFAULTS).fit(train[inputs], train[outputs])
    x, x_test = standardised(train[inputs], test[inputs])
    ordinal = logistic = 0.0
    for name in outputs:
        levels, codes = np.unique(train[name], return_inverse=True)
        truth = np.arange(len(test)), np.searchsorted(levels, test[name])
        fit = OrderedModel(codes, x, distr="logit").fit(method="bfgs", maxiter=500, disp=False)
        ordinal += np.log(fit.predict(x_test)[truth]).mean()
        penalised = LogisticRegressionCV(scoring="neg_log_loss", max_iter=500).fit(x, codes)
        logistic += penalised.predict_log_proba(x_test)[truth].mean()
    ours = model.score(test[inputs], test[outputs]), each_alone(model, test[inputs], test[outputs])
    peers = f"{ordinal:.3f} ordinal, {logistic:.3f} logistic"
    return ["`wq`", *(f"{value:.3f}" for value in ours), peers]


def main() -> None:
    """Print the tables."""
    parser = report.parser(__doc__)
    parser.add_argument("--tables", nargs="*", choices=TABLES, default=TABLES)
    parser.add_argument("--no-impute", action="store_true")
    parser.add_argument("--no-regressions", action="store_true")
    parser.add_argument(
        "--split", type=int, default=0, help="other than 0: within the training rows"
    )
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    header = ["table", "columns", "seconds", "AUC", "AUC of real rows"]
    header += [] if args.no_impute else ["absolute error", "squared error"]
    names = [name for name in args.tables if name != "adult"]
    rows = (whole_table(args.data, name, args.split, not args.no_impute) for name in names)
    report.print_table(header, rows)
    if "adult" in args.tables:
        report.print_table(["`adult`", "synthetic", "real"], census(args.data))

    def regressions() -> Iterator[list[str]]:
        yield counts(args.data, args.split)
        yield ratings(args.data, args.split)

    if not args.no_regressions:
        report.print_table(["table", "joint", "each alone", "peers, each alone"], regressions())


if __name__ == "__main__":
    main()

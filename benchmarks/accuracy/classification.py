"""`NSONClassifier` beside a scaled logistic regression and boosted trees, all with defaults."""

import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn import datasets
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import lightnson as ln
from benchmarks import report

TABLES = "wine", "breast_cancer", "digits", "adult"
N_FOLDS = 5


def load(name: str, data: Path) -> tuple[pd.DataFrame, pd.Series]:
    """Return a table's inputs and labels."""
    if name != "adult":
        return getattr(datasets, f"load_{name}")(return_X_y=True, as_frame=True)
    table = pd.read_csv(data / "tables" / "adult-train.csv.gz")
    table = table.astype(dict.fromkeys(table.select_dtypes(exclude="number"), "category"))
    return table.drop(columns="income"), table["income"]


def contenders(backend: str) -> dict[str, Any]:
    """Return the classifiers."""
    encoder = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore"), make_column_selector(dtype_include="category")),
        remainder=StandardScaler(),
    )
    return {
        "lightnson": ln.NSONClassifier(random_state=0, backend=backend, verbose=False),
        "logistic regression": make_pipeline(encoder, LogisticRegression(max_iter=1_000)),
        "boosted trees": HistGradientBoostingClassifier(random_state=0),
    }


def cells(x: pd.DataFrame, y: pd.Series, backend: str) -> Iterator[str]:
    """Yield each classifier's log loss, and its seconds for one fold."""
    folds = StratifiedKFold(N_FOLDS, shuffle=True, random_state=0)
    for model in contenders(backend).values():
        start = time.perf_counter()
        scores = cross_val_score(model, x, y, cv=folds, scoring="neg_log_loss", error_score="raise")
        yield f"{-np.mean(scores):.3f} ({(time.perf_counter() - start) / N_FOLDS:.2g} s)"


def main() -> None:
    """Print the table."""
    parser = report.parser(__doc__)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=TABLES)
    args = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)
    x, y = load("wine", args.data)
    contenders(args.backend)["lightnson"].fit(x, y).predict_proba(x)  # compiles
    tables = {name: load(name, args.data) for name in args.tables}
    rows = ([f"`{n}`", f"{len(y):,}", *cells(x, y, args.backend)] for n, (x, y) in tables.items())
    print(report.machine())
    report.print_table(["table", "rows", *contenders(args.backend)], rows)


if __name__ == "__main__":
    main()

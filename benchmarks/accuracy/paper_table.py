"""The paper's Table 3a on `patches`: four models, with weights and bandwidths fixed or learned."""

from collections.abc import Iterator
from typing import Any

import lightnson as ln
from benchmarks import report
from benchmarks.tasks import load_task

# name: graph, bandwidth form, whether it has several kernels
MODELS = {
    "Gaussian": ("independent", "diagonal", False),
    "Gaussian graphical model": ("tree", "full", False),
    "mixture density network": ("joint", "diagonal", True),
    "non-parametric graphical model": ("tree", "block", True),
    'the same with `"full"`': ("tree", "full", True),
}
COLUMNS = {
    "−W −B": (False, False),
    "−W +B": (False, True),
    "+W −B": (True, False),
    "+W +B": (True, True),
}

EPOCHS = 20  # over whose second half the rate decays; the best on held-out rows is kept


def main() -> None:
    """Print the table."""
    parser = report.parser(__doc__)
    parser.add_argument("--kernels", type=int, default=100)
    parser.add_argument("--models", type=int, nargs="+", help="the rows to fit, from 0")
    parser.add_argument("--columns", type=int, nargs="+", help="the columns to fit, from 0")
    parser.add_argument("--no-inputs", action="store_true", help="model the clean patches alone")
    args = parser.parse_args()
    x, y, x_test, y_test = load_task("patches", args.data)
    inputs, test_inputs = (None, None) if args.no_inputs else (x, x_test)
    columns = [list(COLUMNS)[i] for i in args.columns or range(len(COLUMNS))]
    common: dict[str, Any] = {"kernel": "gaussian", "n_members": 1, "output_transform": None}
    common |= {"max_epochs": EPOCHS, "patience": EPOCHS, "random_state": 0}
    common |= {"output_kinds": "real", "backend": args.backend, "verbose": False}

    def rows() -> Iterator[list[str]]:
        for i in args.models or range(len(MODELS)):
            name, (graph, form, mixed) = list(MODELS.items())[i]
            model = ln.NSON(
                graph=graph, bandwidth_form=form, n_kernels=args.kernels if mixed else 1, **common
            )
            scores = []
            for weights, bandwidths in (COLUMNS[column] for column in columns):
                model.set_params(learn_weights=weights, learn_bandwidths=bandwidths)
                scores.append(f"{model.fit(inputs, y).score(test_inputs, y_test):.1f}")
            yield [name, *scores]

    report.print_table([f"model (N = {args.kernels})", *columns], rows())


if __name__ == "__main__":
    main()

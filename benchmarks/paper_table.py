"""The paper's Table 3a on `patches`: four models, with weights and bandwidths fixed or learned."""

from collections.abc import Iterator
from typing import Any

import report
from tasks import load_task

import lightnson as ln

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


def main() -> None:
    """Print the table."""
    parser = report.parser(__doc__)
    parser.add_argument("--kernels", type=int, default=100)
    parser.add_argument("--epochs", type=int, default=4, help="the same for every model")
    parser.add_argument("--headline", action="store_true", help='only +W +B, and add "full"')
    args = parser.parse_args()
    x, y, x_test, y_test = load_task("patches", args.data)
    columns = list(COLUMNS)[-1:] if args.headline else list(COLUMNS)
    common: dict[str, Any] = {"kernel": "gaussian", "n_members": 1, "output_transform": None}
    common |= {
        "max_epochs": args.epochs,
        "random_state": 0,
        "backend": args.backend,
        "verbose": False,
    }

    def rows() -> Iterator[list[str]]:
        for name, (graph, form, mixed) in list(MODELS.items())[: 5 if args.headline else 4]:
            model = ln.NSON(
                graph=graph, bandwidth_form=form, n_kernels=args.kernels if mixed else 1, **common
            )
            scores = []
            for weights, bandwidths in (COLUMNS[column] for column in columns):
                model.set_params(learn_weights=weights, learn_bandwidths=bandwidths)
                scores.append(f"{model.fit(x, y).score(x_test, y_test):.1f}")
            yield [name, *scores]

    report.print_table([f"model (N = {args.kernels})", *columns], rows())


if __name__ == "__main__":
    main()

"""The stored results: one line of JSON for each fit of a method on a task."""

import json
from pathlib import Path
from typing import Any

Record = dict[str, Any]

PEERS = Path(__file__).with_name("results") / "peers.jsonl"
OURS = PEERS.with_name("lightnson.jsonl")
SINGLE_FLOWS = ("spline", "affine", "mixture")  # the methods that are one zuko model each
DECIMALS = 4  # more than any table shows


def read(path: Path) -> list[Record]:
    """Return the records in a file, which need not exist yet."""
    lines = path.read_text("utf-8").splitlines() if path.exists() else []
    return [json.loads(line) for line in lines]


def _identity(record: Record) -> tuple[str, str, int]:
    return record["task"], record["method"], record["seed"]


def store(path: Path, record: Record) -> None:
    """Print a record, and write it in place of any other of its task, method and seed.

    Raises:
        ValueError: If a score is not finite. The file is then left as it was.
    """
    rounded = {
        key: round(value, DECIMALS) if isinstance(value, float) else value
        for key, value in record.items()
        if value is not None
    }
    print(json.dumps(rounded), flush=True)
    others = [other for other in read(path) if _identity(other) != _identity(record)]
    records = sorted([*others, rounded], key=_identity)
    lines = [json.dumps(each, allow_nan=False) + "\n" for each in records]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(lines), "utf-8")

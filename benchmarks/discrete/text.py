"""Spanish named entities from feature dicts, beside CRFsuite; and a model with many tags.

Each contender has a process of its own, with one thread. CRFsuite needs python-crfsuite.
"""

import argparse
import gzip
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks import report

PENALTIES = {"L1 and L2": (0.1, 0.1), "L2 alone": (0.0, 0.1)}  # CRFsuite's c1 and c2
CRFSUITE_ITERATIONS = 100


def features(sentence: list[list[str]], i: int) -> dict[str, Any]:
    """Return the word, its endings, case and part of speech, and those of its neighbours."""
    word = sentence[i][0]
    found = {"end3": word[-3:], "end2": word[-2:], "digit": word.isdigit()}
    for side, j in ("", i), ("-1:", i - 1), ("+1:", i + 1):
        if not 0 <= j < len(sentence):
            found[side + "none"] = True
            continue
        word, part, _ = sentence[j]
        own = {"word": word.lower(), "upper": word.isupper(), "title": word.istitle(), "pos": part}
        found |= {sys.intern(side + name): value for name, value in own.items()}
    return found


def corpus(path: Path) -> tuple[list[Any], list[list[str]]]:
    """Return the sentences' features and tags."""
    blocks = gzip.decompress(path.read_bytes()).decode("latin-1").split("\n\n")
    x, y = [], []
    for block in filter(str.strip, blocks):
        sentence = [line.split() for line in block.strip().split("\n")]
        x.append([features(sentence, i) for i in range(len(sentence))])
        y.append([sys.intern(tag) for *_, tag in sentence])
    return x, y


def entities(sentences: list[Any]) -> set[tuple[int, int, int, str]]:
    """Return each entity's sentence, start, end and type. A stray I- begins one."""
    found = set()
    for number, tags in enumerate(sentences):
        start, kind = 0, ""
        for i, tag in enumerate([*tags, "O"]):
            if not (kind and tag == f"I-{kind}"):
                if kind:
                    found.add((number, start, i, kind))
                start, kind = i, str(tag[2:])
    return found


def with_crfsuite(x: Any, y: Any, test: Any, c1: float, c2: float) -> tuple[Any, Any, Any]:
    """Return the seconds of a fit and of tagging, the objective by iteration, and the tags."""
    import pycrfsuite

    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        trainer = pycrfsuite.Trainer(verbose=False)
        for features, tags in zip(x, y, strict=True):
            trainer.append([token | {"bias": 1} for token in features], tags)
        settings = {"max_iterations": CRFSUITE_ITERATIONS, "feature.possible_transitions": True}
        trainer.set_params({"c1": c1, "c2": c2} | settings)
        trainer.train(f"{folder}/model")
        seconds = time.perf_counter() - start
        tagger = pycrfsuite.Tagger()
        tagger.open(f"{folder}/model")
        start = time.perf_counter()
        tags = [tagger.tag([token | {"bias": 1} for token in features]) for features in test]
    history = [step["loss"] for step in trainer.logparser.iterations]
    return (seconds, time.perf_counter() - start), history, tags


def with_lightnson(x: Any, y: Any, test: Any, c1: float, c2: float) -> tuple[Any, Any, Any]:
    """Do as `with_crfsuite` does, until the fit stops by itself."""
    import lightnson as ln

    crf = ln.CRF(l1=c1, l2=2 * c2, n_threads=1, verbose=False)
    crf.fit(x[:20], y[:20]).predict(x[:20])  # compiles
    start = time.perf_counter()
    crf.fit(x, y)
    fitted = time.perf_counter()
    tags = crf.predict(test)
    return (fitted - start, time.perf_counter() - fitted), crf.history_, tags


def run_here(contender: str, data: Path, c1: float, c2: float, many_tags: bool) -> list[str]:
    """Return one contender's row."""
    (x, y), (test, truth) = (
        corpus(data / "text" / f"esp.{part}.gz") for part in ("train", "testb")
    )
    if many_tags:  # five kinds of each tag, by the word's length, and pairs of words as features
        for sentence, tags in zip(x, y, strict=True):
            for i, token in enumerate(sentence):
                tags[i] = sys.intern(f"{tags[i]}/{min(len(token['word']) // 2, 4)}")
                token["pair"] = f"{token.get('-1:word')} {token['word']}"
                token["next"] = f"{token['end3']} {token.get('+1:word')}"
    fit = with_crfsuite if contender == "CRFsuite" else with_lightnson
    (seconds, tagging), history, tags = fit(x, y, test, c1, c2)
    found, wanted = entities(tags), entities(truth)
    f1 = "" if many_tags else f"{2 * len(found & wanted) / (len(found) + len(wanted)):.4f}"
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000
    return [
        str(len(history)),
        f"{history[-1]:,.0f}",
        f1,
        f"{seconds:.1f}",
        f"{sum(map(len, test)) / tagging:,.0f}",
        f"{megabytes:,.0f}",
    ]


def main() -> None:
    """Print the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    report.add_data_argument(parser)
    parser.add_argument("--peers", default=sys.executable, help="a Python with python-crfsuite")
    parser.add_argument("--here", help="run one contender, given as JSON")
    args = parser.parse_args()
    if args.here:
        contender, *settings = json.loads(args.here)
        print(json.dumps(run_here(contender, args.data, *settings)))
        return

    def row(title: str, contender: str, *settings: Any) -> list[str]:
        python = args.peers if contender == "CRFsuite" else sys.executable
        command = [
            python,
            "-m",
            __spec__.name,
            args.data,
            "--here",
            json.dumps([contender, *settings]),
        ]
        return [title, contender, *json.loads(subprocess.check_output(command))]

    runs = [(t, c, *p, False) for t, p in PENALTIES.items() for c in ("CRFsuite", "lightnson")]
    runs.append(("45 tags", "lightnson", *PENALTIES["L1 and L2"], True))
    print(report.machine())
    header = (
        "penalty",
        "",
        "iterations",
        "objective",
        "entity F1",
        "seconds",
        "tags a second",
        "peak MB",
    )
    report.print_table(header, (row(*run) for run in runs))


if __name__ == "__main__":
    main()

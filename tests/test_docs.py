"""The manual and the tutorials. Their code is run by `make examples`."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import jupytext
import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
TUTORIALS = sorted(ROOT.glob("tutorials/*.py"))

# What the text says of each example's results. It is checked after the example has run.
CLAIMS = {
    "README": "intervals.index.equals(X[400:].index) "
    "and 0.8 < y['s1'][400:].between(intervals['s1_q0.05'], intervals['s1_q0.95']).mean() < 1 "
    "and (what_if.std()[:, 1] / p.std()[:, 1]).mean() < 0.6 "
    "and abs(what_if.mean() - y[400:])['s2'].mean() < 0.6 * abs(p.mean() - y[400:])['s2'].mean()",
    "discrete": "best.method == 'graph_cut' and crf.score(X[80:], y[80:]) > 0.85",
    "forecasts": "abs(p.mean() - (20 + 10 * (days[-7:].day_of_week > 4) + 15 * "
    "table['sale'].to_numpy().reshape(8, -1)[:, -7:])).mean() < 2.5 "
    "and abs(np.mean([*report['coverage'].values()]) - 0.9) < 0.08",
    "grids": "model.input_kinds_['demand[t]'] == 'drifting' "
    "and abs(week.mean() - future.to_numpy()).mean() < 2 and (upper - lower).max() < 14",
    "guide": "all(abs(share - 0.9) < 0.08 for share in report['coverage'].values()) "
    "and narrow[0, 0] < 0.6 * wide[0, 0] and 0 < risk.max() < 1 "
    "and min(importance.values()) > 1 and (np.diff(fare) > 0).all() and gain > 0.3",
    "head": "log_prob.mean() > -0.8 "
    "and abs(((lower < y[:200]) & (y[:200] < upper)).mean() - 0.9) < 0.05",
    "judging": "max(report['coverage'].values()) < 0.7 and abs(inside - 0.9).max() < 0.05 "
    "and abs(in_region.mean() - 0.9) < 0.05",
    "kinds": "abs(dry - 0.14 / 0.44) < 0.07 and quiet[0, 1] > 0.95 "
    "and synthetic.dtypes.equals(days.dtypes) and (filled['sky'] == days['sky'][:20]).mean() > 0.7",
    "scaling": "__name__ != '__main__' or predictions.shape == (2000, 2)",
    "scikit-learn": "accuracy.mean() > 0.9 and not filled.isna().any(axis=None) "
    "and 0.8 < ((bands[:, 0] < y[400:]) & (y[400:] < bands[:, 1])).mean() < 1",
    "11_image_patches": "neighbours.mean() > 0.9 "
    "and np.diff([m.score(X_test, y_test) for m in models.values()]).min() > 10 "
    "and np.std([*columns.values()][-1] - y_test[shown]) "
    "< 0.7 * np.std(columns['mean'] - y_test[shown])",
    "01_robot_arm": "scores['kernel mixture'] > scores['one Gaussian'] + 1 "
    "and 3 * misses['kernel mixture', 'mode'] < misses['kernel mixture', 'mean']",
    "02_mathematics": "errors.min() < 1e-8 and errors_if_wrong.min() > 0.1 "
    "and learned > start + 0.4 and learned > truth - 0.1",
    "03_your_table": "all(abs(share - 0.9) < 0.08 for share in report['coverage'].values()) "
    "and risks[1] > 2 * risks[0] and 2 * errors[1] < errors[0]",
    "06_skeleton": "scores[1] > scores[0] + 1 and 2 * errors[1] < errors[0]",
    "08_factor_graphs": "best.exact and not beliefs.exact and accuracy['learned'] > 0.95 "
    "and accuracy['learned'] > accuracy['by hand'] "
    "and parts_found['with springs'] > parts_found['each part alone'] + 0.2",
    "10_backends": "disagreement < 1e-2 and np.array_equal(*on_cpu)",
    "05_mixed_table": "stages_right > 0.75 and errors['impute'] < 0.6 * max(errors.values()) "
    "and abs(zeros[0] - zeros[1]) < 0.04 "
    "and abs(chances.iloc[:, ::2].to_numpy() - chances.iloc[:, 1::2].to_numpy()).max() < 0.1 "
    "and all(abs(curves[stage] - true_curves[stage]).max() < 0.07 for stage in curves)",
    "12_forecast": "abs(np.mean([*report['coverage'].values()]) - 0.9) < 0.07 "
    "and shares['daily intervals'] < 0.8 < shares['joint band'] "
    "and abs(enough.mean() - 0.9) < 0.08 and (stock < by_days).all()",
    "04_pipeline": "errors['NSONImputer'] < 0.85 * errors['the median'] "
    "and scores.loc['NSONClassifier', 'accuracy'] > 0.9 "
    "and scores['log loss'].max() < 0.35",
    "07_simulator": "min(overlaps.values()) > 0.8 "
    "and all(abs(share - 0.9) < 0.05 for share in report['coverage'].values())",
    "09_tagging": "right['the chain'] > 0.85 > 0.6 > right['each word alone'] "
    "and all(0.2 < np.exp(log_p) < 0.8 for _, log_p in readings[:2]) and settled[-1] == 'I-FROM'",
}


def stem(path):
    return path.stem


def code_of(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))


def run(code, claims, folder, *arguments):
    script = folder / "example.py"
    script.write_text(code + "".join(f"\nassert {claim}" for claim in claims), encoding="utf-8")
    command = [sys.executable, "-W", "error::UserWarning", script, *arguments]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "MPLBACKEND": "agg"}
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.examples
@pytest.mark.parametrize("page", list(filter(code_of, PAGES)), ids=stem)
def test_a_pages_code_runs_and_does_what_it_says(page, tmp_path):
    run(code_of(page), [CLAIMS[page.stem]], tmp_path)


@pytest.mark.examples
@pytest.mark.parametrize("path", TUTORIALS, ids=stem)
def test_a_tutorial_runs_and_does_what_it_says(path, tmp_path):
    code, drawn = path.read_text("utf-8"), "all(a.has_data() for a in figure.axes if a.axison)"
    if '"--quick"' in code:
        run(code, [CLAIMS[path.stem], drawn], tmp_path, "--quick")
    else:  # as in a notebook, whose kernel has arguments of its own
        code = f"import sys; sys.modules['ipykernel'] = None\n{code}"
        run(code, [CLAIMS[path.stem], drawn], tmp_path, "--f=kernel.json")
    assert len(list(tmp_path.glob("*.png"))) == 1


@pytest.mark.parametrize("path", TUTORIALS, ids=stem)
def test_a_tutorial_opens_as_a_notebook_from_its_question_to_its_picture(path):
    first, *cells = jupytext.read(path).cells
    assert first.cell_type == "markdown"
    assert re.match(r"# .+\n\n\*\*.+\?\*\*", first.source)
    assert "savefig" in cells[-1].source
    for cell in cells:
        if cell.cell_type == "code":
            compile(cell.source, path.name, "exec")
    assert f"tutorials/{path.name}" in PAGES[0].read_text("utf-8")


def test_the_reference_is_current_and_has_every_public_name():
    text = (ROOT / "docs/api.md").read_text("utf-8")
    assert text == runpy.run_path(ROOT / "docs/make_api.py")["page"](), "run: make api"
    for line in (ROOT / "tests/interface.txt").read_text("utf-8").splitlines():
        name = line.partition("(")[0]
        owner, _, member = name.rpartition(".")
        if owner in ("", "nn", "plot"):
            assert f"### {name}\n" in text
        else:
            assert re.search(rf"\b{member}\b", text.partition(f"### {owner}\n")[2].split("###")[0])


@pytest.mark.parametrize("page", PAGES, ids=stem)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text("utf-8").lower(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", t).replace(" ", "-") for t in titles}

"""Run the README's example, and draw its answers as the README's figure: ``make figures``."""

import re
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np

import lightnson as ln

HERE = Path(__file__).parent
LDL = 1  # among the outputs

example: dict[str, Any] = {}
readme = (HERE.parent / "README.md").read_text("utf-8")
exec(re.findall(r"```python\n(.*?)```", readme, re.DOTALL)[0], example)
truth = example["y"][400:]
beliefs = {"from X alone": example["p"], "once the total is known": example["what_if"]}

figure, (left, middle, right) = plt.subplots(
    1, 3, figsize=(12, 3.3), width_ratios=[3, 3, 4], layout="constrained"
)
draws = example["p"][0].sample(1500, random_state=0)[:, 0]
left.scatter(draws[:, 0], draws[:, LDL], s=5, alpha=0.4, linewidths=0, label="draws")
left.plot(*truth.iloc[0, :2], "k*", markersize=12, label="the truth")
left.set(title="one new patient: the outputs together", xlabel="total cholesterol", ylabel="LDL")
left.set(xlim=(80, 320), ylim=(20, 240))
left.legend()

order = np.argsort(truth.iloc[:, LDL].to_numpy())
for label, p in beliefs.items():
    ln.plot.marginals(p[0].marginal([LDL]), truth[:1], axes=[middle], label=label)
    lower, upper = (end[order, LDL] for end in p.interval(0.9))
    right.bar(range(len(order)), upper - lower, bottom=lower, alpha=0.6)
middle.set(title="the same patient's LDL", xlabel="LDL", xlim=(0, 260))
right.plot(truth.iloc[order, LDL].to_numpy(), "k*", markersize=5)
right.set(title="90% intervals of LDL", xlabel="all 42 new patients, by their true LDL", xticks=[])
right.set_ylim(bottom=0)
figure.savefig(HERE / "cholesterol.png", dpi=90)

"""Damaged UAI and BIF files, read in a process that could not survive a hang or a huge table."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = r"""
import random, re, resource, warnings
import lightnson as ln
from discrete_builders import MODEL, NETWORK

warnings.simplefilter("error")
warnings.filterwarnings("ignore", "this file has pyAgrum")
in_use = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (in_use + 10**9,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
BAYES = "BAYES\n2\n2 2\n2\n1 0   # a\n2 0 1   # b\n2\n0.3 0.7\n4\n0.9 0.1 0.2 0.8\n"
SAMPLES = [
    (ln.read_uai, MODEL), (ln.read_uai, BAYES), (ln.read_bif, NETWORK),
    (ln.read_uai_evidence, "2\n1 0 1\n2 3 1 4 0\n"),
]
JUNK = [
    *'{}()[];|,"#\n\r\0é', "//", "/*", "*/", " ", "0", "1", "2", "-1", "1e999", "1e-99999", "nan",
    "99999999", "9" * 30, "table", "default", "property", "variable", "probability", "\udcff",
]
rng = random.Random(0)
counts = [0, 0]
for turn in range(6000):
    read, text = rng.choice(SAMPLES)
    words = re.findall(r"\s+|\w+|.", text)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(words) + 1)
        new = rng.choice([[], [rng.choice(JUNK)], words[rng.randrange(at + 1) :][:8]])
        words[at : at + rng.choice([0, 1, 1, 5])] = new * (5000 if turn % 50 == 0 else 1)
    with open("file", "wb") as file:
        file.write("".join(words).encode(errors="surrogateescape"))
    try:
        read("file")
        counts[0] += 1
    except ValueError as error:
        assert re.match(r"cannot read 'file', line \d+: ", str(error)), (words[:200], error)
        counts[1] += 1
print(*counts)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it needs limits on time and memory")
def test_a_damaged_file_is_read_or_refused_with_its_line(tmp_path, monkeypatch):
    tests = Path(__file__).parents[1]
    monkeypatch.setenv("PYTHONPATH", f"{tests.parent}:{tests}")
    result = subprocess.run(
        [sys.executable, "-c", SCRIPT], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    n_read, n_refused = map(int, result.stdout.split())
    assert n_read > 300
    assert n_refused > 3000

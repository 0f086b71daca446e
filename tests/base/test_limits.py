"""Each limit, tried in a process that could not survive the work."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = """
import resource, sys, zipfile
import numpy as np, lightnson as ln

x = np.random.default_rng(0).normal(size=(40, 3))
settings = {"n_members": 1, "max_epochs": 1, "backend": "numpy", "n_threads": 1}
fit = lambda y=x, **more: ln.NSON(**settings | more).fit(x, y)
wide = lambda d: np.random.default_rng(1).normal(size=(40, d))
small, large = fit(), fit(wide(300), graph="independent", n_kernels=1, hidden=())
ln.FactorGraph.grid(np.zeros((2, 2, 3)), np.eye(3)).marginals(method="junction_tree")

def springs(n):
    graph = ln.FactorGraph([10**6] * 2)
    graph.add_factors([(0, 1)] * n, ln.Spring((1000, 1000)))
    return graph

def sparse_file():
    with open("large.uai", "wb") as file:
        file.truncate(10**9)
    return "large.uai"

def declared_file():
    with zipfile.ZipFile("large.npz", "w") as archive:
        archive.writestr("header.npy", "")
        archive.filelist[0].file_size = 10**13
    return "large.npz"

in_use = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (in_use + 10**9,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (300, 300))
for request in sys.argv[1:]:
    try:
        print("accepted", type(eval(request)))
    except (ValueError, MemoryError) as error:
        print(type(error).__name__, error)
"""

REQUESTS = {
    "fit(wide(10_001))": "10,001 outputs in y are too many; the limit is 10,000",
    "ln.learn_graph(wide(10_001))": "the limit is 10,000",
    "fit(wide(3000), hidden=(50000, 50000))": "2,800,000,000 or more parameters",
    "fit(n_kernels=10**9)": "1,000,000,000 kernels",
    "fit(n_members=10**9)": "1,000,000,000 members",
    "fit(hidden=(10**5, 10**5))": "parameters in one member",
    "fit(hidden=(10**4, 10**4), n_members=10)": "the weights of 10 members would take 8",
    "fit(wide(200), graph='joint', n_kernels=10**4)": "parameters in one member",
    "fit(wide(1000), graph='complete')": "complete graph of 1000 outputs would take 2.67 GB",
    "fit(hidden=(1, 10**7, 1))": "the activations for 512 rows",
    "small.posterior(x).sample(10**9)": "would take 960 GB",
    "large.posterior(np.zeros((10**4, 3))).covariance()": "would take 7.2 GB",
    "large.posterior(x).quantile(np.full(10**5, 0.5))": "would take 9.6 GB",
    "large.posterior(x).log_prob(np.zeros((10**5, 1, 300), 'f4'))": "would take 9.6 GB",
    "large.posterior(x[:1], tol=1e-4).covariance()": "the particles for tol=0.0001",
    "ln.KernelMixture([1], [[0]], [[[1]]], backend='numpy').sample(10**12)": "24 TB",
    "ln.FactorGraph([10**6] * 10**6)": "8 TB",
    "ln.FactorGraph([10**5] * 2).add_factor((0, 1), np.broadcast_to(0, (10**5,) * 2))": "80 GB",
    "springs(1000).marginals()": "the messages between factors and variables would take 16 GB",
    "springs(2).map(method='exact')": "would need about 32 TB",
    "springs(1).sample(10**9)": "16 GB",
    "ln.write_uai(springs(1), 'springs.uai')": "the file would take 24 TB",
    "ln.read_uai(sparse_file())": "would take 1 GB, and the limit is 256 MB",
    "ln.load(declared_file())": "unpacked, it would take 10 TB",
    "ln.CRF(hidden=(10**5, 10**5)).fit([x], [[0, 1] * 20])": "training with 2 classes",
    "ln.CRF().fit([np.ones((10**5, 1))], [np.arange(10**5) % 99], None, [np.ones(99_999)])": (
        "the energies and activations of an example"
    ),
}


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a cap on memory")
def test_every_limit_refuses_with_its_estimate_under_a_cap(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    command = [sys.executable, "-c", SCRIPT, *REQUESTS]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    for (request, expected), line in zip(REQUESTS.items(), result.stdout.splitlines(), strict=True):
        assert line.startswith("ValueError"), (request, line)
        assert expected in line, (request, line)

"""Random factor graphs with their energies, and small UAI and BIF files."""

import discrete_oracles as truth
import numpy as np

import lightnson as ln

MODEL = "MARKOV\n2\n2 3\n2\n1 0\n2 0 1\n\n2\n0.25 0.75\n\n6\n0 0.5 0.5\n0.125 0.125 0.75\n"
NETWORK = """network garden { property author = nobody ; }
variable rain { type discrete [ 2 ] { no , yes } ; }
variable hose { type discrete [ 3 ] { off , <half , full } ; }  // a comment
variable grass { type discrete [ 2 ] { dry , wet } ; property "position = (1, 2)" ; }
probability ( grass | hose , rain ) {
  ( full , no ) 0.0 , 1.0 ;
  ( off , no ) 0.9 , 0.1 ;
  default 0.2 , 0.8 ;
}
probability ( rain ) { table 0.7 , 0.3 ; }
probability ( hose | rain ) { table 0.5 , 0.9 , 0.3 , 0.1 , 0.2 , 0 ; }
"""


def random_table(rng, shape):
    table = rng.integers(-2, 3, shape) if rng.random() < 0.5 else rng.normal(size=shape)
    table = table * rng.choice([1.0, 1.0, 1.0, 500.0])
    return np.where(rng.random(shape) < rng.choice([0, 0, 0.15]), np.inf, table)


def random_form(rng, k):
    """A pairwise form, and its table."""
    weight, cap = rng.choice([0, 0.3, 1, 2.5, 900]), rng.choice([0, 1, 2.7, np.inf])
    match rng.integers(4):
        case 0:
            weight = rng.choice([weight, -weight, np.inf])
            return ln.Potts(weight), truth.potts_table(k, weight)
        case 1:
            return ln.TruncatedLinear(weight, cap), truth.truncated_table(k, weight, cap, 1)
        case 2:
            return ln.TruncatedQuadratic(weight, cap), truth.truncated_table(k, weight, cap, 2)
    rows = rng.choice([n for n in range(1, k + 1) if k % n == 0])
    shape, offset = (rows, k // rows), rng.choice([0, 1, -0.4, 2.5, -7.25], 2)
    stiffness, cyclic = rng.choice([0, 0.2, 1, 800], 2), np.flatnonzero(rng.random(2) < 0.5)
    form = ln.Spring(shape, offset, stiffness, cyclic=cyclic)
    return form, truth.spring_table(shape, offset, stiffness, cyclic)


def random_scopes(rng, n, loops):
    if loops:
        return [rng.permutation(n)[: rng.integers(2, 4)] for _ in range(rng.integers(8) * (n > 1))]
    left, scopes = rng.permutation(n).tolist(), []
    placed = [left.pop()]
    while left:
        new = [left.pop() for _ in range(min(rng.integers(1, 3), len(left)))]
        scopes += [rng.permutation([rng.choice(placed), *new])] * (rng.random() < 0.85)
        placed += new
    return scopes


def random_problem(seed, loops):
    """A graph, its factors as tables, evidence, and the energy of every labeling."""
    rng = np.random.default_rng(seed)
    n = rng.integers(1, 6)
    n_states = rng.integers(1, 4, n) if rng.random() < 0.5 else np.full(n, rng.integers(2, 5))
    scopes = random_scopes(rng, n, loops) + [[v] for v in rng.integers(n, size=n)] + [[]]
    graph, factors = ln.FactorGraph(n_states), []
    for scope in (list(scopes[i]) for i in rng.permutation(len(scopes))):
        shape = tuple(n_states[scope])
        energies = table = random_table(rng, shape) if scope else np.array(rng.normal())
        if len(shape) == 2 and shape[0] == shape[1] and rng.random() < 0.6:
            energies, table = random_form(rng, shape[0])
        weight = rng.choice([1, 1, 1, 0.5, 0])
        graph.add_factors([scope], energies, weights=None if weight == 1 else [weight])
        factors.append((scope, weight * table if weight else np.zeros(shape)))
    evidence = {v: rng.integers(n_states[v]) for v in range(n) if rng.random() < 0.15}
    return graph, factors, evidence, truth.joint_energies(n_states, factors, evidence)

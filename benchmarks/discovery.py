"""Searches for graphs, beside causal-learn, lingam and Antecedent: their speed, and their accuracy on fresh seeds."""

import contextlib
import io
import statistics
import sys
from functools import partial
from pathlib import Path

import numpy as np
from timing import heading, once, row, warm

from causalppl import CausalError
from causalppl.discovery import Structure, distance, fci, gin, lingam, pc, rank_structure

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from linear_models import CHAIN, HIERARCHY, simulate, sparse_graph

ALPHA = 0.01
CLUSTERS = [{letter + digit for digit in "123"} for letter in "abc"]
SACHS = Path(__file__).parents[2] / "shared" / "data" / "sachs"


def matrix(data):
    return np.column_stack([data[name] for name in data])


def quietly(call, *args, **options):
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        return call(*args, **options)


def from_marks(names, marks):
    pairs = [(names[a], names[b], marks[a, b], marks[b, a]) for a, b in np.argwhere(marks)]
    directed = frozenset((a, b) for a, b, near, far in pairs if (near, far) == (-1, 1))
    others = frozenset((a, b) for a, b, near, far in pairs if a < b and {near, far} != {-1, 1})
    return Structure("peer", tuple(names), directed, others)


def peer_pc(data):
    from causallearn.search.ConstraintBased.PC import pc

    return from_marks(list(data), pc(matrix(data), ALPHA, show_progress=False).G.graph)


def peer_fci(data):
    from causallearn.search.ConstraintBased.FCI import fci

    return from_marks(list(data), quietly(fci, matrix(data), alpha=ALPHA, show_progress=False)[0].graph)


def peer_lingam(data):
    from lingam import DirectLiNGAM

    slopes, names = DirectLiNGAM().fit(matrix(data)).adjacency_matrix_, list(data)
    return Structure("peer", tuple(names), frozenset((names[a], names[b]) for b, a in np.argwhere(slopes)))


def discovery():
    from antecedent.discovery import PC
    from causallearn.search.HiddenCausal.GIN.GIN import GIN
    from causallearn.search.HiddenCausal.RLCD import RLCD

    heading("Discovery")
    wide = simulate(sparse_graph(0, 100, 3), 5000, 0, low=0.3, high=0.9)
    half, small = simulate(sparse_graph(0, 50), 1000, 0, "uniform"), simulate(sparse_graph(0, 4), 500, 0, "uniform")
    chain, tree = simulate(CHAIN, 500, 0, "skewed"), simulate(HIERARCHY, 5000, 0)
    for peer in (peer_pc, peer_fci, peer_lingam):
        peer(small)
    ours, theirs = warm(partial(pc, wide, alpha=ALPHA, depth=2), partial(PC(ALPHA, fdr=False).run, wide, threads=1))
    row("`pc`, 100 variables, 5,000 rows, depth 2", ours, "Antecedent", theirs, "2x")
    for job, search, data, name, peer, target in [
        ("100 variables, 5,000 rows", pc, wide, "causal-learn", peer_pc, "20x"),
        ("100 variables, 5,000 rows", fci, wide, "causal-learn", peer_fci, "10x"),
        ("50 variables, 1,000 rows", lingam, half, "lingam", peer_lingam, "10x"),
        ("9 indicators, 500 rows", gin, chain, "causal-learn", lambda data: GIN(matrix(data)), "50x"),
        ("12 indicators, 5,000 rows", rank_structure, tree, "RLCD", lambda data: quietly(RLCD, matrix(data)), "2x"),
    ]:
        level = {"alpha": ALPHA} if search in (pc, fci) else {}
        ours = warm(partial(search, data, **level), repeats=3)[0]
        row(f"`{search.__name__}`, {job}", ours, name, once(partial(peer, data))[0], target)


def pag_errors(found, graph):
    """Pairs that are wrongly linked or unlinked, and arrows from a variable that is no cause."""
    links = [{frozenset(pair) for pair in one.directed | one.undirected} for one in (found, fci(graph))]
    return len(links[0] ^ links[1]) + sum(b not in graph.descendants(a) for a, b in found.directed)


def discovery_accuracy(seeds=range(1000, 1020)):
    print("\n### Errors in a graph, the mean of 20 seeds\n\n| Job | causalppl | Peer |\n|---|---|---|")
    for search, peer, size, hidden, noise, errors in [
        (pc, peer_pc, 20, 0, "normal", lambda found, graph: distance(found, graph.equivalence_class())),
        (fci, peer_fci, 12, 2, "normal", pag_errors),
        (lingam, peer_lingam, 10, 0, "uniform", distance),
    ]:
        counts = []
        for seed in seeds:
            graph = sparse_graph(seed, size, 2.5)
            graph = graph.marked(latent=graph.nodes[:hidden])
            data = simulate(graph, 2000, seed, noise, 0.3, 0.9)
            counts.append([errors(method(data), graph) for method in (search, peer)])
        ours, theirs = map(statistics.mean, zip(*counts, strict=True))
        print(f"| `{search.__name__}`, {size} variables, 2,000 rows | {ours:.2f} | {theirs:.2f} |", flush=True)
    for noise in ("uniform", "skewed", "peaked", "laplace"):
        found = [gin(simulate(CHAIN, 2000, seed, noise)) for seed in seeds]
        right = sum([one.clusters[name] for name in one.order] == CLUSTERS for one in found)
        print(f"| `gin`, {noise} noise: runs with the right clusters and order | {right} | |")
    right = 0
    for seed in seeds:
        with contextlib.suppress(CausalError):  # A refusal is not right.
            right += not distance(rank_structure(simulate(HIERARCHY, 5000, seed)), HIERARCHY)
    print(f"| `rank_structure`: runs with the whole hierarchy | {right} | |")


def sachs():
    import pandas

    if not SACHS.is_dir():
        return
    data, edges = (pandas.read_csv(SACHS / f"sachs_{name}.csv") for name in ("continuous", "consensus_edges"))
    truth = Structure("consensus", tuple(data), frozenset(map(tuple, edges.to_numpy())))
    print("\n### Sachs\n\n| Search | Edges | In the consensus | With its direction | Distance | Time |")
    print("|---|---|---|---|---|---|")
    for name, search in {"`pc`, linear": partial(pc, test="linear"), "causal-learn's PC": peer_pc, "`pc`": pc}.items():
        seconds, found = once(partial(search, data))
        pairs = found.directed | found.undirected
        counts = len(pairs), sum(bool(truth.ends(*pair)) for pair in pairs), len(found.directed & truth.directed)
        print("|", " | ".join(map(str, (name, *counts, distance(found, truth), f"{seconds:.2g} s"))), "|", flush=True)

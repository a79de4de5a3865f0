"""`check`: test the independencies that a graph implies, and name the edges that it seems to lack."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from causalppl.errors import CausalError
from causalppl.estimation.dependence import copies
from causalppl.estimation.inputs import Data, graph_and_states
from causalppl.estimation.report import Finding, Report
from causalppl.graph import CausalGraph
from causalppl.graph.arguments import as_names
from causalppl.graph.independence import Independence
from causalppl.stats import holm, independence_test
from causalppl.stats.arguments import checked_alpha, checked_seed
from causalppl.stats.series import refuse_series
from causalppl.table import Column

if TYPE_CHECKING:
    from causalppl.model import SCM

_MOST_VARIABLES = 250
_LEAST_ROWS = 10
_BATCH = 100
_RIVAL_EDGES = 4
_MOST_EDGES = 20
_MOST_COPIES = 1.1  # Of a row, on average.


def check(
    model_or_graph: SCM | CausalGraph,
    data: Any,
    *,
    alpha: float = 0.05,
    test: str = "nonlinear",
    latent: str | Iterable[str] = (),
    missing: str = "refuse",
    seed: int | None = 0,
) -> Report:
    """Test a graph, or a model's graph, against a table.

    Args:
        data: a data frame, a dict of columns, or the path of a CSV or Parquet file.
        alpha: the greatest chance of any false alarm, over all the tests together.
        test: "nonlinear" suits any data. "linear" and "discrete" are faster, where they apply.
        latent: more variables that are not measured. For a fitted model, all that the table lacks are.
        missing: "drop" leaves a row out of each test that needs one of its empty cells, and counts such rows.
    """
    graph, states = graph_and_states(model_or_graph)
    alpha = checked_alpha(alpha)
    seed, graph = checked_seed(seed), graph.marked(latent=graph.latent.union(as_names(latent)))
    table = Data(data, graph, states, missing)
    lacking = [name for name in table.absent if name not in graph.deterministic]
    if lacking and not (table.table and getattr(model_or_graph, "parameters", None)):
        try:
            table.table.require(lacking[0])
        except CausalError as error:
            raise CausalError(f"{error} If it was not measured, name it in latent.") from None
    if len(table.table) > _MOST_VARIABLES:
        raise CausalError(
            f"The graph has {len(table.table)} measured variables, and the limit is {_MOST_VARIABLES}, since each pair "
            "is a test. Check a part of it, by naming the rest in latent."
        )
    graph = graph.marked(latent=graph.latent.union(table.absent))
    implied = list(iter(graph.implied_independencies()))
    needed = {name for one in implied for name in (one.a, one.b, *one.given)}
    gappy = table.demand_leave(name for name in table.table if name in needed)
    columns = {name: table[name] for name in table.table}
    if implied:
        _refuse_copies(list(columns.values()))
        refuse_series(list(columns.values()), "check")
    pvalues, strengths, rows = _run(implied, table, set(gappy), test, seed)
    found = [
        Finding(*parts)
        for parts in zip(implied, pvalues, holm(np.array(pvalues)).tolist(), strengths, rows, strict=True)
    ]
    tests = sorted((one for one in found if not np.isnan(one.pvalue)), key=lambda one: (one.pvalue, -one.strength))
    if implied and not tests:
        raise CausalError(
            f"None of the implied independencies, such as {implied[0]}, can be tested on these {table.table.rows:,} "
            "rows: they are too few, or a variable is constant or fixed by those that are given."
        )
    return Report(
        tests=tuple(tests),
        untested=tuple(one.independence for one in found if np.isnan(one.pvalue)),
        missing_edges=_missing_edges(graph, [one.independence for one in tests if one.adjusted <= alpha]),
        alpha=alpha,
        rows=table.table.rows,
        incomplete=int(np.any([table.gaps(name) for name in gappy], axis=0).sum()),
        graph=graph,
        columns=columns,
        model=None if isinstance(model_or_graph, CausalGraph) else model_or_graph,
        seed=seed,
    )


def _refuse_copies(columns: Sequence[Column]) -> None:
    if plain := [column.values for column in columns if column.values.ndim == 1]:
        finest = max(plain, key=lambda values: len(np.unique(values[:1000])))
        counts = copies(finest, (column.values for column in columns if column.values is not finest))
        if counts is not None and counts.mean() > _MOST_COPIES:
            raise CausalError(
                f"{(counts > 1).sum():,} of the {len(counts):,} rows are the same as another in every column, which "
                "would raise false alarms. Keep one row for each unit."
            )


def _run(implied: Sequence[Independence], table: Data, gappy: set[str], test: str, seed: int) -> list[list[Any]]:
    """The p-value, strength and number of rows of each test. Those that can use the same rows run together."""
    from tqdm import tqdm

    together: dict[frozenset[str], list[int]] = {}
    for at, one in sorted(enumerate(implied), key=lambda pair: sorted(pair[1].given)):
        together.setdefault(frozenset(gappy & {one.a, one.b, *one.given}), []).append(at)
    answers, rows = np.full((2, len(implied)), np.nan), np.zeros(len(implied), dtype=int)
    with tqdm(total=len(implied), desc="Testing", delay=3, leave=False, disable=None) as progress:
        for members in together.values():
            names = sorted({name for at in members for name in (implied[at].a, implied[at].b, *implied[at].given)})
            columns, index = list(table.complete(names).values()), {name: at for at, name in enumerate(names)}
            rows[members] = len(columns[0].values)
            if rows[members[0]] < _LEAST_ROWS:
                continue
            tester = independence_test(columns, test, seed)
            for start in range(0, len(members), _BATCH):
                batch = members[start : start + _BATCH]
                asked = (implied[at] for at in batch)
                answers[:, batch] = tester((index[a], index[b], [index[z] for z in given]) for a, b, given in asked)
                progress.update(len(batch))
    return [*answers.tolist(), rows.tolist()]


def _missing_edges(graph: CausalGraph, failures: Sequence[Independence]) -> list[tuple[str, str]]:
    """One missing edge fails many tests. Of the worst few, add the edge that accounts for the most, and repeat."""
    edges: list[tuple[str, str]] = []
    while failures and len(edges) < _MOST_EDGES:
        options = [
            (edge, mended, [one for one in failures if mended.d_separated(*one)])
            for edge, mended in _mended(graph, failures[:_RIVAL_EDGES])
        ]
        edge, graph, failures = min(options, key=lambda option: len(option[2]))
        edges.append(edge)
    return edges


def _mended(graph: CausalGraph, failures: Iterable[Independence]) -> Iterator[tuple[tuple[str, str], CausalGraph]]:
    for a, b, _ in failures:
        for edge in ((a, b), (b, a)):
            if edge[0] not in graph.descendants(edge[1]):
                yield edge, CausalGraph(graph.edges | {edge}, graph.nodes, graph.latent, selected=graph.selected)

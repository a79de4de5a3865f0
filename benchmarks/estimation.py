"""`estimate` beside DoWhy's and Antecedent's doubly robust estimators, and error rates of `estimate` and `check`."""

import logging
import tracemalloc
import warnings
from contextlib import suppress
from functools import partial

import numpy as np
import pandas
from studies import STUDIES, curved, linear, random_story
from timing import heading, once, row, show, warm

from causalppl import CausalError, CausalGraph, check


def antecedent(study, **options):
    """With `bootstrap=0` its interval is analytic, which is its fastest. By default it resamples."""
    import antecedent
    from antecedent.estimators import Aipw

    query = antecedent.AverageEffect("t", "y")
    result = antecedent.analyze(study.data, graph=study.edges, query=query, estimator=Aipw(**options), refute=False)
    assert result.estimate.se_analytic > 0
    return result.estimate.ate


def dowhy(study, interval=True):
    """Its only interval is a bootstrap."""
    import networkx
    from dowhy import CausalModel

    logging.getLogger("dowhy").setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = CausalModel(pandas.DataFrame(study.data), "t", "y", graph=networkx.DiGraph(study.edges))
        estimand = model.identify_effect(proceed_when_unidentifiable=True)
        return model.estimate_effect(estimand, "backdoor.doubly_robust", confidence_intervals=interval).value


def draws(make, rows, count):
    return (make(np.random.default_rng([rows, seed]), rows) for seed in range(count))


def beside_peers():
    analytic = partial(antecedent, bootstrap=0)
    heading("An average effect with its interval, 10 covariates")
    for make in (linear, curved):
        for rows in (1000, 10_000, 100_000):
            studies, job = list(draws(make, rows, 5 if rows < 100_000 else 2)), f"{make.__name__}, {rows:,} rows"
            ours, theirs = np.mean([warm(one.estimate, partial(analytic, one), repeats=3) for one in studies], axis=0)
            row(job, ours, "Antecedent, analytic interval", theirs, "2x")
            if rows == 1000:
                row(job, ours, "Antecedent, default interval", once(partial(antecedent, studies[0]))[0], "2x")
                row(job, ours, "DoWhy", once(partial(dowhy, studies[0]))[0], "2x")
    print("\n| Root mean square error, 100 studies of 2,000 rows | causalppl | Antecedent | DoWhy |\n|---|---|---|---|")
    for make in (linear, curved):
        errors = [
            np.array([one.estimate().value, analytic(one), dowhy(one, False)]) - one.truth
            for one in draws(make, 2000, 100)
        ]
        print(f"| {make.__name__} |", *(f"{rms:.3f} |" for rms in np.sqrt(np.mean(np.square(errors), 0))), flush=True)


def scaling():
    print("\n| Job | 100,000 rows | 1,000,000 rows | Time | Memory |\n|---|---|---|---|---|")

    def checking(rng, rows):
        edges, data = random_story(np.random.default_rng(0), 1_000_000, "nonlinear", 4)
        return partial(check, CausalGraph(edges), {name: column[:rows] for name, column in data.items()})

    for job, make in (("estimate", lambda rng, rows: curved(rng, rows).estimate), ("check", checking)):
        costs = []
        for rows in (100_000, 1_000_000):
            [call] = draws(make, rows, 1)
            tracemalloc.start()
            call()
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            costs.append((min(once(call)[0] for _ in range(2)), peak))
        cells = [f"{show(seconds)}, {peak / 1e6:.0f} MB" for seconds, peak in costs]
        print(f"| `{job}` |", *(f"{cell} |" for cell in cells + [f"{b / a:.1f}x" for a, b in zip(*costs, strict=True)]))


def estimation():
    beside_peers()
    scaling()


def coverage(count=400):
    print(f"\n| {count} studies | Covered, 2,000 rows | Bias | Spread | Refused | Covered, 500 rows | Refused |")
    print("|---|---|---|---|---|---|---|")
    for make in STUDIES:
        (covered, errors), (small, _) = (answered(make, rows, count) for rows in (2000, 500))
        figures = f"{covered.mean():.1%} | {errors.mean():.3f} | {errors.std():.3f} | {count - len(errors)}"
        print(f"| {make.__name__} | {figures} | {small.mean():.1%} | {count - len(small)} |", flush=True)


def answered(make, rows, count):
    """Whether each interval holds the truth, and each error, for the studies that are not refused."""
    results = []
    for study in draws(make, rows, count):
        with suppress(CausalError):
            effect = study.estimate()
            results.append((effect.interval[0] <= study.truth <= effect.interval[1], effect.value - study.truth))
    return np.array(results).T


def false_alarms(rows=1000, count=400):
    print(f"\n| {count} graphs of 6 variables, {rows:,} rows | False alarms | A removed edge is noticed | And named |")
    print("|---|---|---|---|")
    for kind in ("linear", "nonlinear", "discrete", "mixed"):
        results = []
        for seed, (edges, data) in enumerate(draws(partial(random_story, kind=kind, size=6), rows, count)):
            removed = edges[seed % len(edges)]
            report = check(CausalGraph([edge for edge in edges if edge != removed], list(data)), data)
            named = list(map(set, report.missing_edges)) == [set(removed)]
            results.append((not check(CausalGraph(edges), data), not report, named))
        print(f"| {kind} |", *(f"{share:.1%} |" for share in np.mean(results, axis=0)), flush=True)

"""A Python number takes some route to `y`, and shows there only in a window too narrow for trial runs to find."""

import bisect
import csv
import io
import json
import math
from collections import ChainMap, namedtuple
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial, wraps
from heapq import heappush
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
from helpers import normal

from causalppl import CausalError, scm

ROUTES = {}
Pair = namedtuple("Pair", "first second")


def route(needs, may=""):
    def register(function):
        ROUTES[function.__name__] = function, set(needs), set(may)

    return register


@dataclass(frozen=True)
class Frozen:
    first: float
    second: float


class Ledger(dict):
    def note(self, key, value):
        super().__setitem__(key, value)


class Base:
    def __init__(self, first):
        self.first = first


class Child(Base):
    def __init__(self, first, second):
        self.second = second
        super().__init__(first)


@route("a")
def frozen_dataclass(a, b):
    return Frozen(a, b).first


@route("a")
def method_called_on_its_class(a, b):
    values = []
    list.append(values, a)
    return values[0]


@route("a")
def inherited_builtin_method(a, b):
    ledger = Ledger()
    ledger.note("key", a)
    return ledger["key"]


@route("b")
def inherited_constructor(a, b):
    return Child(a, b).second


@route("a")
def attribute_of_a_class(a, b):
    class Settings:
        pass

    Settings.rate = a
    return Settings().rate


@route("a")
def records(a, b):
    pair = Pair(second=b, first=a)
    space = SimpleNamespace(first=pair.first, second=b)
    table = dict(first=space.first, second=b)  # noqa: C408
    return {**table}["first"]


@route("a")
def decorated_helper(a, b):
    def logged(function):
        @wraps(function)
        def wrapper(*args, **kwargs):
            return function(*args, **kwargs)

        return wrapper

    return logged(lambda x, y, z, w: x + z)(a, b, z=a, w=b)


@route("a")
def starred_assignment(a, b):
    values = [b, a, b, a, b]
    _, *middle, next_to_last, _ = values
    return middle[0] + next_to_last


@route("ab")
def chained_comparison(a, b):
    above, below = 1 < a < b, -1 > a > b
    return above + below


@route("a")
def sent_through_generators(a, b):
    def inner():
        return (yield)

    def outer():
        yield (yield from inner())

    generator = outer()
    next(generator)
    return generator.send(a)


@route("ab")
def first_that_passes(a, b):
    return next((x for x in (a, b) if x < 9), 0.0)


@route("ab")
def first_turn_of_a_filter(a, b):
    for x in (x for x in (a, b) if x < 9):
        return x
    return 0.0


@route("a")
def wrapper_of_a_dict(a, b):
    top = {}
    chain = ChainMap(top, {"key": 1.0})
    chain["key"] = a
    return top["key"]


@route("ab")
def writers(a, b):
    rows, text = io.StringIO(), io.StringIO()
    writer = csv.writer(rows)
    writer.writerow([a])
    json.dump(b, text)
    return float(rows.getvalue()) + float(text.getvalue())


@route("ab")
def changes_by_helpers(a, b):
    heap, ordered = [], []
    push, insert = partial(heappush, heap), lambda x: bisect.insort(ordered, x)
    push(a)
    insert(b)
    return heap[0] + ordered[0]


@route("a")
def outputs_of_ufuncs(a, b):
    out = np.zeros(1)
    np.add([a], 1.0, out)
    _ = np.add(out, b)
    return out[0]


@route("ab")
def shallow_copy(a, b):
    lists = {"key": [b]}
    copy = dict(lists)
    copy["key"].append(a)
    return sum(map(sum, lists.values()))


@route("b", may="a")
def row_first_met_by_a_computed_key(a, b):
    rows = [[b], [1.0]]
    row = rows[a > 9]
    return rows[0][0] + 0 * len(row)


@route("a")
def default_of_get(a, b):
    values = []
    {}.get("key", values).append(a)
    return values[0]


@route("a", may="b")
def pandas_reads_the_callers_variables(a, b):
    return len(pd.DataFrame({"x": [0.0, 1.0]}).query("x > @a"))


@route("ab")
def manager_that_swallows(a, b):
    class Quiet:
        def __enter__(self):
            pass

        def __exit__(self, *error):
            return True

    result = 0.0
    with Quiet():
        math.log(9 - a)
        result = b
    return result


@route("ab")
def generator_that_swallows(a, b):
    @contextmanager
    def quiet():
        try:
            yield
        except ValueError:
            return

    result = 0.0
    with quiet():
        math.log(9 - a)
        result = b
    return result


@pytest.mark.parametrize("name", ROUTES)
def test_the_parents(name):
    function, needs, may = ROUTES[name]

    def story():
        a, b, gate = (normal(name).item() for name in ("a", "b", "gate"))
        result = float(function(a, b))
        normal("y", result if abs(3 * gate - 0.1234) < 1e-7 else 0.0)

    assert {parent for parent, child in scm(story).graph.edges if child == "y"} - may == needs | {"gate"}


def test_seeded_constants_are_no_randomness():
    model = scm(lambda: normal("y", normal("x") * np.random.default_rng(3).uniform()))
    assert model.effect("x", "y", n=20).value == pytest.approx(np.random.default_rng(3).uniform(), abs=1e-5)


def test_a_batch_does_not_pass_over_a_variable_that_the_graph_lacks():
    def story():
        n = int(pyro.sample("n", dist.Poisson(2.0)))
        normal("y", {289: lambda: normal("z").item()}.get(n * n, float)())

    with pytest.raises(CausalError, match="drew 'z' in a branch"):
        scm(story).do(n=17).mean("y")

"""Stories that keep Python numbers in containers and objects, with too many states to try them all."""

import heapq
import io
import math
import sys
from collections import Counter, defaultdict, deque, namedtuple
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial, reduce

import numpy as np
import pandas as pd
import pyro
import pytest
import torch
from helpers import assert_batched_equals_loop, coin, edges, normal
from random_python import Program

from causalppl import CausalError, scm
from causalppl.program import runtime
from causalppl.program.extraction import Surroundings
from causalppl.program.extraction.bounds import Bounds
from causalppl.program.extraction.probes import Prober

SIZE = 10
PATTERN = [1, 0, 1, 1, 0, 0, 1, 0, 1, 0]
EVERY = " ".join(f"x{i}>y" for i in range(SIZE))
CHAIN = " ".join(f"x{i - 1}>x{i}" for i in range(1, SIZE))
TWO_BACK = CHAIN + "".join(f" x{i - 2}>x{i}" for i in range(2, SIZE))
PAIRS = " ".join(f"x{i}>y{i}" for i in range(SIZE))
STORIES = {}
SHARED = {}


def story(truth):
    def register(function):
        STORIES[function.__name__] = function, edges(truth)

    return register


def bits():
    drawn = []
    for i in range(SIZE):
        drawn.append(int(coin(f"x{i}").item()))
    return drawn


def in_window(number):
    return abs(3 * number - 0.1234) < 1e-7


@story(EVERY)
def list_equals_a_pattern():
    normal("y", 5.0 if bits() == PATTERN else 0.0)


@story(EVERY)
def all_match():
    v = bits()
    normal("y", 5.0 * all(v[i] == PATTERN[i] for i in range(SIZE)))


@story(EVERY)
def dict_keyed_by_a_tuple():
    normal("y", {tuple(PATTERN): 5.0}.get(tuple(bits()), 0.0))


@story(EVERY)
def joined_into_text():
    normal("y", float("".join(map(str, bits())) == "1011001010"))


@story(EVERY)
def loop_that_breaks():
    loc = 1.0
    for bit, wanted in zip(bits(), PATTERN, strict=True):
        if bit != wanted:
            loc = 0.0
            break
    normal("y", loc)


@story(EVERY)
def recursive_match():
    def matches(v, i=0):
        return i == SIZE or (v[i] == PATTERN[i] and matches(v, i + 1))

    normal("y", float(matches(bits())))


@story(EVERY)
def flags_set_by_branches():
    on = set()
    for i in range(SIZE):
        if coin(f"x{i}"):
            on.add(i)
    normal("y", float(on == {0, 2, 3, 6, 8}))


@story(EVERY)
def filtered_comprehension():
    v = bits()
    normal("y", float([i for i in range(SIZE) if v[i]] == [0, 2, 3, 6, 8]))


@story(EVERY)
def filtered_generator():
    v = bits()
    normal("y", float(sum(2**i for i in range(SIZE) if v[i]) == 333))


@story(EVERY)
def in_a_numpy_array():
    v = np.zeros(SIZE)
    for i in range(SIZE):
        v[i] = coin(f"x{i}")
    normal("y", float(np.array_equal(v, PATTERN)))


@story(EVERY)
def back_into_a_tensor():
    normal("y", (torch.tensor(bits()) == torch.tensor(PATTERN)).all().float())


@story(EVERY)
def lock_in_an_object():
    @dataclass
    class Lock:
        pressed: list = field(default_factory=list)

        def press(self, key):
            self.pressed.append(key)

        @property
        def opens(self):
            return self.pressed == PATTERN

    lock = Lock()
    for i in range(SIZE):
        lock.press(1 if coin(f"x{i}") else 0)
    normal("y", float(lock.opens))


@story(EVERY)
def code_in_a_global():
    def note(i):
        SHARED["code"] = 2 * SHARED["code"] + int(coin(f"x{i}"))

    SHARED["code"] = 0
    for i in range(SIZE):
        note(i)
    loc = float(SHARED["code"] == 714)
    SHARED.clear()
    normal("y", loc)


@story(EVERY)
def helper_that_runs_for_one_pattern():
    def unlock():
        nonlocal loc
        loc = 5.0

    loc = 0.0
    if bits() == PATTERN:
        unlock()
    normal("y", loc)


@story(EVERY)
def method_that_runs_for_one_pattern():
    class Door:
        gap = 0.0

        def open(self):
            self.gap = 1.0

    door = Door()
    if bits() == PATTERN:
        door.open()
    normal("y", door.gap)


@story(EVERY)
def missing_key_is_caught():
    key, loc = tuple(bits()), 0.0
    with suppress(KeyError):
        loc = {tuple(PATTERN): 5.0}[key]
    normal("y", loc)


@story(EVERY)
def reduced_by_a_library():
    normal("y", float(reduce(lambda code, bit: 2 * code + bit, bits()) == 714))


@story(EVERY)
def kept_in_a_heap():
    queue = []
    for i, bit in enumerate(bits()):
        heapq.heappush(queue, bit * 2**i)
    normal("y", float(sum(queue) == 333))


@story(EVERY)
def sorted_into_groups():
    groups = [[], []]
    for i, bit in enumerate(bits()):
        chosen = groups[bit]
        chosen.append(i)
    normal("y", float(groups[1] == [0, 2, 3, 6, 8]))


@story(EVERY)
def appended_to_either_list():
    yes, no = [], []
    for i in range(SIZE):
        (yes if coin(f"x{i}") else no).append(i)
    normal("y", float(no == [1, 4, 5, 7, 9]))


@story(EVERY)
def counted_by_key():
    counts = Counter()
    for i, bit in enumerate(bits()):
        counts[bit] += 2**i
    normal("y", float(counts[1] == 333))


@story(EVERY)
def matched_by_a_statement():
    match bits():
        case [1, 0, 1, 1, 0, 0, 1, 0, 1, 0]:
            loc = 1.0
        case _:
            loc = 0.0
    normal("y", loc)


@story(EVERY)
def saturated_count():
    normal("y", math.tanh(20 * (sum(bits()) - 8.5)))


@story(EVERY)
def plate_that_grows_for_one_pattern():
    with pyro.plate("rows", 1 + (bits() == PATTERN)):
        normal("y")


@story(EVERY)
def queue_that_moves_for_one_pattern():
    queue = [0.0, 5.0]
    if bits() == PATTERN:
        queue.pop(0)
    normal("y", queue[0])


@story(EVERY + " z>y")
def tensor_used_for_one_pattern():
    v, z = bits(), normal("z")
    normal("w")
    normal("y", z * (v == PATTERN))


@story(EVERY + " z>y")
def other_line_draws_for_one_pattern():
    v, z = bits(), normal("z")
    if v == PATTERN:
        normal("y", z)
    else:
        normal("y")


@story(EVERY + " z>y")
def function_picked_for_one_pattern():
    v, z = bits(), normal("z")
    normal("y", {tuple(PATTERN): lambda z: z}.get(tuple(v), lambda z: 0.0)(z))


@story(EVERY + " z>y")
def tensor_kept_for_one_pattern():
    loc = normal("z")
    for i, wanted in enumerate(PATTERN):
        if coin(f"x{i}") != wanted:
            loc = 0.0
    normal("y", loc)


@story(EVERY + " z>y" + "".join(f" x{i}>z" for i in range(SIZE)))
def variable_drawn_for_one_pattern():
    normal("y", int(coin("z")) if bits() == PATTERN else 0.0)


@story("x>y z>y")
def window_in_an_endless_generator():
    def levels(x, z):
        while True:
            yield z if in_window(x) else 0.0

    normal("y", next(levels(normal("x").item(), normal("z"))))


@story("x>y")
def window_in_a_default_and_a_partial():
    def bump(scale, at=normal("x").item()):  # noqa: B008
        return scale * in_window(at)

    normal("y", partial(bump, 2.0)())


@story("x>y")
def window_through_a_view():
    table = np.zeros((2, 2))
    flat = table.reshape(-1)
    flat[3] = normal("x").item()
    normal("y", float(in_window(table[1, 1])))


@story("x>y")
def window_through_shared_memory():
    array = np.zeros(2)
    tensor = torch.from_numpy(array)
    array[0] = in_window(normal("x").item())
    normal("y", tensor[0])


@story("x>y")
def window_in_an_expression_as_text():
    x = normal("x").item()  # noqa: F841
    normal("y", float(eval("in_window(x)")))


@story("x>y")
def window_in_a_named_tuple():
    point = namedtuple("Point", "a b")(normal("x").item(), 1.0)
    normal("y", float(in_window(point.a)))


@story("x>y")
def window_after_a_long_loop():
    v = [normal("x").item()]
    for _ in range(40_000):
        v[0] += 0.0
    normal("y", float(in_window(v[0])))


@story("x>y")
def window_in_a_cached_property():
    class Person:
        @cached_property
        def age(self):
            return normal("x").item()

    person = Person()
    assert person.age is not None
    normal("y", float(in_window(person.age)))


@story("x>y")
def window_in_a_class_attribute():
    class Town:
        level = normal("x").item()

    normal("y", float(in_window(Town().level)))


@story("x>y")
def window_on_printed_text():
    print(normal("x").item(), file=(text := io.StringIO()))
    normal("y", float(in_window(float(text.getvalue()))))


@story("x>y")
def window_in_a_data_frame():
    table = pd.DataFrame({"a": [0.0]})
    table.loc[0, "a"] = normal("x").item()
    normal("y", float(in_window(table.a[0])))


@story("x>y")
def far_tail_inside_vmap():
    normal("y", torch.vmap(lambda v: torch.relu(v - 4))(normal("x").expand(2)).sum())


@story("x>y")
def far_tail_through_backward():
    weight = torch.ones((), requires_grad=True)
    (weight * torch.relu(normal("x") - 4)).backward()
    normal("y", weight.grad)


@story("x>y z>y")
def misspelt_rare_branch():
    x, z = coin("x", 1e-6), normal("z")
    normal("y", z.sigmod() if x else 0.0)


@story(CHAIN)
def chain_of_coins():
    v = [0]
    for i in range(SIZE):
        v.append(int(coin(f"x{i}", 0.9 if v[i] else 0.2)))


@story(CHAIN)
def chain_appended_in_both_arms():
    v = [0]
    for i in range(SIZE):
        if coin(f"x{i}", [0.2, 0.9][v[-1]]):
            v.append(1)
        else:
            v.append(0)


@story(CHAIN)
def chain_drawn_in_both_arms():
    v = {-1: 0.0}
    for i in range(SIZE):
        if v[i - 1] > 1:
            v[i] = normal(f"x{i}", 2.0).item()
        elif v[i - 1] > 0:
            v[i] = normal(f"x{i}", 1.0).item()
        else:
            v[i] = normal(f"x{i}").item()


@story(CHAIN)
def chain_in_an_array_with_a_window():
    v = np.zeros(SIZE + 1)
    for i in range(SIZE):
        v[i + 1] = normal(f"x{i}", float(in_window(v[i]))).item()


@story(CHAIN)
def chain_of_states():
    @dataclass
    class State:
        day: int
        level: float

    def advance(state):
        return State(state.day + 1, normal(f"x{state.day}", max(state.level, 0.0)).item())

    state = State(0, 0.0)
    for _ in range(SIZE):
        state = advance(state)


@story(TWO_BACK)
def sliding_window():
    recent = deque([1, 1], maxlen=2)
    for i in range(SIZE):
        recent.append(int(coin(f"x{i}", 0.9 if all(recent) else 0.2)))


@story(TWO_BACK)
def slice_of_a_history():
    v = []
    for i in range(SIZE):
        v = [*v, normal(f"x{i}", max(v[-2:], default=0.0)).item()]


@story(TWO_BACK)
def tables_by_name():
    table, v = defaultdict(lambda: 0.2, {(1,): 0.6, (1, 1): 0.9}), {}
    for i in range(SIZE):
        parents = [f"x{j}" for j in range(max(0, i - 2), i)]
        v[f"x{i}"] = int(coin(f"x{i}", table[tuple(v[parent] for parent in parents)]))


@story(TWO_BACK)
def noisy_or():
    v = []
    for i in range(SIZE):
        v.append(bool(coin(f"x{i}", 0.9 if any(v[j] for j in range(max(0, i - 2), i)) else 0.1)))


@story(CHAIN)
def matrix_of_mostly_zeros():
    weights, v = np.eye(SIZE, k=-1), np.zeros(SIZE)
    for i in range(SIZE):
        v[i] = normal(f"x{i}", float(weights[i] @ v)).item()


@story(PAIRS)
def each_with_its_own():
    for i, bit in enumerate([int(coin(f"x{i}")) for i in range(SIZE)]):
        coin(f"y{i}", 0.9 if bit else 0.1)


@story(PAIRS)
def people_in_a_dict():
    people = {i: {"age": normal(f"x{i}").item()} for i in range(SIZE)}
    for i, person in people.items():
        coin(f"y{i}", 0.9 if person["age"] > 1 else 0.1)


@story(PAIRS)
def members_of_a_set():
    sick = set()
    for i in range(SIZE):
        if coin(f"x{i}"):
            sick.add(i)
    for i in range(SIZE):
        coin(f"y{i}", 0.9 if i in sick else 0.1)


@story(PAIRS)
def agents_with_methods():
    class Agent:
        def __init__(self, i):
            self.i, self.sick = i, False

        def infect(self):
            self.sick = True

    agents = [Agent(i) for i in range(SIZE)]
    for agent in agents:
        if coin(f"x{agent.i}"):
            agent.infect()
    for agent in agents:
        coin(f"y{agent.i}", 0.9 if agent.sick else 0.1)


@story(PAIRS)
def closures_from_a_factory():
    def rule(level):
        return lambda: 0.9 if level > 1 else 0.1

    rules = [rule(normal(f"x{i}").item()) for i in range(SIZE)]
    for i in range(SIZE):
        coin(f"y{i}", rules[i]())


@pytest.mark.parametrize("name", STORIES)
def test_the_graph(name):
    function, truth = STORIES[name]
    assert scm(function).graph.edges == truth


def test_one_traced_run_bounds_the_parents_in_every_run():
    needed = 0
    for seed in range(250):
        program = Program(seed)
        if truth := program.edges:
            function = program.story(coin, normal)
            with runtime.isolated():
                bounds = Bounds(Prober(function, Surroundings(function)))
                bounds.follow_every_draw()
            found = {
                (x, y) for y, reach in bounds.reach().items() for x in (*reach.plain, *reach.gated, *reach.possible)
            }
            assert truth <= found, program.source
            needed += len(truth)
    assert needed > 100


def test_a_query_that_needs_the_one_pattern():
    model = scm(STORIES["list_equals_a_pattern"][0])
    assert model.do(**{f"x{i}": bit for i, bit in enumerate(PATTERN)}).mean("y").value == pytest.approx(5, abs=0.05)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_far_tail_inside_compiled_code():
    excess = torch.jit.trace(lambda x: torch.relu(x - 4), torch.ones(()))
    model = scm(lambda: normal("y", (x := normal("x")) + excess(x)))
    assert model.effect("x", "y", 6, 0, n=20).value == pytest.approx(8, abs=1e-4)


def test_a_variable_that_no_probe_can_find_is_refused():
    def one_of_many():
        if [int(coin(f"x{i}")) for i in range(20)] == PATTERN * 2:
            normal("z")

    def one_count():
        n = int(pyro.sample("n", pyro.distributions.Poisson(2.0)))
        normal("y", int(coin("z")) if n * n == 289 else 0.0)

    with pytest.raises(CausalError, match="draws 'z' only for some"):
        _ = scm(one_of_many).graph
    with pytest.raises(CausalError, match="drew 'z' in a branch"):
        scm(one_count).do(n=17).mean("y")


def test_a_method_that_the_story_never_calls_hides_nothing():
    class Net(torch.nn.Module):
        def forward(self, x):
            return 2 * x

        def slope(self, x):
            self(x).backward()
            return x.grad

    net = Net()
    assert not assert_batched_equals_loop(scm(lambda: normal("y", net(normal("x")))))


def test_a_debuggers_hook_is_put_back():
    def hook(frame, event, argument):
        return None

    previous = sys.gettrace()
    sys.settrace(hook)
    try:
        assert scm(STORIES["chain_of_coins"][0]).graph.edges == edges(CHAIN)
        assert sys.gettrace() is hook
    finally:
        sys.settrace(previous)


@pytest.mark.parametrize("chance", [0.03, 0.8, 0.97])
def test_a_count_that_only_one_arm_draws_is_not_taken_for_idle(chance):
    """Its typical values are all the same, and the first run that draws y does not draw it."""

    def story():
        gate, shown = (pyro.sample(name, pyro.distributions.Bernoulli(0.5)) for name in ("gate", "shown"))
        count = pyro.sample("count", pyro.distributions.Binomial(2, chance)) if gate else torch.zeros(())
        if shown:
            pyro.sample("y", pyro.distributions.Normal(0.5 * float(count) + (1 if gate else 0), 1.0))

    assert ("count", "y") in scm(story).graph.edges

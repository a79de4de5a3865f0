"""Seeded random Python on stored coins, with the coins that change its result by brute force."""

import itertools
import random
from textwrap import indent

import numpy as np

COINS = 6
START = """
class Cell:
    def __init__(self, value):
        self.value = value
    def put(self, value):
        self.value = value
    def bump(self):
        self.value += 1
    @property
    def twice(self):
        return 2 * self.value

def pick(test, yes, no):
    if test:
        return yes
    return no

def keep(store, key, value):
    store[key] = value

def strict(value):
    if value == 1:
        raise ValueError(value)
    return value

def those(values):
    for position, value in enumerate(values):
        if value:
            yield position

def story():
    def set_c(value):
        nonlocal c
        c = value
    def get_c():
        return c
    v = [int(coin(f"x{i}", P[i])) for i in range(6)]
    a, b, c, u, w, s = 0, 1, 0, [0, 1, 0], [1, 0, 2], set()
    d, m, o, q = {0: 0, 1: 1, 2: 0}, np.zeros((2, 3), int), Cell(0), Cell(1)
    r, p, n = u, o, [u, w]
"""
_LEAVES = "v[{i}];v[{i}];v[{i}];v[{i}];{j};a;b;c;get_c();u[{j}];u[-1];w[{j}];r[{j}];d[{j}];o.value;q.twice;p.value"
_LEAVES += ";m[0, {j}];m[1][{j}];len(u);len(d);len(s);sum(u);max(w);({j} in s);(4 in d);n[1][{j}];d.get(4, 0);m.sum()"
_EXPRESSIONS = """({e} + {e});({e} * {e});({e} == {e});({e} and {e});({e} or {e});(not {e});({e} if {e} else {e})
pick({e}, {e}, {e});v[{e} % 6];u[{e} % 3];d[{e} % 3];({e} in s);({e} in u);(0 < {e} < {e});({e}, {e})[{e} % 2]
any(v[k] for k in ({i}, {i}));all(x for x in u);sum(x for x in v[{i}:] if {e});sum(those(u));next(those(w), 0)
len([x for x in w if x == {e}]);(lambda z: z + {e})({e});min({e}, {e});sorted(u)[0];sum(d.values());list(d)[-1]
sum(x * y for x, y in zip(u, w));{{0: {e}, 1: {e}}}[{e} % 2];sum(map(lambda z: z * {e}, w));pick(*[{e}, {e}, {e}])
pick(no={e}, yes={e}, test={e});[*u, {e}][3];(u + w)[3];pick({e}, u, w)[{j}];m[{e} % 2, {j}]"""
_STATEMENTS = """a = {e};b = {e};a += {e};set_c({e});a, b = b, {e};u[{j}] = {e};r[{j}] = {e};u[{e} % 3] = {e}
d[{j}] = {e}
d[{e} % 5] = {e};d[4] = {e};keep(d, {j}, {e});keep(r, {j}, {e});o.value = {e};p.put({e});q.bump();p.value += 1
u.append({e});w.insert(0, {e});r.append({e});u.append(u.pop(0));w.reverse();u.sort()
u += [{e}];w.extend(v[{i}:]);s.add({e})
s.add({j});m[0, {j}] = {e};m[1] = {e};m[:, {j}] += {e};m.T[{j}, 1] = {e};m += {e};r = w;r = u if {e} else w;r = list(u)
p = q;p = pick({e}, o, q);n[{e} % 2][{j}] = {e};n[0] = w;d.update({{{j}: {e}}});d.setdefault(4, {e});u[:2] = {e}, {e}
setattr(o, "value", {e});[set_c(x) for x in w if {e}];any(set_c(x) or {e} for x in w);(o.put if {e} else q.put)({e})"""
_BLOCKS = [
    *["if {e}:\n{block}", "if {e}:\n{block}\nelse:\n{block}"] * 3,
    "if {e}:\n{block}\nelif {e}:\n{block}\nelse:\n{block}",
    "for k in range({e} % 3):\n{block}",
    "for a in tuple(w):\n{block}\n    if {e}:\n        break\nelse:\n{block}",
    "for b in those(v[{i}:]):\n    if {e}:\n        continue\n{block}",
    "b = 0\nwhile b < 2 and {e}:\n    b += 1\n    a += {e}",
    "try:\n    a = strict({e})\n{block}\nexcept ValueError:\n{block}",
    "try:\n{block}\n    b = [0, 1][{e}]\nexcept IndexError:\n    pass\nfinally:\n{block}",
]


def _choices(text):
    return text.replace("\n", ";").split(";")


class _Writer(dict):
    """Fills each field of a template anew."""

    def __init__(self, rng, depth):
        self.rng, self.depth = rng, depth

    def __missing__(self, field):
        rng = self.rng
        if field in "ij":
            return rng.randrange(COINS if field == "i" else 3)
        if field == "block":
            return indent("\n".join(self.statement() for _ in range(rng.randint(1, 2))), "    ")
        is_leaf = rng.random() < 0.45 + 0.2 * self.depth
        return f"int({self.fill(_choices(_LEAVES if is_leaf else _EXPRESSIONS))})".removeprefix("int" * is_leaf)

    def fill(self, templates):
        return self.rng.choice(templates).format_map(_Writer(self.rng, self.depth + 1))

    def statement(self):
        return self.fill(_BLOCKS if self.rng.random() < 0.5 - 0.2 * self.depth else _choices(_STATEMENTS))


class Program:
    """It draws x0 to x5 and then y0 to y5, each of which shows one thing that its statements have left."""

    def __init__(self, seed):
        rng = random.Random(seed)
        writer = _Writer(rng, 0)
        lines = [writer.statement() for _ in range(rng.randint(1, 5))]
        lines += [f"normal('y{i}', float({writer.fill(_choices(_LEAVES)[5:])}))" for i in range(6)]
        self.source = START + indent("\n".join(lines), "    ")
        self._chances = [rng.choice([0.001, 0.999]) for _ in range(COINS)]

    def story(self, coin, normal):
        scope = {"coin": coin, "normal": normal, "np": np, "P": self._chances}
        exec(self.source, scope)
        return scope["story"]

    @property
    def edges(self):
        results, now = {}, {}
        story = self.story(lambda name, _: now["bits"][int(name[1])], lambda name, loc: now["y"].update({name: loc}))
        for bits in itertools.product((0, 1), repeat=COINS):
            now.update(bits=bits, y=results.setdefault(bits, {}))
            story()
        return {
            (f"x{i}", name)
            for bits, result in results.items()
            for i in range(COINS)
            for name, loc in results[*bits[:i], 1, *bits[i + 1 :]].items()
            if loc != result[name]
        }

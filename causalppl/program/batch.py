"""Many units: their noise, their values so far, and the weight that the evidence gives them."""

from __future__ import annotations

import copy
import hashlib
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from causalppl.program.network import Node
from causalppl.program.noise import Coupling

NoiseKey = tuple[str, str, tuple[int, ...]]


class Column(NamedTuple):
    """A node's value for each unit. Where `exists` is false the story did not draw it, and the value is filler."""

    value: Tensor
    exists: Tensor | None = None

    def filled(self) -> Tensor:
        """The values, with NaN where the story did not draw one."""
        if self.exists is None:
            return self.value
        return torch.where(self.exists.reshape(-1, *(1,) * (self.value.dim() - 1)), self.value, torch.nan)


class Noise:
    """Standard normal draws for `size` units. Each variable has its own stream, whatever else is asked for."""

    #: Whether its units are ones that the story really draws, and not far rarer ones.
    is_plain = True

    def __init__(self, size: int, seed: object, draws: Mapping[NoiseKey, Tensor] | None = None) -> None:
        self.size, self.seed = size, seed
        self.draws = dict(draws or {})
        self._streams: set[int] = set()
        self._keys: dict[str, list[NoiseKey]] = {}

    def get(self, key: NoiseKey, device: torch.device) -> Tensor:
        if key in self.draws:
            return self.draws[key]
        stream = self.stream(key) % 2**32  # torch's CPU generator reads no more bits than these.
        while stream in self._streams:
            stream += 1
        self._streams.add(stream)
        generator = torch.Generator(device).manual_seed(stream)
        draws = torch.randn((self.size, *key[2]), generator=generator, device=device, dtype=torch.float32)
        self.draws[key] = draws
        self._keys.setdefault(key[0], []).append(key)
        return draws

    def release(self, name: str) -> None:
        """Free a variable's draws, which nothing will ask for again."""
        for key in self._keys.pop(name, ()):
            del self.draws[key]

    def stream(self, label: object) -> int:
        digest = hashlib.blake2b(repr((self.seed, label)).encode(), digest_size=7).digest()
        return int.from_bytes(digest)

    def generator(self, label: object) -> np.random.Generator:
        return np.random.default_rng(self.stream(label))


class Batch:
    """`observed` holds evidence, with one value for each unit.

    The noise named in `shared` is used by several nodes, so observing one of them settles it for the rest.
    With `explicit`, every value is a function of the noise alone; otherwise samplers may take quicker routes.
    """

    def __init__(
        self,
        noise: Noise,
        observed: Mapping[Node, Tensor] | None = None,
        shared: Collection[str] = (),
        explicit: bool = False,
    ) -> None:
        self.noise, self.size = noise, noise.size
        self.observed, self.shared, self.explicit = observed or {}, shared, explicit
        self.columns: dict[Node, Column] = {}
        self.log_weight: Tensor | None = None
        #: If false, the weights only need to tell possible units from impossible ones.
        self.weighs = True
        #: If true, a variable with many categories and one world takes one number of noise, not one for each.
        self.compact = False
        #: If it is a dict, it collects each observed node's own log likelihood.
        self.terms: dict[Node, Tensor] | None = None
        #: Noise as the evidence has settled it.
        self.settled: dict[NoiseKey, Tensor] = {}
        #: For each shared noise, the first node that used it.
        self.first: dict[str, Node] = {}

    def fork(self) -> Batch:
        """A copy to try other noise on."""
        other = copy.copy(self)
        other.columns, other.settled, other.first = dict(self.columns), dict(self.settled), dict(self.first)
        return other

    def of_unit(self, unit: int) -> Batch:
        """One unit with its values so far, and with new noise."""
        row = slice(unit, unit + 1)
        other = Batch(Noise(1, self.noise.seed), {node: seen[row] for node, seen in self.observed.items()})
        for node, (value, exists) in self.columns.items():
            if not (node.variable and node.variable.ragged):
                other.columns[node] = Column(value[row], None if exists is None else exists[row])
        return other

    def column(self, node: Node) -> Column | None:
        """The node's values, if they are computed or observed."""
        if node in self.columns:
            return self.columns[node]
        return Column(self.observed[node]) if node in self.observed else None

    def noise_for(self, key: NoiseKey, device: torch.device) -> Tensor:
        return self.settled[key] if key in self.settled else self.noise.get(key, device)

    def release(self, name: str) -> None:
        """Free a variable's noise, which nothing will ask for again."""
        self.noise.release(name)
        for key in [key for key in self.settled if key[0] == name]:
            del self.settled[key]

    def fresh(self, key: NoiseKey, coupling: Coupling, device: torch.device) -> Tensor:
        """The draws with which a coupling picks among the noises that give one value."""
        if coupling.one_to_one:
            return torch.zeros((), device=device).expand(self.size, *key[2])
        return self.noise.get(key, device)

    def settle(self, key: NoiseKey, units: Tensor | slice | int, noise: Tensor) -> None:
        if isinstance(units, slice):
            self.settled[key] = noise
            return
        if key not in self.settled:
            self.settled[key] = self.noise.get(key, noise.device).to(torch.float64, copy=True)
        self.settled[key][units] = noise.double()

    def weigh(self, log_weight: Tensor) -> None:
        log_weight = log_weight.cpu()
        if self.log_weight is not None and log_weight.stride() == (0,) and log_weight[0] == 0:
            return
        self.log_weight = log_weight if self.log_weight is None else self.log_weight + log_weight

"""A program with its arguments and state names, and its structure, found once."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

from torch import Tensor

from causalppl.errors import CausalError, unknown
from causalppl.program.extraction import Surroundings, extract
from causalppl.program.noise.registry import registrations
from causalppl.program.recording import Recording
from causalppl.program.runtime import LOCK, Site, isolated
from causalppl.program.structure import Structure, Variable
from causalppl.program.values import check_states


@dataclass(frozen=True, eq=False)
class Story:
    function: Callable[..., Any]
    name: str
    states: Mapping[str, Sequence[str]] = field(default_factory=dict)
    latent: Sequence[str] = ()
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    #: The structure of a story that was generated from it, and so needs no extraction.
    given: Structure | None = None
    #: What `fit` learned. `function` then runs with those values.
    fit: Any = None
    _found: dict[object, Structure] = field(default_factory=dict, init=False)

    def __reduce__(self) -> Any:
        """Leave out what was found, which holds closures and is found again."""
        return Story, (self.function, self.name, self.states, self.latent, self.args, self.kwargs, self.given, self.fit)

    def bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Story:
        bound = replace(self, args=self.args + args, kwargs={**self.kwargs, **kwargs})
        try:
            inspect.signature(self.function).bind_partial(*bound.args, **bound.kwargs)
        except TypeError as error:
            raise CausalError(f"Cannot bind these arguments to {self.name}: {error}.") from None
        return bound

    @cached_property
    def program(self) -> Callable[..., Any]:
        return partial(self.function, *self.args, **self.kwargs)

    @cached_property
    def lacks(self) -> str | None:
        """Why the story cannot run without further arguments, if it cannot."""
        try:
            inspect.signature(self.function).bind(*self.args, **self.kwargs)
        except TypeError as error:
            return str(error)
        return None

    def structure(self) -> Structure:
        """The story's structure as it is now: it is found again if anything that the story reads has changed."""
        if self.given is not None:
            return self.given
        if self.lacks:
            raise CausalError(f"{self.name} needs arguments ({self.lacks}). Fix them with .bind(...).")
        with LOCK:
            surroundings = Surroundings(self.program)
            if (surroundings.fingerprint, registrations()) not in self._found:
                structure = extract(self.program, surroundings)
                for name in self.latent:
                    self.variable(structure, name)
                for name, states in self.states.items():
                    check_states(self.variable(structure, name), states)
                self._found.clear()
                self._found[Surroundings(self.program).fingerprint, registrations()] = structure
            return next(iter(self._found.values()))

    def current(self) -> tuple[Structure, Recording | None]:
        """The structure, checked against a new run, since a story can read files and more that no fingerprint shows."""
        structure = self.structure()
        if self.given is not None:
            return structure, None

        def choose(site: Site) -> Tensor:
            known, d = structure.variables.get(site.name), site.distribution
            return known.example if known and known.example.shape == d.shape() else d.sample()

        with isolated():
            recording = Recording(self.program, choose)
            if {name: step.template.key for name, step in recording.steps.items()} == structure.signatures:
                return structure, recording
            self._found.clear()
            return self.structure(), None

    def latest(self) -> Structure:
        """As `current`, for a caller that needs no run. A structure that is found only now needs no check."""
        return self.current()[0] if self._found else self.structure()

    def variable(self, structure: Structure, name: str) -> Variable:
        variable = structure.variables.get(name) if isinstance(name, str) else None
        if variable is None or variable.hidden:
            raise unknown("variable", name, self.name, structure.names)
        return variable

"""One training step, by the quickest route that gives the eager step's results."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from causalppl.inference.training import tracing
from causalppl.inference.training.capture import captured
from causalppl.inference.training.objective import Objective
from causalppl.inference.training.optimizer import Optimizer
from causalppl.inference.training.processes import Processes

#: Compiling takes tens of seconds and saves about a microsecond a kernel, so it pays after this many kernel calls.
#: They are counted and not timed, so that a run repeats.
_KERNELS_TO_PAY = 20_000_000
#: With no tensor larger than this, more threads only add waiting.
_SMALL = 2**17

_KEEPS_STATE = "keeps state or draws random numbers outside torch"

Gradient = Callable[[], Tensor]


class Step:
    """Starts as the program itself, and is replaced by a trace, a compiled trace or a CUDA graph where those agree."""

    def __init__(self, objective: Objective, optimizer: Optimizer, processes: Processes, traced: bool) -> None:
        self._objective, self._optimizer, self._processes = objective, optimizer, processes
        self._eager: Gradient = partial(objective.gradient, optimizer.parameters)
        self._total = optimizer.flat.new_zeros(())
        self._trace: tracing.Trace | None = None
        self._may_compile = True
        #: Everything that a step changes.
        self.state = [*optimizer.state, objective.rows.step, *objective.buffers]
        self._use(self._eager, "eager")
        if traced:
            self._record()

    def run(self, steps: int, rate: float, seed: int) -> Tensor:
        """Take steps without waiting for the device, and return their mean loss."""
        with self._objective.world(seed), self._threads(), torch.inference_mode(self._trace is not None):
            self._optimizer.rate.fill_(rate)
            self._total.zero_()
            for _ in range(steps):
                self._differentiate()
                self._processes.average(self._optimizer.inbox)
                self._update()
            return self._total / steps

    def check(self, seed: int) -> None:
        """Go back to the program if the trace no longer matches it, as when it keeps a counter in Python."""
        if self._trace and not self._agrees(self._gradient, seed, exactly=self._may_compile):
            self._trace = None
            self._use(self._eager, f"eager, since the program {_KEEPS_STATE}")

    def compile_if_it_pays(self, steps: float, seed: int) -> None:
        """Compile if `steps` more will make up for the wait. With no working compiler, nothing changes."""
        if not (self._trace and self._may_compile and steps * len(self._trace.kernels()) >= _KERNELS_TO_PAY):
            return
        self._may_compile = False
        function = torch.compile(self._trace.module(), dynamic=False, fullgraph=True, options={"fallback_random": True})
        compiled = partial(function, *self._trace.inputs)
        try:
            with warnings.catch_warnings(action="ignore"):
                agrees = self._agrees(compiled, seed, exactly=False)
        except RuntimeError:  # Each of the compiler's failures is one.
            return
        if agrees:
            self._use(compiled, "compiled")

    def _record(self) -> None:
        try:
            self._trace = self._traced()
        except tracing.Untraceable as reason:
            self.route = f"eager, since the program {reason}"
        else:
            self._use(partial(self._trace.module().forward, *self._trace.inputs), "traced")
            self.check(1)

    def _traced(self) -> tracing.Trace:
        """Two calls from one seed and state leave the same values behind, unless the program remembers the first."""
        if not self._objective.is_reparameterised:
            raise tracing.Untraceable("enumerates, or has a guide site with no rsample")
        with self._objective.world(0), self._undone():
            self._eager()
        before = self._objective.memory()
        with self._objective.world(0), self._undone():
            trace = tracing.trace(self._eager, self.state)
        if not before.matches(self._objective.memory()):
            raise tracing.Untraceable(_KEEPS_STATE)
        return trace

    def _use(self, gradient: Gradient, route: str) -> None:
        # Neither function may hold `self`: that cycle would keep a CUDA graph and its memory alive after the run.
        optimizer, loss = self._optimizer, self._optimizer.inbox[-1]
        total, count = self._total, self._objective.rows.step

        def differentiate() -> None:
            optimizer.inbox.copy_(gradient())

        def update() -> None:
            optimizer.update()
            total.add_(loss)
            count.add_(1)

        self._gradient, self.route = gradient, route
        self._differentiate: Callable[[], None] = differentiate
        self._update: Callable[[], None] = update
        # A CUDA graph replays only the card's kernels, so it would freeze any work on the host.
        if self._objective.device.type == "cuda" and self._trace and not self._trace.uses_host:
            self._replay_as_graphs()

    def _replay_as_graphs(self) -> None:
        """Two graphs, so that processes can average the gradient in between. If they fail, nothing changes."""
        inbox = self._optimizer.inbox
        try:  # With the threads of a step, or compiled code would be built again.
            with self._objective.world(0), self._undone(), self._threads():
                differentiate, update = captured(self._differentiate), captured(self._update)
        except RuntimeError:  # A kernel waits for the host, as Cholesky's check does.
            return

        def replayed() -> Tensor:
            inbox.zero_()
            differentiate()
            return inbox

        # Work that escaped the capture raises nothing, and is just left out of each replay.
        if self._agrees(replayed, 1, exactly=False):
            self._differentiate, self._update = differentiate, update
            self.route += ", as a CUDA graph"

    def _agrees(self, gradient: Gradient, seed: int, exactly: bool) -> bool:
        if self._objective.device.type == "meta":
            return True
        results = []
        for route in (self._eager, gradient):
            with self._objective.world(seed), self._undone(), self._threads():
                with torch.inference_mode(route is not self._eager):
                    result = route()
                results.append(result.double().nan_to_num(0, 0, 0))
        expected, found = (float(result[-1]) for result in results)
        slope, error = results[0][:-1].norm(), (results[0] - results[1])[:-1].norm()
        loss_tolerance, slope_tolerance = (1e-6, 1e-4) if exactly else (1e-4, 1e-2)
        return abs(found - expected) <= loss_tolerance * abs(expected) and bool(error <= slope_tolerance * slope)

    @contextmanager
    def _undone(self) -> Iterator[None]:
        saved = [tensor.clone() for tensor in self.state]
        try:
            yield
        finally:
            for tensor, old in zip(self.state, saved, strict=True):
                tensor.copy_(old)

    @contextmanager
    def _threads(self) -> Iterator[None]:
        threads = torch.get_num_threads()
        torch.set_num_threads(1 if self._trace and self._trace.largest <= _SMALL else threads)
        try:
            yield
        finally:
            torch.set_num_threads(threads)

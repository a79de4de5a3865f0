"""Train in rounds of steps. Between rounds: judge the loss, keep or undo the round, and save."""

from __future__ import annotations

import hashlib
import math
import numbers
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import transform_to
from tqdm.auto import tqdm

from causalppl.errors import CausalError
from causalppl.inference import storage
from causalppl.inference.training.checkpoint import Checkpoint
from causalppl.inference.training.objective import Objective, Program, derived_seed
from causalppl.inference.training.optimizer import Optimizer
from causalppl.inference.training.processes import Device, Processes, choose_device
from causalppl.inference.training.schedule import Progress, Schedule, check_count
from causalppl.inference.training.step import Step

MOST_RECOVERIES = 8
_ROUTES = ("auto", "eager", "traced", "compiled")


@dataclass(frozen=True)
class Training:
    """How a run went.

    Attributes:
        losses: the mean loss of each round of 25 steps.
        held_out: the held-out loss after each round, if there is one.
        converged: whether the loss levelled off within the steps allowed.
        recoveries: how often the loss was not finite, so that the run went back and halved its learning rate.
        route: how the step ran, and for an eager one why.
        params: the value of each `pyro.param`.
    """

    losses: tuple[float, ...] = field(repr=False)
    held_out: tuple[float, ...] = field(repr=False)
    steps: int
    converged: bool
    interrupted: bool
    recoveries: int
    route: str
    params: Mapping[str, Tensor] = field(default_factory=dict, repr=False)


class Interrupted(KeyboardInterrupt):
    """Ctrl-C during training. The modules and `training.params` hold the best state so far."""

    def __init__(self, training: Training) -> None:
        super().__init__(f"Training stopped after {training.steps} steps. Its best state is kept.")
        self.training = training


@torch.inference_mode(False)
def train(
    model: Program,
    guide: Program | None,
    *args: Any,
    modules: Sequence[nn.Module] = (),
    schedule: Schedule = Schedule(),  # noqa: B008
    held_out: Callable[[], Tensor | float] | None = None,
    seed: int = 0,
    device: Device = None,
    checkpoint: storage.PathLike | None = None,
    identity: str | None = None,
    route: str = "auto",
) -> Training:
    """Maximise the ELBO of `model(*args)` and `guide(*args)`. Plates with a `subsample_size` are minibatched.

    Args:
        guide: None for a model with no latent variables.
        modules: modules to train in place, and to move to the device with the tensors in `args`.
        held_out: gives a loss on other data. It then decides when to stop and which state to keep.
        checkpoint: a file to save to as the run goes. The same call resumes from it.
        identity: names the data to the checkpoint and to other processes. By default, a hash of the data in `args`.
        route: "eager", "traced" or "compiled", to go no further or not to wait until compiling pays.
    """
    if route not in _ROUTES:
        raise CausalError(f"route must be one of {_ROUTES}, not {route!r}.")
    seed, place = check_count("seed", seed, 0), choose_device(device)
    processes = Processes(place)
    modules = [modules] if isinstance(modules, nn.Module) else list(modules)
    for module in (*modules, model, guide):
        if isinstance(module, nn.Module):
            module.to(place)
    moved = [_moved(arg, place) for arg in args]
    objective = Objective(model, guide, moved, modules, seed, place, processes)
    key = ""
    if checkpoint is not None or processes.count > 1:
        identity = identity or _fingerprint(args)
        key = storage.digest(repr((identity, schedule, seed, [p.shape for p in objective.parameters])))
        if len(set(processes.gather(key))) > 1:
            raise CausalError("The processes differ in their data, settings or seed. Give each the same, and all rows.")
    optimizer = Optimizer(objective.parameters, schedule.precondition)
    try:
        run = _Run(objective, optimizer, processes, schedule, held_out, seed, route)
        if checkpoint is not None:
            first_loss = {f"{place.type} x {processes.count}": float(objective.first_loss)}
            run.attach(Checkpoint(checkpoint, key, first_loss, processes))
        return run.finish()
    finally:
        optimizer.release()


def _moved(value: Any, device: torch.device) -> Any:
    """With its tensors on the device, and fit for autograd. A collection that needs no change is not copied."""
    if isinstance(value, Tensor):
        return value.to(device, copy=value.is_inference())
    if type(value) not in (dict, list, tuple):
        return value
    old = list(value.values() if isinstance(value, dict) else value)
    new = [_moved(part, device) for part in old]
    if all(map(operator.is_, old, new)):
        return value
    return dict(zip(value, new, strict=True)) if isinstance(value, dict) else type(value)(new)


def _fingerprint(value: Any) -> str:
    """A hash of the data in an argument. Other objects count by their type, since their text can hold an address."""
    if isinstance(value, Tensor):
        return storage.digest("", value.to_dense())
    if isinstance(value, numbers.Number | str | bytes | None):
        return repr(value)
    if isinstance(value, Mapping | list | tuple):
        parts = value.items() if isinstance(value, Mapping) else value
        return storage.digest(repr([_fingerprint(part) for part in parts]))
    if hasattr(value, "__array__"):
        array = np.asarray(value)
        content = array.ravel().tolist() if array.dtype.hasobject else hashlib.sha256(array.tobytes()).digest()
        return _fingerprint((array.shape, str(array.dtype), content))
    return type(value).__name__


@dataclass(frozen=True)
class _Moment:
    """A run between two rounds. It is replaced whole, so an interrupt never finds it half written."""

    progress: Progress
    #: The step's tensors now, before the last round, and where the loss was lowest.
    now: list[Tensor]
    before: list[Tensor]
    best: list[Tensor]


class _Run:
    def __init__(
        self,
        objective: Objective,
        optimizer: Optimizer,
        processes: Processes,
        schedule: Schedule,
        held_out: Callable[[], Tensor | float] | None,
        seed: int,
        route: str,
    ) -> None:
        self._objective, self._optimizer, self._processes = objective, optimizer, processes
        self._schedule, self._held_out, self._seed, self._route = schedule, held_out, seed, route
        self._step = Step(objective, optimizer, processes, traced=route != "eager")
        self._checkpoint: Checkpoint | None = None
        start = self._snapshot()
        self._moment = _Moment(Progress(), start, start, start)

    def attach(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        if found := checkpoint.load():
            progress, tensors = found
            size = len(self._step.state)
            self._moment = _Moment(progress, tensors[:size], tensors[size : 2 * size], tensors[2 * size :])
            self._restore(self._moment.now)

    def finish(self) -> Training:
        hidden = True if self._processes.rank else None
        try:
            with tqdm(desc="Training", delay=2, leave=False, unit="step", disable=hidden) as bar:
                while len((progress := self._moment.progress).losses) < progress.rounds(self._schedule):
                    bar.total = progress.steps_after(progress.rounds(self._schedule), self._schedule)
                    bar.set_postfix(loss=progress.losses[-1] if progress.losses else math.nan, refresh=False)
                    bar.update(progress.steps_after(len(progress.losses), self._schedule) - bar.n)
                    self._round(replace(progress))
                    if self._checkpoint and self._checkpoint.is_due():
                        self._save()
        except KeyboardInterrupt:
            raise Interrupted(self._close(interrupted=True)) from None
        training = self._close(interrupted=False)
        self._check_result()
        return training

    def _check_result(self) -> None:
        """Steps go unchecked, and some densities stay finite outside their domain, as at a probability of 1.2."""
        fault = self._objective.fault(self._seed)
        self._restore(self._moment.best if self._held_out else self._moment.now)  # A call can change buffers.
        if fault := max(self._processes.gather(fault)):
            raise CausalError(f"Training ended where the program is invalid. Give pyro.param a constraint. {fault}.")

    def _round(self, progress: Progress) -> None:
        moment, done = self._moment, len(progress.losses)
        first, last = (progress.steps_after(rounds, self._schedule) for rounds in (done, done + 1))
        seed = derived_seed(self._seed, done, progress.recoveries, self._processes.rank)
        if self._route in ("auto", "compiled"):  # A run that has come this far will last at least as long again.
            ahead = min(first, self._schedule.steps - first) if self._route == "auto" else math.inf
            self._step.compile_if_it_pays(ahead, seed)
        if done and not done & (done - 1):
            self._step.check(seed)
        loss, held_out = self._attempt(last - first, progress.rate(self._schedule), seed)
        self._objective.check_no_late_parameters()
        if not math.isfinite(loss + (held_out or 0)):
            self._recover(progress)
            return
        self._optimizer.refresh()
        progress.add(loss, held_out, self._schedule)
        now, curve = self._snapshot(), progress.held_out or progress.losses
        self._moment = _Moment(progress, now, moment.now, now if curve[-1] <= min(curve) else moment.best)

    def _attempt(self, steps: int, rate: float, seed: int) -> tuple[float, float | None]:
        try:
            loss = float(self._step.run(steps, rate, seed))
        except (torch.linalg.LinAlgError, ValueError) as error:
            # A distribution that was made outside the program keeps its checks, and raises where others give NaN.
            if isinstance(error, ValueError) and "found invalid values" not in str(error):
                raise
            if self._processes.count > 1:  # The others are waiting for this step, so there is no going back.
                raise
            return math.nan, None
        if not torch.stack([tensor.isfinite().all() for tensor in self._optimizer.state]).all():
            loss = math.nan
        held_out = None
        if self._held_out and math.isfinite(loss):
            with self._objective.world(self._seed), torch.no_grad():
                held_out = float(self._held_out())
        return self._processes.gather((loss, held_out))[0]

    def _recover(self, progress: Progress) -> None:
        """Go back to the last state that a finite round started from."""
        before, done = self._moment.before, progress.steps_after(len(progress.losses), self._schedule)
        self._restore(before)
        if progress.recoveries == MOST_RECOVERIES:
            raise CausalError(
                f"The loss or its gradient stopped being finite after {done} steps, even with a learning rate "
                f"{2**MOST_RECOVERIES} times lower. Look for NaN in the data, a value outside its distribution's "
                "support, a scale with no positive constraint, or a likelihood that can grow without bound."
            )
        progress.recoveries += 1
        self._moment = _Moment(progress, before, before, self._moment.best)

    def _snapshot(self) -> list[Tensor]:
        self._processes.share(*self._step.state)
        return [tensor.clone() for tensor in self._step.state]

    def _restore(self, snapshot: list[Tensor]) -> None:
        for tensor, value in zip(self._step.state, snapshot, strict=True):
            tensor.copy_(value)

    def _save(self) -> None:
        if self._checkpoint:
            moment = self._moment
            self._checkpoint.save(moment.progress, [*moment.now, *moment.before, *moment.best])

    def _close(self, interrupted: bool) -> Training:
        progress, store = self._moment.progress, self._objective.store
        self._restore(self._moment.best if interrupted or self._held_out else self._moment.now)
        self._save()
        return Training(
            tuple(progress.losses),
            tuple(progress.held_out),
            progress.steps_after(len(progress.losses), self._schedule),
            progress.level_at is not None and not interrupted,
            interrupted,
            progress.recoveries,
            self._step.route,
            {name: transform_to(store["constraints"][name])(p).detach().clone() for name, p in store["params"].items()},
        )

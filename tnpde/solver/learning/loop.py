"""The training loop, which every optimiser shares."""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol, cast, runtime_checkable

from tqdm.auto import tqdm

from tnpde.solver.learning.distributed import ProcessGroup


class Stepper(Protocol):
    """An optimiser at work on one model. The attributes are its defaults for the loop."""

    steps: int
    every: int  # steps between validations
    patience: int
    finished: bool  # whether more steps would be of no use

    def step(self) -> float:
        """Change the model, and return the training loss."""

    def validate(self) -> float:
        """A figure of the model as it is, on what training has not seen. Lower is better."""

    def snapshot(self) -> Any: ...

    def restore(self, state: Any) -> None: ...


class Resumable(Stepper, Protocol):
    def state(self) -> dict[str, Any]:
        """All that the next steps depend on, as tensors and plain values."""

    def resume(self, state: dict[str, Any]) -> None: ...


@dataclass
class History:
    """The record of a training run. The model is left as it was at ``best_step``.

    Attributes
    ----------
    loss, seconds : list of float
        For each step: its training loss, and the time since the start.
    validation : dict
        The validation figure, by the number of steps taken before it.
    diagnostics : dict of lists
        For each step of natural gradient descent: "christoffel", the largest weighted inverse
        Christoffel function on its sample; the Gramian's "lowest_eigenvalue" and
        "highest_eigenvalue"; the "rip" constant; the "step", the tangent space's "dimension" and
        the number of "samples".
    stopped : str
        "steps", "converged", "patience", "callback", "interrupted" or "nan".

    Examples
    --------
    >>> pde = tn.PDE(tn.Box([(0, 1)]))
    >>> tn.train(tn.PINN(pde), pde, [1], method=tn.Training(steps=3)).stopped
    'steps'
    """

    loss: list[float] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    validation: dict[int, float] = field(default_factory=dict)
    diagnostics: dict[str, list[float]] = field(default_factory=dict)
    best_step: int = 0
    stopped: str = "steps"
    measure: Callable[[], float] = field(default=lambda: math.nan, repr=False)

    def __len__(self) -> int:
        return len(self.loss)

    def record(self, loss: float, seconds: float, notes: Mapping[str, float]) -> None:
        """Add a step, with its diagnostics."""
        self.loss.append(loss)
        self.seconds.append(seconds)
        for name, value in notes.items():
            self.diagnostics.setdefault(name, []).append(value)

    @cached_property
    def error(self) -> float:
        """The model's largest relative L2 error on its sources when training ended. It is
        measured against reference solutions, on first use."""
        return self.measure()

    def __repr__(self) -> str:
        best = self.validation.get(self.best_step, math.nan)
        return (
            f"History({len(self)} steps, validation {best:.3g} at step {self.best_step}, "
            f"stopped={self.stopped!r})"
        )


@dataclass
class Progress:
    """Training between two steps: the stepper's state, and the snapshot at its best validation."""

    history: History
    state: dict[str, Any]
    best: Any
    waited: int


@runtime_checkable
class CheckpointStore(Protocol):
    """A place for training's progress."""

    @property
    def due(self) -> bool: ...

    def read(self) -> Progress | None: ...

    def write(self, progress: Progress) -> None: ...


Callback = Callable[[History], Any]


def progress_bar(progress: bool | None, total: int | None, name: str) -> tqdm:
    """A bar that by default shows only on a terminal or in a notebook, and only for work that
    takes a while."""
    notebook = "ipykernel" in sys.modules  # whose output is no terminal
    disable = (False if notebook else None) if progress is None else not progress
    return tqdm(total=total, desc=name, disable=disable, leave=False, delay=0 if progress else 1)


@contextmanager
def reporting(progress: bool | None, name: str) -> Iterator[Callable[[float], None]]:
    """A function that shows each new error estimate."""
    with progress_bar(progress, None, name) as bar:

        def report(estimate: float) -> None:
            bar.set_postfix(error=f"{estimate:.1e}", refresh=False)
            bar.update()

        yield report


def _resumed(stepper: Resumable, kept: Progress) -> tuple[History, Any, int]:
    history, before = kept.history, stepper.snapshot()
    try:
        stepper.restore(kept.best)
        same = math.isclose(
            stepper.validate(), history.validation[history.best_step], rel_tol=1e-4, abs_tol=1e-20
        )
        stepper.resume(kept.state)
    except (KeyError, RuntimeError, ValueError):
        same = False
    if not same:
        stepper.restore(before)
        raise ValueError(
            "The checkpoint is of another model, problem, optimiser or seed. Use another file."
        )
    history.stopped = "steps" if history.stopped == "callback" else history.stopped
    return history, kept.best, kept.waited


def run(
    stepper: Stepper,
    steps: int | None = None,
    patience: int | None = None,
    callbacks: Sequence[Callback] = (),
    progress: bool | None = None,
    checkpoint: CheckpointStore | None = None,
) -> History:
    """Step until done. However it ends, the model is left at its best validation."""
    steps, patience = stepper.steps if steps is None else steps, patience or stepper.patience
    if checkpoint is not None and (kept := checkpoint.read()) is not None:
        history, best, waited = _resumed(cast(Resumable, stepper), kept)
        steps = len(history) if history.stopped != "steps" else steps
    else:
        history, best, waited = History(validation={0: stepper.validate()}), stepper.snapshot(), 0
    start = time.perf_counter() - (history.seconds[-1] if history.seconds else 0.0)

    def keep() -> None:
        if checkpoint is not None and ProcessGroup().rank == 0:
            checkpoint.write(Progress(history, cast(Resumable, stepper).state(), best, waited))

    def validate() -> None:
        nonlocal best, waited
        value = history.validation[len(history)] = stepper.validate()
        waited += 1
        if math.isfinite(value) and not history.validation[history.best_step] <= value:
            best, history.best_step, waited = stepper.snapshot(), len(history), 0

    try:
        with progress_bar(progress, steps - len(history), "train") as bar:
            for step in range(len(history) + 1, steps + 1):
                loss = stepper.step()
                history.record(loss, time.perf_counter() - start, getattr(stepper, "notes", {}))
                if step % stepper.every == 0 or stepper.finished:
                    validate()
                bar.set_postfix(loss=f"{history.loss[-1]:.3g}", refresh=False)
                bar.update()
                reasons = {
                    "nan": not math.isfinite(history.loss[-1]),
                    "callback": any([callback(history) for callback in callbacks]),  # noqa: C419
                    "converged": stepper.finished,
                    "patience": waited >= patience,
                }
                if stopped := [reason for reason, holds in reasons.items() if holds]:
                    history.stopped = stopped[0]
                    break
                if checkpoint is not None and checkpoint.due:
                    keep()
            keep()
    except KeyboardInterrupt:
        history.stopped = "interrupted"
    finally:
        try:
            if len(history) not in history.validation:
                validate()
        finally:
            stepper.restore(best)
    return history

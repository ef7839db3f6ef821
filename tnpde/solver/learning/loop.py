"""The training loop, which every optimiser shares."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

from tqdm.auto import tqdm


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


@dataclass
class History:
    """What happened in training. The model is left as it was at ``best_step``.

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
        self.loss.append(loss)
        self.seconds.append(seconds)
        for name, value in notes.items():
            self.diagnostics.setdefault(name, []).append(value)

    @cached_property
    def error(self) -> float:
        """The model's largest relative L2 error on its sources when training ended. It is
        measured against certified solves, on first use."""
        return self.measure()

    def __repr__(self) -> str:
        best = self.validation.get(self.best_step, math.nan)
        return (
            f"History({len(self)} steps, validation {best:.3g} at step {self.best_step}, "
            f"stopped={self.stopped!r})"
        )


Callback = Callable[[History], Any]


def progress_bar(progress: bool | None, total: int | None, name: str) -> tqdm:
    """A bar that by default shows only on a terminal, and only for work that takes a while."""
    disable = None if progress is None else not progress
    return tqdm(total=total, desc=name, disable=disable, leave=False, delay=0 if progress else 1)


@contextmanager
def reporting(progress: bool | None, name: str) -> Iterator[Callable[[float], None]]:
    """A function that shows each new error estimate."""
    with progress_bar(progress, None, name) as bar:

        def report(estimate: float) -> None:
            bar.set_postfix(error=f"{estimate:.1e}", refresh=False)
            bar.update()

        yield report


def run(
    stepper: Stepper,
    steps: int | None = None,
    patience: int | None = None,
    callbacks: Sequence[Callback] = (),
    progress: bool | None = None,
) -> History:
    """Step until done. However it ends, the model is left at its best validation."""
    steps, patience = stepper.steps if steps is None else steps, patience or stepper.patience
    history, start = History(), time.perf_counter()
    history.validation[0], best, waited = stepper.validate(), stepper.snapshot(), 0

    def validate() -> None:
        nonlocal best, waited
        value = history.validation[len(history)] = stepper.validate()
        waited += 1
        if math.isfinite(value) and not history.validation[history.best_step] <= value:
            best, history.best_step, waited = stepper.snapshot(), len(history), 0

    try:
        with progress_bar(progress, steps, "train") as bar:
            for step in range(1, steps + 1):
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
    except KeyboardInterrupt:
        history.stopped = "interrupted"
    finally:
        try:
            if len(history) not in history.validation:
                validate()
        finally:
            stepper.restore(best)
    return history

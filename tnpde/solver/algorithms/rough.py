"""Data with a kink or a jump across the axes, such as a basket option's payoff.

No train of low rank is near such a field in L2. But a solution operator forgets what the train
misses, which oscillates quickly. So the problem is solved with ever better trains, and the error
is judged by the solutions, not by the data.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Generic, TypeVar

import numpy as np

from tnpde.core.fields.cross import Request, cross
from tnpde.core.fields.field import Field, Values
from tnpde.core.functions.function import Function
from tnpde.core.functions.separated import Separated, relative_error
from tnpde.core.limits import AccuracyError
from tnpde.core.spaces.box import Box
from tnpde.core.spaces.hp import seeing
from tnpde.core.tensors.modes import mode_vectors
from tnpde.solver.problems.pde import PDE

T = TypeVar("T")


class Blurred(Field):
    """A field's approximation to the relative error ``blur``, taken as exact."""

    def __init__(self, field: Field, blur: float) -> None:
        self.field, self.blur, self.key = field, blur, (field.key, blur)
        self.box, self.name, self.axes = field.box, field.name, field.axes

    def sample(self, unit: np.ndarray, check: bool = True) -> np.ndarray:
        return self.field.sample(unit, check)

    def held(self, unit: Mapping[int, float]) -> Field:
        return blurred(self.field.held(unit), self.blur)

    def bound(self, box: Box, values: Values) -> Field:
        field = self.field.bound(box, values)
        return self if field is self.field else blurred(field, self.blur)

    @property
    def free_symbols(self) -> set:
        return self.field.free_symbols

    def _separate(self, request: Request) -> Separated:
        # The whole is crossed at once: its parts may be rougher than it is.
        request, starts = replace(request, tol=self.blur), self.box.whole(self.axes)
        own = cross(self.sample, self.axes, starts, request, self.field.hints())
        if own.error > 1.5 * self.blur or own.is_zero:
            return own
        # Cut to smooth functions, it loses most of its rank as well.
        columns = zip(
            self.box.whole(own.axes), own.partitions, mode_vectors(own.train), strict=True
        )
        own = own.projected([seeing(start, {part: c}, self.blur / 2) for start, part, c in columns])
        return replace(own.rounded(self.blur / 3), error=0.0)


def blurred(field: Field, blur: float) -> Field:
    plain = not field.free_symbols and (field.is_separable or len(field.axes) < 2)
    return field if plain else Blurred(field, blur)


def with_blurred_data(pde: PDE, blur: float) -> PDE:
    data = {id(given.field) for given in (*pde.boundary.values, *pde.boundary.fluxes)}
    return pde.mapped(lambda field: blurred(field, blur) if id(field) in data else field)


class Successive(Generic[T]):
    """``compute(blur, tol)`` solves the problem with blurred data. The last two results are kept.
    ``failure`` is what went wrong without blurring."""

    def __init__(
        self, compute: Callable[[float, float], T], tol: float, failure: AccuracyError
    ) -> None:
        self._compute = compute
        self.tol = tol
        self.failure = failure
        self.blur = min(0.4, 2 * tol**0.6)
        self.results: list[T] = []

    def value(self, pick: Callable[[T], Function]) -> Function:
        """A function that is picked from the results, to the tolerance."""
        best = self.failure.best if isinstance(self.failure.best, Function) else None
        try:
            while True:
                if len(self.results) == 2:
                    old, new = map(pick, self.results)
                    change = relative_error(old.separated, new.separated, self.tol / 100)
                    new = new.with_estimate(new.error_estimate + 1.5 * change)
                    best = (
                        new
                        if best is None or not best.error_estimate < new.error_estimate
                        else best
                    )
                    if new.error_estimate <= self.tol:
                        return new
                result = self._compute(self.blur / 2, self.tol / 2)
                self.results, self.blur = [*self.results[-1:], result], self.blur / 2
        except AccuracyError as error:
            estimate = best.error_estimate if best else math.inf
            raise AccuracyError.missed(estimate, self.tol, error.cause, best) from None

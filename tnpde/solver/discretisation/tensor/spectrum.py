"""What the separable part of a system says about its spectrum."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from tnpde.core.linalg.exponential_sums import TimeRule
from tnpde.core.linalg.pencil import Pencil
from tnpde.solver.problems.splitting import AxisForm
from tnpde.solver.problems.weak_form import WeakForm

_MAX_SUMS = 200_000


class Spectrum:
    """The eigenvalues of a Kronecker sum are all the sums of one eigenvalue from each site.

    These are of the symmetric part, and leave out a null space of constants.
    """

    def __init__(self, form: WeakForm, axes: Sequence[AxisForm], pencils: Sequence[Pencil]) -> None:
        self.form, self.axes, self.pencils, self.counts = form, axes, pencils, Counter(pencils)
        self.values = {p: np.sort(p.values.cpu().numpy()) for p in self.counts}
        self.lowest = sum(n * self.values[p][0] for p, n in self.counts.items())
        self.highest = sum(n * abs(self.values[p]).max() for p, n in self.counts.items())
        spatial = [self.values[p] for p in set(pencils[: len(form.box.space)])]
        self.spacing = min(np.ptp(values[:3]) or math.inf for values in spatial)
        if self.form.constant_null_space and self.form.symmetric:
            self.lowest = min(values[1] for values in spatial)
        # The size of what cancels in an eigenvalue near zero.
        self.scale = sum(n * abs(self.values[p][0]) for p, n in self.counts.items())
        if self.lowest < self.spacing:
            self.scale += sum(
                abs(weight) for axis in axes for weight, _, (f,) in axis.terms if not f.test
            )

    @cached_property
    def gap(self) -> float:
        """The distance from zero to the nearest eigenvalue."""
        return self.lowest if self.lowest > 0 else self._distance(self.counts, self.lowest)

    def _distance(self, counts: Counter[Pencil], lowest: float) -> float:
        """The distance from zero of the sums over some sites, of which the least is ``lowest``."""
        sums, nearest = np.array([lowest]), abs(lowest)
        for pencil in counts.elements() if lowest < 0 else ():
            rises = self.values[pencil] - self.values[pencil][0]
            sums = (sums[:, None] + rises[rises < self.spacing - 2 * lowest]).ravel()
            nearest = min(nearest, abs(sums).min())
            sums = sums[sums < 0]
            keys = np.round(sums / lowest, 14)  # equal axes give each sum many times
            sums = sums[np.unique(keys, return_index=True)[1]][:_MAX_SUMS]
        return nearest

    @property
    def crosses_zero(self) -> bool:
        """Whether an eigenvalue of space is zero at some value of the parameters. An unbounded law
        counts as far as its polynomials reach."""
        box, ranges = self.form.box, [(0.0, 0.0)]
        for axis in box.random:
            law, values = box.laws[axis], self.values[self.pencils[axis]]
            unbounded = law and any(law.unbounded)
            ranges.append((values[0], values[-1]) if unbounded else self.axes[axis].extremes(0, 0))
        (low, high), space = np.sum(ranges, 0), self.pencils[: len(box.space)]
        if low == high:
            return False
        lowest = sum(self.values[pencil][0] for pencil in space) + (low + high) / 2
        return self._distance(Counter(space), lowest) < (high - low) / 2 * (1 - 1e-9)

    @property
    def skewness(self) -> float:
        return 0.0 if self.form.symmetric else max(pencil.skewness for pencil in self.counts)

    @cached_property
    def decay(self) -> float:
        """A rate at which ``exp(-t L)`` decays in the end, or zero if it is not seen to."""
        if self.form.symmetric:
            return max(self.lowest, 0.0)
        if self.form.constant_null_space:
            return 0.0
        if self.lowest > 1e-3 * self.spacing:
            return self.lowest
        real = sum(n * float(p.schur.matrix.diagonal().real.min()) for p, n in self.counts.items())
        return real / 4 if real > 1e-6 * self.spacing else 0.0

    def times(self, tol: float, density: float) -> TimeRule:
        """The times of an exponential sum that is accurate to ``tol`` on the whole spectrum."""
        return TimeRule.between(
            math.sqrt(tol) / self.highest, math.log(4 / tol) / self.decay, density
        )

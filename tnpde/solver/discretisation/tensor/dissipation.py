"""The dissipation that a step of time adds to its preconditioner, for a coupled drift.

A wave of number ``k`` that a drift ``b`` carries has the frequency ``b k``. Time's own frequencies
lie on both sides of that, so a preconditioner that misses the drift leaves eigenvalues all around
zero. With a dissipation ``|b| k``, like an upwind scheme's, they fall in a disc to its right.
"""

import math
from collections.abc import Sequence

from tnpde.core.linalg.pencil import Pencil
from tnpde.core.spaces.box import Groups
from tnpde.solver.problems.splitting import AxisForm
from tnpde.solver.problems.weak_form import WeakForm

_UPWINDING = 3.0  # over the root mean square of the speed, so as to cover its peaks
_STRONG = 4.0  # radians that a wave turns before it diffuses away or the step ends


class Dissipation:
    """``rates`` has, for each axis with a strong coupled drift, the dissipation over the root of
    the diffusion's eigenvalue. A preconditioned residual then understates an error by about
    ``contrast``, and that of one resonant wave by five times as much."""

    def __init__(self, form: WeakForm, axes: Sequence[AxisForm]) -> None:
        speeds = _coupled_speeds(form) if form.box.timed else {}
        rates = {
            k: speed / math.sqrt(axes[k].scale) for k, speed in speeds.items() if axes[k].scale
        }
        # The most that b k / (a k² + 1 / duration) can be.
        turns = [rate * math.sqrt(form.box.lengths[-1]) / 2 for rate in rates.values()]
        strong = max(turns, default=0.0) > _STRONG
        self.rates = {k: _UPWINDING * rate for k, rate in rates.items() if strong}
        self.contrast = 1 + strong * _UPWINDING * math.hypot(*turns) / 5

    def added_to(self, pencils: list[Pencil], groups: Groups) -> list[Pencil]:
        def raised(pencil: Pencil, rate: float) -> Pencil:
            roots = (pencil.values - pencil.values.min()).sqrt()
            return pencil.raised(rate * roots) if rate else pencil

        if not self.rates:
            return pencils
        rates = [math.hypot(*(self.rates.get(axis, 0.0) for axis in group)) for group in groups]
        done = {key: raised(*key) for key in set(zip(pencils, rates, strict=True))}
        return [done[key] for key in zip(pencils, rates, strict=True)]


def _coupled_speeds(form: WeakForm) -> dict[int, float]:
    """By axis, the root mean square of the drift less its mean over the other axes."""
    speeds: dict[int, float] = {}
    for term in form.terms:
        weight, coefficient, (factor, *mixed) = term
        if coefficient is None or mixed or factor.trial == factor.test or len(term.axes) == 1:
            continue
        own = dict(zip(coefficient.axes, coefficient.marginals(None), strict=True)).get(factor.axis)
        held = coefficient.mean() ** 2 if own is None else math.exp(2 * own.log_norm)
        rest = math.sqrt(max(math.exp(2 * coefficient.log_norm) - held, 0.0))
        speeds[factor.axis] = speeds.get(factor.axis, 0.0) + abs(weight) * rest
    return speeds

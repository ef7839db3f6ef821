"""Variances and Sobol indices that keep the accuracy contract.

An error ``ε ‖u‖`` changes a variance ``σ²`` by the share ``2 ε ‖u‖ / σ``, and a Sobol index by as
much. Where the deviation is small beside the mean, that needs a tighter solve.
"""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from tnpde.core.adapt import Attempt, adapt
from tnpde.core.context import Context
from tnpde.core.estimate import Estimate
from tnpde.core.functions import statistics
from tnpde.core.functions.expansion import Expansion
from tnpde.core.functions.guarantee import Guarantee, allowance
from tnpde.core.functions.separated import Separated
from tnpde.core.limits import AccuracyError

_CONSTANT = math.log(1e-13)  # a deviation below this share of the norm is rounding error


def variance(u: Guarantee, refine: bool) -> Expansion:
    """The variance over the parameters."""
    expansion = _accurate(u, lambda e: [(e.separated, _first_parameter(e))], refine)
    return expansion.squares(
        expansion.fluctuations(), expansion.integrated.union(expansion.box.random)
    )


def sobol(u: Guarantee, points: Tensor | None) -> statistics.Sobol:
    """The indices of the whole function, or of its values at some points of space."""

    def parts(expansion: Expansion) -> list[tuple[Separated, int]]:
        if points is None:
            return [(expansion.separated, _first_parameter(expansion))]
        return [(expansion.held(x), 0) for x in points]

    indices = [statistics.sobol(*part) for part in parts(_accurate(u, parts, refine=True))]
    return (
        indices[0]
        if points is None
        else statistics.Sobol(*map(torch.stack, zip(*indices, strict=True)))
    )


def _first_parameter(expansion: Expansion) -> int:
    """The first site that counts as random. Without parameters, all do."""
    return len(expansion.separated.axes) - len(expansion.box.random) if expansion.box.random else 0


def _accurate(
    u: Guarantee, parts: Callable[[Expansion], list[tuple[Separated, int]]], refine: bool
) -> Expansion:
    """The function, refined until the variances of its ``parts`` are within the allowance."""
    if u.tol is None or not refine:
        return u.expansion
    allowed = allowance(u.tol)

    def attempts(level: Guarantee) -> Iterator[Attempt[Expansion]]:
        while True:
            expansion = level.expansion
            logs = [
                statistics.log_deviation(*part) - expansion.separated.log_norm
                for part in parts(expansion)
            ]
            least = min((log for log in logs if log > _CONSTANT), default=math.inf)
            yield Attempt(expansion, Estimate(error := 2 * expansion.error * math.exp(-least)))
            level = level.tighter(10.0 ** math.floor(math.log10(max(allowed / error / 2, 1e-4))))

    try:
        return adapt(attempts(u), allowed, Context(), patience=2)
    except AccuracyError as error:
        raise AccuracyError(
            f"The variance is too small beside the mean to be certain to {allowed:g} at "
            f"tol={u.tol:g}, and {error.cause}. Solve to a smaller tol."
        ) from None

"""The inverse of a Kronecker sum as an operator train.

For ``L = Σ L_i``, with each ``L_i`` on one axis and the spectrum in the right half plane,
``L⁻¹ = ∫ ⊗ exp(-t L_i) dt``. The trapezoid rule in ``log t`` turns that into a sum of products
whose length does not depend on the dimension.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from scipy.special import roots_sh_legendre
from torch import Tensor

from tnpde.core.linalg.pencil import Pencil
from tnpde.core.tensors.plans import shared
from tnpde.core.tensors.train import Train, normalized, on_mode

Flow = tuple[Tensor, Tensor]  # cores, and the log of a factor for each


@dataclass(frozen=True, eq=False)
class TimeRule:
    """A quadrature in time. Only one with ``octaves`` serves an operator that is not symmetric:
    after a first time of zero, its times are ``unit · 2^(k / density)`` for ``k`` in a range."""

    values: np.ndarray
    log_weights: np.ndarray
    octaves: tuple[float, range] | None = None
    unit: float = 1.0

    @classmethod
    def at(cls, time: float) -> TimeRule:
        """The one time of the heat kernel itself."""
        return cls(np.array([0.0, time]), np.array([-1e4, 0.0]), (1, range(1)), time)

    @classmethod
    def until(cls, end: float, first: float, count: int) -> TimeRule:
        """Gauss rules of ``count`` nodes on intervals that halve from ``end`` to ``first``."""
        edges = np.r_[
            0.0, end / 2.0 ** np.arange(max(0, math.ceil(math.log2(end / first))), -1, -1)
        ]
        (nodes, weights), widths = roots_sh_legendre(count), np.diff(edges)[:, None]
        return cls((edges[:-1, None] + widths * nodes).ravel(), np.log(widths * weights).ravel())

    @classmethod
    def between(cls, first: float, last: float, density: float) -> TimeRule:
        """Even steps in ``log t``, for the same relative error at every eigenvalue. The time
        zero stands for all before the first."""
        low, high = (density * math.log2(t) for t in (first, last))
        steps, step = range(math.floor(low), math.ceil(high) + 1), math.log(2) / density
        values = np.exp(step * np.array(steps))
        weights = step * np.r_[values[0] / math.expm1(step), values]
        return cls(np.r_[0.0, values], np.log(weights), (density, steps))

    @classmethod
    def within(cls, error: float, lowest: float) -> TimeRule:
        """Times that give ``1/λ`` to about an absolute error, for all ``λ ≥ lowest``.

        An early time has a small weight and may be placed the more roughly. Even steps in
        ``log² t`` spend the error evenly, with half as many times.
        """
        first, last = error / 5, math.log(4 + 4 / (error * lowest)) / lowest
        roots = np.sqrt(
            2 * np.arange(max(2.0, math.log(last / first) ** 2 / 2 / math.pi**2 + 1)) + 1
        )
        logs = math.log(first) + math.pi * roots
        return cls(np.exp(logs), logs + np.log(math.pi / roots))

    def error(
        self, lowest: float, highest: float, end: float = math.inf, relative: bool = False
    ) -> float:
        """The largest error in ``∫ exp(-λ t) dt`` from 0 to ``end``, over a range of ``λ``."""
        start = lowest if lowest > 1 / end else 0.1 / end
        rates = np.geomspace(start, max(highest, start), 8 * len(self.values))
        rates = np.r_[np.linspace(lowest, start, 9) + 1e-300, rates]
        exact = -np.expm1(-rates * end) / rates
        errors = abs(np.exp(self.log_weights - np.outer(rates, self.values)).sum(1) - exact)
        return float((errors / exact if relative else errors).max())


def density_for(tol: float) -> float:
    """Times an octave that give ``1/λ`` to ``tol``. The error is ``2|Γ(1 + 2πi/step)|``."""
    return math.log(2) * math.log(25 / tol) / math.pi**2


def flow(pencil: Pencil, times: TimeRule, core: Tensor, symmetric: bool) -> Flow:
    """``exp(-t L) core`` at all the times: ``(T, ..., n, s)``, and the log factors ``(T,)``."""
    if symmetric:
        (decay, factors), basis = _decay(pencil, times), pencil.vectors
        modes = on_mode(None if basis is None else basis.T, core)
        return on_mode(
            basis, decay.view(len(decay), *[1] * (core.ndim - 2), -1, 1) * modes
        ), factors
    cores, logs = [core] * len(times.values), [0.0] * len(times.values)
    for step, matrix, log in _squared(pencil, times):
        cores[step], logs[step] = on_mode(matrix, core), log
    return torch.stack(cores), core.new_tensor(logs)


@lru_cache(maxsize=4)
def _decay(pencil: Pencil, times: TimeRule) -> Flow:
    t, lowest = pencil.values.new_tensor(times.values), pencil.values.min()
    # Clamped, because subnormal numbers are slow in every product that follows.
    return (t[:, None] * (lowest - pencil.values)).clamp(min=-150.0).exp(), -t * lowest


def _squared(pencil: Pencil, times: TimeRule) -> Iterator[tuple[int, Tensor, float]]:
    """``exp(-t L)`` by repeated squaring, each time an octave later than the one before.

    Advection makes ``L`` far from normal, so its eigenvectors are of no use. While the
    exponential is near the identity, its difference from it is squared, which keeps the digits
    of the slow modes.
    """
    assert times.octaves is not None
    matrix, density, steps = times.unit * pencil.stiffness, int(times.octaves[0]), times.octaves[1]
    eye = torch.diag(matrix.new_ones(len(matrix)))
    safe = math.floor(density * math.log2(1e-2 / float(matrix.abs().sum(1).max()))) - density
    first = min(safe, steps.start)
    for start in range(first, first + density):
        scaled = -(2.0 ** (start / density)) * matrix
        power, log, offset = scaled / 7, 0.0, True
        for order in range(6, 0, -1):
            power = scaled @ (eye + power) / order
        for step in range(start, steps.stop, density):
            if offset and not 0.25 < float((eye + power).norm()) < 2 * len(eye):
                power, offset = eye + power, False
            if not offset:
                power, gain = normalized(power, keep=0)
                power, log = power * (power.abs() > 1e-100), log + float(gain)
            if step in steps:
                yield 1 + step - steps.start, eye + power if offset else power, log
            power, log = torch.addmm(power, power, power, beta=2 * offset), 2 * log


def flowed(pencil: Pencil, times: TimeRule, cores: Tensor, symmetric: bool) -> Flow:
    """The flows of several cores ``(B, K, r, n, s)``: for each, a unit core for every time and
    term, and their log norms."""
    cores, logs = flow(pencil, times, cores, symmetric)
    cores, norms = normalized(cores.transpose(0, 1), keep=3)
    return cores.flatten(1, 2), (norms + logs[:, None]).flatten(1)


def integrated(flows: Sequence[Flow], times: TimeRule, load: Train) -> Train:
    """The exponential sum applied to a load, from the flows of its cores."""
    cores, logs = zip(*flows, strict=True)
    weights = load.log_weights.new_tensor(times.log_weights)[:, None] + load.log_weights
    return Train(cores, weights.flatten() + torch.stack(logs).sum(0))


def inverse(pencils: Sequence[Pencil], times: TimeRule, symmetric: bool) -> Train:
    """The exponential sum itself, with each matrix flattened into a mode."""

    def site(pencil: Pencil) -> Flow:
        eye = torch.diag(torch.ones_like(pencil.values))
        matrices, logs = flow(pencil, times, eye, symmetric)
        return matrices.flatten(1)[:, None, :, None], logs

    cores, logs = zip(*shared(site, pencils), strict=True)
    return Train(cores, logs[0].new_tensor(times.log_weights) + torch.stack(logs).sum(0))

"""Point values of the Green's function of a separable operator.

They do not follow from the matrices that solve sources: the Galerkin kernel does not converge at
two points that share a coordinate. But ``G(x, y) = ∫ Π k_i(t, x_i, y_i) dt``, the times with
``t ≪ ‖x - y‖²`` add nothing, and at all the others each heat kernel ``k_i`` can be resolved.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import gammainccinv
from torch import Tensor

from tnpde.core.limits import AccuracyError
from tnpde.core.linalg.exponential_sums import TimeRule, density_for, flow
from tnpde.core.spaces.hp import MIN_WIDTH, FourierSpace, HpSpace
from tnpde.core.spaces.partition import Partition, union
from tnpde.core.tensors.train import log_sum
from tnpde.solver.discretisation.tensor.hierarchy import Hierarchy

_UNIFORM = 0.012  # the narrowest heat kernel, as √(a t), that one uniform mesh serves


def kernel(hierarchy: Hierarchy, x: np.ndarray, y: np.ndarray, tol: float) -> Tensor:
    """Values ``(n,)``, each to relative ``tol``, at pairs of points ``(n, d)`` of the unit box."""
    form = hierarchy.form
    if not form.separable or not hierarchy.system(hierarchy.start(tol)).spectrum.decay:
        raise AccuracyError(
            "Point values of G need a sum of one-axis operators with a positive spectrum, and "
            "this is not one. Apply G to a narrow source instead."
        )
    pairs = _Pairs(hierarchy, x, y, tol)
    if not pairs.distances.all():
        raise AccuracyError(
            f"G(x, y) is singular at x = y, as in pair {int(pairs.distances.argmin())}. Move "
            f"them apart."
        )
    on_fixed = np.zeros(len(x), dtype=bool)
    for axis, side in form.boundary.fixed:
        on_fixed |= (x[:, axis] == side) | (y[:, axis] == side)
    values, errors = np.zeros(len(x)), np.where(on_fixed, 0.0, np.inf)
    for effort in range(3):
        pending = np.flatnonzero(errors > tol)
        widths = np.sqrt(pairs.earliest(pending, effort) * pairs.diffusions[:, 0].min())
        far = pending[widths >= _UNIFORM / 2]
        batches = [*np.array_split(far, len(far) // 256 + 1), *pending[widths < _UNIFORM / 2, None]]
        for batch in filter(len, batches):
            rough, fine = (pairs.summed(batch, effort + k) for k in (0, 1))
            change = rough.mantissa * (rough.log - fine.log).exp() / fine.mantissa - 1
            value = fine.mantissa * fine.log.exp()
            error = (2 * change.abs() + fine.noise).where(
                value.isfinite() & (value.abs() > 1e-300), 1.0
            )
            values[batch], errors[batch] = value.cpu().numpy(), error.nan_to_num(1.0).cpu().numpy()
    result = torch.from_numpy(form.equation.sign * values).to(hierarchy.device)
    if len(x) and not errors.max() <= tol:
        cause = (
            f"at pair {int(errors.argmax())}, the points are too close together, or G is too small "
            f"beside its values nearby"
        )
        raise AccuracyError.missed(errors.max(), tol, cause, result)
    return result


class _Sum(NamedTuple):
    """Values, and a relative bound of what rounding and the cut in time leave out of them."""

    mantissa: Tensor
    log: Tensor
    noise: Tensor


class _Pairs:
    def __init__(self, hierarchy: Hierarchy, x: np.ndarray, y: np.ndarray, tol: float) -> None:
        self.hierarchy, self.form, self.x, self.y, self.tol = hierarchy, hierarchy.form, x, y, tol
        ranges = {
            axis_form: axis_form.extremes(trial=1, test=1)
            for axis_form in set(hierarchy.layout.axes)
        }
        self.diffusions = np.array([ranges[axis_form] for axis_form in hierarchy.layout.axes])
        self.start = hierarchy.start(tol)
        self.steps, self.decay = x - y, hierarchy.system(self.start).spectrum.decay
        periodic = sorted(self.form.boundary.periodic)
        self.steps[:, periodic] -= self.steps[:, periodic].round()
        self.distances = (self.steps**2 / self.diffusions[:, 1]).sum(1)  # squared, as a time

    def earliest(self, rows: np.ndarray, effort: int) -> np.ndarray:
        """The first time that counts. In free space, ``‖x - y‖² / 4t`` follows a gamma law."""
        tail = gammainccinv(max(self.form.box.dim / 2 - 1, 0.5), self.tol / 30)
        screening = np.minimum(np.sqrt(self.distances[rows] * self.decay), 40)
        return self.distances[rows] / (4 * (tail + screening + 1) * 1.3**effort)

    def _mesh(self, axis: int, rows: np.ndarray, time: float, effort: int) -> HpSpace:
        width = math.sqrt(time * self.diffusions[axis, 0])
        if width >= _UNIFORM / 4 or len(rows) > 1:
            count = math.ceil(0.13 / width)
            graded = Partition.at(np.arange(1, count) / count, 20 + 2 * effort)
        else:
            reach = abs(self.steps[rows[0], axis]) / 2 + 4 * width
            offsets = np.r_[np.arange(0, reach, 3 * width)[:20], reach * 2.0 ** np.arange(40)]
            points = (
                self.y[rows[0], axis] + self.steps[rows[0], axis] / 2 + np.r_[-offsets, offsets]
            )
            points = (
                points[abs(points - 0.5) < 1] % 1 if axis in self.form.boundary.periodic else points
            )
            graded = Partition.at(points, 11 + 2 * effort, gap=max(width, MIN_WIDTH))
        start = self.start[axis]
        start = start.fallback if isinstance(start, FourierSpace) else start
        assert isinstance(start, HpSpace)
        base = start.partition
        apart = [
            p
            for p in graded.breaks
            if abs(np.subtract(base.breaks, p)).min() > max(width / 20, MIN_WIDTH)
        ]
        graded = replace(Partition.at(apart, graded.degrees[0]), corners=())
        return HpSpace(union(graded, base.with_degrees(lambda degree: degree + 4 * effort)))

    def summed(self, rows: np.ndarray, effort: int) -> _Sum:
        first, form = self.earliest(rows, effort), self.form
        system = self.hierarchy.system(
            [self._mesh(a, rows, first.min(), effort) for a in range(form.box.dim)]
        )
        density = math.ceil((density_for(self.tol) + form.box.dim**0.5 / 2) * 1.5**effort)
        density *= 1 if form.symmetric else 1 + int(system.spectrum.skewness**0.5)
        last = (math.log(100 / self.tol) + form.box.dim) / system.spectrum.decay
        times = TimeRule.between(first.min(), max(last, 2 * first.max()), density)

        x, y = (system.like.new_tensor(points[rows]) for points in (self.x, self.y))
        t = x.new_tensor(times.values)[:, None]
        log_weights = x.new_tensor(times.log_weights)[:, None]
        signs = (t >= x.new_tensor(first)).to(x)
        logs, noise = log_weights - form.box.log_volume + 0 * signs, 0 * signs
        for axis, (basis, pencil) in enumerate(zip(system.bases, system.pencils, strict=True)):
            left, right = (basis.values(p[:, axis, None])[:, : basis.free].T for p in (x, y))
            flowed, log = flow(pencil, times, right, form.symmetric)
            value = (flowed * left).sum(1)
            size = value.abs().clamp(min=1e-300)
            signs, logs = signs * value.sign(), logs + size.log() + log[:, None]
            noise = noise + 4e-16 * (flowed * left).abs().sum(1) / size
        edge = signs.abs() * (t < x.new_tensor(first) * 2 ** (1 / density))
        (total, shift), (error, error_shift) = (
            log_sum(s, logs, 0) for s in (signs, signs.abs() * noise + edge)
        )
        if form.constant_null_space:  # without the constant mode, at every time
            total = total - (log_weights.logsumexp(0) - form.box.log_volume - shift).exp()
        return _Sum(total, shift, error * (error_shift - shift).exp() / total.abs())

"""Cross approximation of a function that can only be sampled.

The fibres are functions, not columns of a fixed grid: each is resolved adaptively, so the same
sweep finds the ranks, the degrees and the jumps.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from tnpde.core.adapt import Convergence
from tnpde.core.context import Context, Deadline
from tnpde.core.fields.validation import PeakSearch, validate
from tnpde.core.functions.separated import Separated
from tnpde.core.limits import OutOfTime
from tnpde.core.linalg.maxvol import maxvol
from tnpde.core.spaces import legendre
from tnpde.core.spaces.laws import quantiles
from tnpde.core.spaces.partition import Partition
from tnpde.core.spaces.resolve import EXACT, probes_around, resolve
from tnpde.core.spaces.search import Objective, scatter
from tnpde.core.tensors.rounding import left_singular, rank_within
from tnpde.core.tensors.train import Train

_MAX_RANK = 200
_MAX_SAMPLES = 2 * 10**7  # at one site: the product of its two ranks and its size
_MAX_SIZE = 1000  # functions on an axis, past which a poor approximation is given up
_BATCH = 2**21  # coordinates handed to the function at a time

OnGrid = Callable[[list[np.ndarray]], np.ndarray]


@dataclass(frozen=True)
class Request:
    """How well to approximate a field: to relative ``tol``, or to within ``floor`` of zero."""

    tol: float = 1e-12
    floor: float = 0.0
    deadline: Deadline = field(default_factory=Deadline)
    seed: int = 0

    @classmethod
    def within(cls, context: Context, tol: float) -> "Request":
        """A request under the clock and the seed of a call."""
        return cls(max(tol, 1e-14), deadline=context.deadline, seed=context.seed)


def cross(
    function: Objective,
    axes: tuple[int, ...],
    starts: Sequence[Partition],
    request: Request,
    hints: np.ndarray | None = None,
    suspects: np.ndarray | None = None,
    on_grid: OnGrid | None = None,
) -> Separated:
    """Approximate a function of points ``(N, len(axes))`` in the unit box, on refinements
    of the ``starts`` and in the norm that their laws weigh.

    ``hints`` are all the points at which it may hide a narrow feature. Without them, it is
    searched with many more samples. Given ``suspects``, the result is checked at those points, at
    the function's other peaks and at the maxima of its residual, and takes in what it has missed.
    It carries its measured error, which exceeds the request if the ranks explode, the function is
    noisy or the time runs out. ``on_grid`` is the same function of coordinates that broadcast.
    """
    dim, rng = len(axes), np.random.default_rng(request.seed)
    laws = [start.law for start in starts]
    count = int(np.clip(2e5 // dim, 1000, 30_000)) if hints is None else 1000
    if dim == 1:
        probes = np.r_[rng.random(count), probes_around(np.array([0.0, 1.0]))]
        probes = probes if suspects is None else np.r_[probes, suspects[:, 0]]
        return Separated.of(
            axes[0], resolve(lambda t: function(t[:, None])[:, None], EXACT, starts[0], probes)
        )
    samples = quantiles(laws, scatter(rng, count, dim))
    search = PeakSearch(function, laws, samples, hints, suspects)
    if search.height <= request.floor:
        return Separated.constant(0.0)

    def timed(columns: list[np.ndarray], way: int) -> np.ndarray:
        request.deadline.check()
        if on_grid is not None and np.isfinite(values := on_grid(columns[::way])).all():
            return values
        points = np.array(np.broadcast_arrays(*columns[::way]))
        return function(points.reshape(dim, -1).T).reshape(points.shape[1:])

    pivots = [np.empty((0, dim - k - 1)) for k in range(dim)]
    extra, inner_tol = samples[-4 - len(search.peaks) :], request.tol / 10
    best, convergence, rank = None, Convergence(), 0
    for sweep in range(60):
        way = -1 if sweep % 2 else 1  # each sweep runs forward, through the mirrored function
        try:
            partitions, cores, log_scale, pivots = _sweep(
                partial(timed, way=way),
                starts[::way],
                pivots,
                np.r_[search.peaks, extra][:, ::way],
                inner_tol / dim**0.5,
            )
        except OutOfTime as failure:
            if best is None:
                raise OutOfTime(f"A field could not be approximated: {failure.cause}.") from None
            break
        # An oscillation needs many elements too, but no narrow ones, and more fibres then help.
        crowded = any(
            p.size > _MAX_SIZE and (sweep > 1 or p.widths.min() < 1e-4) for p in partitions
        )
        cores = cores if way == 1 else [core.transpose(0, 2) for core in cores[::-1]]
        guess = Separated(axes, tuple(partitions[::way]), Train.of(cores, log_scale))
        guess = guess.rounded(inner_tol)
        error, worst = validate(function, guess, laws, search.peaks, count, rng)
        if error <= request.tol and search.extended(guess, worst, request.tol):
            # The samples could not weigh what was missed, so the estimates so far are void.
            best, convergence, extra = None, Convergence(), worst[:4]
            continue
        convergence.record(error)
        if best is None or error < best.error:
            best = replace(guess, error=error)
        grown, rank = max(guess.train.ranks) > rank, max(guess.train.ranks)
        small = error * math.exp(min(guess.log_norm, 700)) <= request.floor and request.floor > 0
        if error <= request.tol or small or convergence.stalled(4) or request.deadline.passed:
            break
        if crowded and error > max(100 * request.tol, 1e-4):
            break  # each fibre has its own kink, and more fibres would bring more
        if not grown:
            inner_tol = max(inner_tol / 10, EXACT)
        kick = 4 + rank // 2
        ranks = np.array(guess.train.ranks) + kick
        ranks[[0, -1]] = 1
        sizes = np.maximum(guess.train.modes, 64)
        if rank > _MAX_RANK or (ranks[:-1] * sizes * ranks[1:]).max() > _MAX_SAMPLES:
            break
        extra = np.r_[worst[:kick], worst[kick : 20 * kick : 40]]
    best = best or replace(guess, error=1.0)
    return best.trimmed() if best.error < 1e-3 else best


def _sweep(
    function: OnGrid,
    starts: Sequence[Partition],
    rights: list[np.ndarray],
    extra: np.ndarray,
    tol: float,
) -> tuple[list[Partition], list[Tensor], float, list[np.ndarray]]:
    """Interpolate from left to right, through the old pivots and the ``extra`` points.

    Returns the partitions, the cores, their log scale, and the pivots for the mirrored sweep.
    """
    left = np.empty((1, 0))
    partitions, lefts = [], []
    cores: list[Tensor] = []
    for site, right in enumerate(rights):
        last = site == len(rights) - 1
        right = np.empty((1, 0)) if last else np.r_[right, extra[:, site + 1 :]]
        fibres = resolve(
            lambda t, a=left, b=right: _fibres(function, a, t, b),  # type: ignore[misc]
            max(tol, EXACT),
            starts[site],
            probes=extra[:32, site],
        )
        part = fibres.partition
        block = fibres.coefficients.unflatten(1, (len(left), len(right))).transpose(0, 1)
        partitions.append(part)
        lefts.append(left[:, ::-1])
        if last:
            return partitions, [*cores, block], fibres.log_scale, lefts[::-1]
        vectors, values = left_singular(block.flatten(0, 1))
        level = max(tol, EXACT, min(fibres.error, 0.5)) * values.norm()
        basis = vectors[:, : rank_within(values**2, level**2)].unflatten(0, block.shape[:2])
        nodes, weights = part.rule
        at_nodes = legendre.at_nodes(part, part) @ basis
        rows = maxvol((at_nodes * torch.from_numpy(weights**0.5)[:, None]).flatten(0, 1))
        core = torch.linalg.solve(at_nodes.flatten(0, 1)[rows], basis.flatten(0, 1), left=False)
        cores.append(core.unflatten(0, basis.shape[:2]))
        left = np.c_[left[rows // len(nodes)], nodes[rows % len(nodes)]]
    raise AssertionError("a train has a last site")


def _fibres(function: OnGrid, left: np.ndarray, t: np.ndarray, right: np.ndarray) -> np.ndarray:
    """The function at every ``(left, t, right)``, as ``(len(t), len(left) · len(right))``."""
    dim, shape = left.shape[1] + 1 + right.shape[1], (len(left), len(right))
    step, parts = max(1, _BATCH // (len(left) * len(right) * dim)), []
    for some in (t[start : start + step] for start in range(0, len(t), step)):
        values = function([*left.T[:, None, :, None], some[:, None, None], *right.T[:, None, None]])
        parts.append(np.broadcast_to(values, (len(some), *shape)).reshape(len(some), -1))
    return np.concatenate(parts)

"""Looking for the largest values of a function on the unit box."""

from collections.abc import Callable, Sequence

import numpy as np

from tnpde.core.spaces.box import Box
from tnpde.core.spaces.laws import Laws, quantiles

Objective = Callable[[np.ndarray], np.ndarray]  # points (N, d) -> values (N,)

_MAX_PEAKS = 32
_UNEXPLAINED = 3.0  # the log of the factor by which a value must exceed a peak's tail


def scatter(rng: np.random.Generator, count: int, dim: int) -> np.ndarray:
    """Random points. In high dimension uniform ones avoid the centre, the corners and the
    diagonal, so half of these are drawn around points of the diagonal."""
    points = rng.random((count, dim))
    spread, centres = rng.random((2, count // 2, 1))
    points[: count // 2] = spread * points[: count // 2] + (1 - spread) * centres
    return points


def round_points(
    box: Box, axes: Sequence[int], count: int, rng: np.random.Generator, steps: int = 20
) -> np.ndarray:
    """Up to ``count`` points whose coordinates are round numbers, where people put their features:
    the whole lattice if it is that small, and else its diagonal and a random part of it."""
    ticks, dim = [], len(axes)
    for axis in axes:
        low, length = box.low[axis], box.lengths[axis]
        step = 10.0 ** np.floor(np.log10(length / steps * 2.000001))
        step *= max(m for m in (0.5, 1, 2.5) if m == 0.5 or m * step <= length / steps * 1.000001)
        x = (np.arange(np.floor(low / step), (low + length) / step) * step - low) / length
        # The offset keeps clear of a removable singularity, as that of sin(x)/x.
        x = x[(x > 1e-6) & (x < 1 - 1e-6)] + 1e-7 * (1 + rng.random())
        ticks.append(x if box.laws[axis] is None else np.linspace(0.1, 0.9, 9))
    if dim < 10 and np.prod([len(x) for x in ticks]) <= count:
        points = np.array(np.meshgrid(*ticks)).reshape(dim, -1).T if dim else np.empty((0, 0))
    else:
        picks = rng.random((steps + count // dim, dim))
        picks[:steps] = (np.arange(steps)[:, None] + 0.5) / steps
        points = np.column_stack(
            [x[(len(x) * p).astype(int)] for x, p in zip(ticks, picks.T, strict=True)]
        )
    return quantiles(box.laws_of(axes), points[:count])


def bulk(laws: Laws, shares: np.ndarray) -> np.ndarray:
    """``quantiles`` without the tails. A function may be huge there and yet weigh nothing."""
    return quantiles(laws, np.where([law is None for law in laws], shares, shares.clip(0.1, 0.9)))


def climb(
    objective: Objective, starts: np.ndarray, rounds: int = 8, inset: float = 0.0
) -> np.ndarray:
    """For each of the starts ``(K, d)``, a point near a local maximum, ``inset`` from the faces
    or more.

    Each round searches along all axes at once, then takes the best of the joint move, parts of
    it, and the best single move. A round is two batches whatever the dimension.
    """
    points, (count, dim) = starts, starts.shape
    offsets = np.array([0, -1, 1, -0.5, 0.5, -0.2, 0.2, -0.05, 0.05])
    for radius in 0.3 ** np.arange(rounds * bool(count)):
        lines = np.clip(points[:, :, None] + radius * offsets, inset, 1 - inset)
        scores = np.nan_to_num(_along_axes(objective, points, lines), nan=-np.inf)
        move = np.take_along_axis(lines, scores.argmax(2)[:, :, None], 2)[:, :, 0] - points
        single = move * (np.arange(dim) == scores.max(2).argmax(1)[:, None])
        trials = np.clip(points + np.array([0 * move, move, move / 2, single]), inset, 1 - inset)
        scores = np.nan_to_num(objective(trials.reshape(-1, dim)), nan=-np.inf)
        points = trials[scores.reshape(4, count).argmax(0), np.arange(count)]
    return points


def _along_axes(objective: Objective, points: np.ndarray, lines: np.ndarray) -> np.ndarray:
    """Values ``(K, d, m)`` at points ``(K, d)`` with one coordinate set to each of ``lines``."""
    (count, dim, size), values = lines.shape, []
    for batch in np.array_split(np.arange(count * dim), max(1, lines.size * dim // 2**21)):
        owners, axes = np.divmod(batch, dim)
        trials = np.repeat(points[owners, None], size, 1)
        trials[np.arange(len(batch)), :, axes] = lines[owners, axes]
        values.append(objective(trials.reshape(-1, dim)))
    return np.concatenate(values).reshape(lines.shape)


def local_maxima(
    objective: Objective,
    points: np.ndarray,
    count: int,
    rounds: int = 8,
    inset: float = 0.0,
    fresh: int = 0,
) -> np.ndarray:
    """Climb from the ``count`` best of the points, and from ``fresh`` others."""
    best = np.argsort(-np.nan_to_num(objective(points), nan=-np.inf))[:count]
    others = np.linspace(0, len(points) - 1, fresh).astype(int)
    return climb(objective, points[np.r_[best, others]], rounds, inset)


def other_peaks(
    size: Objective, points: np.ndarray, sizes: np.ndarray, peak: np.ndarray
) -> np.ndarray:
    """The further peaks of a function that is all but zero at most ``points``.

    In high dimension nearly all starts climb to the same peak. But ``log size`` is close to a sum
    of its values along the axes through a peak, so the next start is the sample that lies
    furthest above those sums. Some arbitrary starts serve where that model fails.
    """
    dim, alive = len(peak), sizes > 1e-300
    if np.median(sizes) > 1e-3 * sizes.max() or not alive.any():
        return points[:0]
    points, logs, nodes = points[alive], np.log(sizes[alive]), np.linspace(1e-9, 1 - 1e-9, 33)
    peaks, repeats = [peak], 0
    models: list[tuple[float, np.ndarray]] = []

    def explained(x: np.ndarray, top: float, lines: np.ndarray) -> np.ndarray:
        parts = [np.interp(t, nodes, line) - top for t, line in zip(x.T, lines, strict=True)]
        return top + np.sum(parts, axis=0)

    def log_size(x: np.ndarray) -> np.ndarray:
        return np.log(size(x) + 1e-320)

    excess = np.full(len(points), np.inf)
    while len(peaks) <= _MAX_PEAKS and repeats < 1 + (dim < 100):
        top = peaks[-1][None]
        height = log_size(top)[0]
        if any(explained(top, *model)[0] > height - _UNEXPLAINED for model in models):
            repeats += 1
        else:
            models.append((height, _along_axes(log_size, top, np.tile(nodes, (1, dim, 1)))[0]))
            excess = np.minimum(excess, logs - explained(points, *models[-1]))
        if excess[start := excess.argmax()] < _UNEXPLAINED + dim / 10:
            break
        excess[start] = 0.0
        peaks.append(climb(size, points[[start]], inset=1e-9)[0])
    fresh = np.linspace(0, len(points) - 1, min(8, 200 // dim)).astype(int)
    return np.r_[peaks, climb(size, points[fresh], inset=1e-9)]

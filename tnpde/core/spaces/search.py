"""Looking for the largest values of a function on the unit box."""

from collections.abc import Callable

import numpy as np

from tnpde.core.spaces.laws import Laws, quantiles

Objective = Callable[[np.ndarray], np.ndarray]  # points (N, d) -> values (N,)


def scatter(rng: np.random.Generator, count: int, dim: int) -> np.ndarray:
    """Random points. In high dimension uniform ones avoid the centre, the corners and the
    diagonal, so half of these are drawn around points of the diagonal."""
    points = rng.random((count, dim))
    spread, centres = rng.random((2, count // 2, 1))
    points[: count // 2] = spread * points[: count // 2] + (1 - spread) * centres
    return points


def bulk(laws: Laws, shares: np.ndarray) -> np.ndarray:
    """``quantiles`` without the tails. A function may be huge there and yet weigh nothing."""
    return quantiles(laws, np.where([law is None for law in laws], shares, shares.clip(0.1, 0.9)))


def climb(
    objective: Objective, start: np.ndarray, rounds: int = 8, inset: float = 0.0
) -> np.ndarray:
    """A point near a local maximum, ``inset`` from the faces or more.

    Each round searches along all axes at once, then takes the best of the joint move, parts of
    it, and the best single move. A round is two batches whatever the dimension.
    """
    point, dim = start.copy(), len(start)
    axes, offsets = np.arange(dim), np.array([0, -1, 1, -0.5, 0.5, -0.2, 0.2, -0.05, 0.05])
    for radius in 0.3 ** np.arange(rounds):
        lines = np.clip(point[:, None] + radius * offsets, inset, 1 - inset)
        scores = []
        for batch in np.array_split(axes, max(1, dim**2 // 2**18)):
            trials = np.tile(point, (len(batch), len(offsets), 1))
            trials[np.arange(len(batch)), :, batch] = lines[batch]
            scores.append(objective(trials.reshape(-1, dim)).reshape(len(batch), -1))
        score = np.nan_to_num(np.concatenate(scores), nan=-np.inf)
        move = lines[axes, score.argmax(1)] - point
        single = move * (axes == score.max(1).argmax())
        trials = np.clip(point + np.array([0 * move, move, move / 2, single]), inset, 1 - inset)
        point = trials[np.nan_to_num(objective(trials), nan=-np.inf).argmax()]
    return point


def local_maxima(
    objective: Objective, points: np.ndarray, count: int, rounds: int = 8, inset: float = 0.0
) -> np.ndarray:
    """Climb from the ``count`` best of the points."""
    best = points[np.argsort(-np.nan_to_num(objective(points), nan=-np.inf))[:count]]
    return np.array([climb(objective, start, rounds, inset) for start in best])

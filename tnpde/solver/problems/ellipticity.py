"""Checking that a diffusion is positive."""

from collections.abc import Mapping, Sequence

import numpy as np

from tnpde.core.functions.search import scatter, summits
from tnpde.core.spaces.box import Box
from tnpde.solver.problems.terms import Part


def check_diffusion(
    parts: Sequence[Part], box: Box, nodes: Mapping[int, np.ndarray] | None = None
) -> float:
    """Refuse a diffusion that is not positive definite somewhere, and return its contrast: about
    how far it is from a constant diagonal matrix, as a ratio.

    ``nodes`` are coordinates on each axis at which the coefficients are known to have detail.
    """
    diffusion = [part for part in parts if part.test is not None]
    diagonal: dict[int | None, list[Part]] = {axis: [] for axis in range(box.dim)}
    for part in diffusion:
        if part.trial == part.test:
            diagonal[part.test].append(part)
    distinct = {tuple((p.field.key, p.scale) for p in own): axis for axis, own in diagonal.items()}
    contrast = 1.0
    for axis in distinct.values():
        own = [part._replace(trial=0, test=0) for part in diagonal[axis]]
        what = "The diffusion" if len(distinct) == 1 else f"The diffusion along x{axis}"
        contrast = max(contrast, _contrast(own, 1, box, nodes or {}, f"{what} is"))
    if any(part.trial != part.test for part in diffusion):
        what = "The diffusion matrix is not positive definite: its lowest eigenvalue is"
        contrast *= _contrast(diffusion, box.dim, box, nodes or {}, what)
    return contrast


def _contrast(
    parts: Sequence[Part], size: int, box: Box, nodes: Mapping[int, np.ndarray], what: str
) -> float:
    axes = sorted({axis for part in parts for axis in part.field.axes})
    column = {axis: k for k, axis in enumerate(axes)}

    def matrices(points: np.ndarray) -> np.ndarray:
        result = np.zeros((len(points), size, size))
        for field, scale, trial, test in parts:
            values = field.sample(points[:, [column[axis] for axis in field.axes]])
            result[:, trial, test] += scale * values
        return (result + result.swapaxes(1, 2)) / 2

    def lowest(points: np.ndarray) -> np.ndarray:
        return np.linalg.eigvalsh(matrices(points))[:, 0]

    rng = np.random.default_rng(0)
    count = int(np.clip(1e6 // (size**2 + len(axes)), 2, 1000)) if axes else 1
    points = scatter(rng, count, len(axes))
    for axis in set(axes) & set(nodes):
        points[:, column[axis]] = rng.choice(nodes[axis], count)
    if axes and 9 * len(axes) * size**2 < 1e6:
        points = np.r_[points, summits(lambda x: -lowest(x), points, 1, rounds=4)]
    values = lowest(points)
    if values.min() <= 0:
        point = box.from_unit(points[[values.argmin()]], axes)[0]
        where = ", ".join(f"x{axis}={x:.6g}" for axis, x in zip(axes[:6], point, strict=False))
        raise ValueError(
            f"{what} {values.min():.6g}{' at ' + where if where else ''}, but must be positive "
            f"on the whole closed box."
        )
    if size == 1:
        return float(values.max() / values.min())
    whole = matrices(points)
    scales = np.diagonal(whole, axis1=1, axis2=2) ** -0.5
    spectrum = np.linalg.eigvalsh(whole * scales[:, None] * scales[:, :, None])
    return float(spectrum.max() / spectrum.min())

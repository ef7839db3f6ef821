"""Random parameters: independent axes, each with a probability law."""

from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
import sympy as sp

from tnpde.core.limits import MAX_DIMENSION
from tnpde.core.spaces.box import Axis, Box
from tnpde.core.spaces.laws import TAIL, Law, quietly

_HEAVIEST = 1e7  # the span of a law, over its interquartile range


class Parameters(Box):
    """Independent random parameters, from frozen continuous SciPy distributions.

    Parameters
    ----------
    distributions : iterable of frozen scipy.stats distributions
        An unbounded law is cut where a tail has the probability 1e-30.

    Attributes
    ----------
    symbols : tuple of sympy.Symbol
        One real symbol for each parameter, ``y0``, ``y1``, ..., in which to write fields.

    Raises
    ------
    TypeError
        If an entry is not a frozen continuous distribution.
    ValueError
        If a law is invalid, or its tails are too heavy for polynomials.

    Examples
    --------
    >>> a, b = tn.Parameters([scipy.stats.norm(0, 0.3), scipy.stats.beta(2, 5)]).symbols
    """

    def __init__(self, distributions: Iterable[Any]) -> None:
        if not isinstance(distributions, Iterable):
            raise TypeError(
                f"Parameters takes a list of frozen SciPy distributions, not {distributions!r}."
            )
        given = tuple(islice(distributions, MAX_DIMENSION + 1))
        if not 1 <= len(given) <= MAX_DIMENSION:
            count = "more" if given else "none"
            raise ValueError(f"Parameters takes 1 to {MAX_DIMENSION:,} laws, but got {count}.")
        known: dict[int, tuple[tuple[float, float], Law | None]] = {}
        axes = []
        for k, frozen in enumerate(given):
            with quietly():
                known[id(frozen)] = known.get(id(frozen)) or _span_and_law(frozen, k)
            axes.append(Axis(sp.Symbol(f"y{k}", real=True), *known[id(frozen)], random=True))
        self._set(axes)

    @property
    def symbols(self) -> tuple[sp.Symbol, ...]:
        return self.x


def _span_and_law(frozen: Any, index: int) -> tuple[tuple[float, float], Law | None]:
    import scipy.stats  # takes half a second, which a user of Parameters has paid already

    family: Any = getattr(frozen, "dist", None)
    if isinstance(frozen, scipy.stats.rv_histogram):
        family, frozen = frozen, frozen()
    if not isinstance(family, scipy.stats.rv_continuous):
        what = f"the discrete {family.name}" if hasattr(family, "pmf") else f"{frozen!r:.60}"
        raise TypeError(
            f"Parameter {index} must be a frozen continuous SciPy distribution, such as "
            f"scipy.stats.norm(0, 1), not {what}."
        )
    if type(family) is type(scipy.stats.vonmises):  # whose density repeats along the whole line
        family = scipy.stats.vonmises_line
    name = f"Parameter {index}, {family.name} with {(*frozen.args, *frozen.kwds.items())},"
    if np.shape(frozen.support()) != (2,) or not frozen.ppf(0.75) > frozen.ppf(0.25):
        raise ValueError(f"{name} is not one valid law. Check its shape and scale.")
    names = (family.shapes or "").replace(",", " ").split()
    given = dict(zip([*names, "loc", "scale"], frozen.args, strict=False)) | frozen.kwds
    shapes = tuple(float(given[shape]) for shape in names)
    standard = family(*shapes)
    spread = standard.ppf(0.75) - standard.ppf(0.25)
    span = _end(standard, -1, spread), _end(standard, 1, spread)
    if not span[1] - span[0] < _HEAVIEST * spread:
        raise ValueError(
            f"{name} has tails too heavy for polynomials: they reach over {_HEAVIEST:.0e} "
            f"interquartile ranges. Truncate it, or write it as a function of a normal parameter."
        )
    low, high = (float(given.get("loc", 0) + given.get("scale", 1) * end) for end in span)
    if type(family) is type(scipy.stats.uniform):
        return (low, high), None
    named = type(getattr(scipy.stats, family.name, None)) is type(family)
    return (low, high), Law((family.name, *shapes) if named else family, standard, span)


def _end(frozen: Any, side: int, spread: float) -> float:
    """The lower (``side`` -1) or upper (1) end of the support, or where that tail is cut."""
    if np.isfinite(end := frozen.support()[side > 0]):
        return float(end)
    quantile, tail = (frozen.isf, frozen.sf) if side > 0 else (frozen.ppf, frozen.cdf)
    with suppress(ArithmeticError, RuntimeError, ValueError):
        if 0.5 < tail(end := quantile(TAIL)) / TAIL < 2:
            return float(end)
    # Many laws know their far quantiles only to rounding error, or not at all, but their density
    # keeps its digits. Each pass narrows the bracket of the last point where that still counts.
    median, start = frozen.median(), quantile(1e-6)
    points = start + side * spread * (np.geomspace(1e-3, 2 * _HEAVIEST, 200) - 2e-3)
    floor = np.nan_to_num(frozen.pdf(points[-1]))  # some densities level off at their own error
    for _ in range(12):
        counts = (frozen.pdf(points) - floor) * abs(points - median) > TAIL
        last = np.flatnonzero(counts[:-1]).max(initial=0)
        points = np.linspace(points[last], points[last + 1], 33)
    return float(points[-1])

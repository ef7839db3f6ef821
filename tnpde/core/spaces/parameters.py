"""Random parameters: independent axes, each with a probability law."""

from collections.abc import Iterable
from itertools import islice
from typing import Any

import numpy as np
import sympy as sp

from tnpde.core.limits import MAX_DIMENSION
from tnpde.core.spaces.box import Axis, Box
from tnpde.core.spaces.laws import TAIL, Law

_HEAVIEST = 1e7  # the span of a law, over its interquartile range


class Parameters(Box):
    """Independent random parameters, from frozen continuous SciPy distributions.

    An unbounded law is cut where a tail has the probability 1e-30.

    Attributes
    ----------
    symbols : tuple of sympy.Symbol
        One real symbol for each parameter, ``y0``, ``y1``, ..., in which to write fields.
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
        for k, own in enumerate(given):
            known[id(own)] = known.get(id(own)) or _span_and_law(own, k)
            axes.append(Axis(sp.Symbol(f"y{k}", real=True), *known[id(own)], random=True))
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
    with np.errstate(all="ignore"):
        support, quartiles = np.array(frozen.support()), frozen.ppf(0.75) - frozen.ppf(0.25)
    name = f"Parameter {index}, {family.name} with {(*frozen.args, *frozen.kwds.items())},"
    if support.shape != (2,) or not quartiles > 0:
        raise ValueError(f"{name} is not one valid law. Check its shape and scale.")
    low, high = _span(frozen)
    if not high - low < _HEAVIEST * quartiles:
        raise ValueError(
            f"{name} has tails too heavy for polynomials. Truncate it, or write it as a "
            f"function of a normal parameter."
        )
    if type(family) is type(scipy.stats.uniform):
        return (low, high), None
    names = (family.shapes or "").replace(",", " ").split()
    given = dict(zip(names, frozen.args, strict=False)) | frozen.kwds
    shapes = tuple(float(given[shape]) for shape in names)
    named = type(getattr(scipy.stats, family.name, None)) is type(family)
    standard = family(*shapes)
    key = (family.name, *shapes) if named else family
    return (low, high), Law(key, standard, _span(standard))


def _span(frozen: Any) -> tuple[float, float]:
    low, high = frozen.support()
    with np.errstate(all="ignore"):
        for tail in (TAIL, 1e-15):  # some laws know their quantiles only to rounding error
            low = low if np.isfinite(low) else frozen.ppf(tail)
            high = high if np.isfinite(high) else frozen.isf(tail)
    return float(low), float(high)

"""One-axis spaces that adapt: piecewise polynomials in h and p, and Fourier modes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from tnpde.core.limits import MAX_FEATURES
from tnpde.core.spaces import legendre
from tnpde.core.spaces.features import Combination, Features, Fourier, legendre_on
from tnpde.core.spaces.laws import Law
from tnpde.core.spaces.partition import Partition, union
from tnpde.core.spaces.resolve import resolve
from tnpde.core.spaces.space import ModeVectors, NestedSpace

MIN_WIDTH = 1e-9  # below this, the roughest basis functions drown in rounding error
_MAX_DEGREE = 40
_GRADING = 0.2
_MAX_MODES = 128
_FEW_PIECES = 8  # that an element may be cut into by corners, and each keep its degree
_LOW_DEGREE = 4  # below it, too few coefficients show how they decay


@dataclass(frozen=True)
class HpSpace:
    """Continuous piecewise polynomials. ``interfaces`` are jumps of a coefficient that couples
    axes; where two of them cross, the solution is singular."""

    partition: Partition
    interfaces: tuple[float, ...] = ()

    @property
    def size(self) -> int:
        return sum(self.partition.degrees) + 1

    def features(self) -> Features:
        return Combination(legendre_on(self.partition), legendre.continuous(self.partition))

    def _raised(self) -> Partition:
        return self.partition.with_degrees(lambda degree: degree + 2 + (degree > 2) + degree // 5)

    def enriched(self) -> HpSpace:
        """A space whose error is a small part of this one's. At an interface that takes smaller
        elements: against a strong singularity, higher degrees do next to nothing."""
        partition = self._raised()
        breaks, steps = np.array(partition.breaks), partition.widths / 16
        at = np.isin(breaks, self.interfaces)
        cuts = np.r_[(breaks[:-1] + steps)[at[:-1]], (breaks[1:] - steps)[at[1:]]]
        return replace(self, partition=union(partition, replace(Partition.at(cuts), corners=())))

    def graded(self, point: float, width: float) -> HpSpace:
        """With elements that shrink towards a break until they are ``width`` wide."""
        levels = max(0, math.ceil(math.log(max(width, MIN_WIDTH)) / math.log(_GRADING)))
        steps = _GRADING ** np.arange(1, levels + 1)
        return self.with_breaks(np.r_[point - steps, point + steps], corners=False)

    def with_breaks(self, points: np.ndarray, corners: bool) -> HpSpace:
        """With more breaks. The many pieces that a table makes of an element share its degree."""
        old, breaks = self.partition, np.array(self.partition.breaks)
        owners = old.locate(points)
        apart = np.minimum(points - breaks[owners], breaks[owners + 1] - points) > MIN_WIDTH
        extra = Partition.at(points[apart], gap=MIN_WIDTH)
        new = union(old, extra if corners else replace(extra, corners=()))
        if corners:
            parents = old.locate(np.array(new.breaks[:-1]) + new.widths / 2)
            shares = np.minimum(1, _FEW_PIECES / np.bincount(parents)[parents])
            new = replace(new, degrees=tuple(np.ceil(shares * new.degrees).astype(int).tolist()))
        return replace(self, partition=new)

    def resolving(self, data: ModeVectors, tol: float) -> HpSpace:
        corners = np.array([corner for part in data for corner in part.corners])
        start = self.with_breaks(corners, corners=True).partition

        return replace(self, partition=seeing(start, data, tol))

    def _errors(self, vectors: Tensor) -> tuple[np.ndarray, Sequence[Tensor]]:
        """What each element misses of a solution in the enriched space, and its part of that."""
        partition, raised = self.partition, self._raised()
        matrix = legendre.transfer(self.enriched().partition, raised, vectors)
        blocks, tails = _tails(vectors if matrix is None else matrix @ vectors, partition, raised)
        # What an element lacks in energy pollutes the whole solution, by its square.
        slopes = legendre.projection(raised, raised, order=1) @ torch.cat(list(blocks))
        errors = tails + (tails * np.array(partition.degrees) ** 1.5 / partition.widths) ** 2 / (
            float(slopes.square().sum()) + 10 * float(vectors.square().sum())
        )
        return errors, blocks

    def projection_error(self, vectors: Tensor) -> float:
        return float(np.linalg.norm(self._errors(vectors)[0]))

    def refined(self, vectors: Tensor, tol: float) -> NestedSpace:
        """Refined where it misses more than ``tol``, and at least where it misses most."""
        partition, (errors, blocks) = self.partition, self._errors(vectors)
        target = min(tol / math.sqrt(len(errors)), errors.max() / 4)
        pieces: list[tuple[float, int]] = []
        for k, (low, degree) in enumerate(zip(partition.breaks, partition.degrees, strict=False)):
            if errors[k] <= max(target, errors.max() * 1e-4):
                pieces.append((low, degree))
                continue
            singular = [end in (0, 1, *partition.corners) for end in partition.breaks[k : k + 2]]
            cuts = _hp_refinement(
                blocks[k], degree, errors[k] / target, singular, partition.widths[k]
            )
            pieces += [(low + cut * partition.widths[k], new) for cut, new in cuts]
        breaks, degrees = zip(*pieces, strict=True)
        return replace(
            self, partition=Partition((*map(float, breaks), 1.0), degrees, partition.corners)
        )


def _tails(
    vectors: Tensor, partition: Partition, raised: Partition
) -> tuple[Sequence[Tensor], np.ndarray]:
    """Each element's coefficients, and the norm of those past its own degree."""
    blocks = vectors.split([degree + 1 for degree in raised.degrees])
    owners = raised.owners
    past = np.arange(raised.size) - raised.offsets[owners] > np.array(partition.degrees)[owners]
    return blocks, np.sqrt(np.bincount(owners, vectors.square().sum(1).numpy() * past))


def seeing(start: Partition, data: ModeVectors, tol: float) -> Partition:
    """A refinement of ``start`` whose polynomials capture the data."""

    def values(t: np.ndarray) -> np.ndarray:
        return np.hstack([legendre.sparse_values(p, t) @ c.numpy() for p, c in data.items()])

    middles = [np.array(part.breaks[:-1]) + part.widths * s for part in data for s in (0.3, 0.7)]
    limits = (
        _MAX_DEGREE,
        1e3 * MIN_WIDTH,
        max(MAX_FEATURES, 2 * start.size + 24 * len(start.degrees)),
    )
    found = resolve(values, tol, start, np.concatenate(middles), *limits)
    return replace(found.partition, corners=start.corners)


def _hp_refinement(
    block: Tensor, degree: int, excess: float, singular: list[bool], width: float
) -> list[tuple[float, int]]:
    """The starts and degrees of the pieces that cut an element's error by the factor ``excess``.

    The decay of the Legendre coefficients says what a higher degree would gain. Where they decay
    slowly and the tail piles up at an end, a singularity or a layer sits there.
    """
    if degree < _LOW_DEGREE:
        return [(0.0, degree + 1 + (excess > 30))]
    sizes = block.norm(dim=1).numpy()
    tails = np.sqrt(np.cumsum(sizes[::-1] ** 2)[::-1]) + 1e-300
    start = max(2, degree - 1 - degree // 5)
    rate = math.log(tails[start] / tails[degree + 1]) / (degree + 1 - start)
    wanted = degree + math.ceil(math.log(2 * excess) / max(rate, 1e-3))
    near = wanted <= min(degree + 2 + degree // 4, _MAX_DEGREE)
    if near or width * _GRADING < MIN_WIDTH:
        return [(0.0, min(wanted, degree + 2 + degree // 4, _MAX_DEGREE))]
    ends = legendre.polynomials(block.new_tensor([0.0, 1.0]), len(block))
    heaps = (ends[:, start:] @ block[start:]).norm(dim=1).numpy()
    # Terms of one sign at an end add up there; those of a smooth function do not.
    piled = heaps > 0.6 * float(ends[1, start:].numpy() @ sizes[start:])
    low, high = piled & singular & (heaps > heaps.max() / 3) & (rate < 1.0)
    if low or high:
        levels = 2 if excess > 300 and width * _GRADING**2 > MIN_WIDTH else 1
        steps, inner = _GRADING ** np.arange(1, levels + 1), min(degree, 10)
        outer = min(degree + 2, _MAX_DEGREE)
        pieces = [(0.0, inner), *((s, inner) for s in steps[:0:-1])] if low else []
        pieces.append((_GRADING if low else 0.0, outer))
        return pieces + [(1 - s, inner) for s in steps if high]
    if rate > 0.5 and degree < _MAX_DEGREE and wanted < 1.2 * _MAX_DEGREE:
        return [(0.0, min(wanted, 2 * degree, _MAX_DEGREE))]
    half = min(degree + 2, max(12, math.ceil(0.75 * degree)))
    return [(0.0, half), (0.5, half)]


@dataclass(frozen=True)
class FourierSpace:
    """Fourier modes on a periodic axis. Where the data are not smooth and periodic, they give
    way to ``fallback``."""

    count: int
    fallback: HpSpace

    @property
    def size(self) -> int:
        return 2 * self.count + 1

    def features(self) -> Features:
        return Fourier(self.count)

    def enriched(self) -> FourierSpace:
        return replace(self, count=self.count + 3 + self.count // 3)

    def resolving(self, data: ModeVectors, tol: float) -> NestedSpace:
        fallback = self.fallback.resolving(data, tol)
        samples = max(8 * _MAX_MODES, 2 * max(part.size for part in data))
        x = torch.from_numpy((np.arange(samples) + 0.5) / samples)
        values = torch.cat([legendre.evaluate(part, x) @ c for part, c in data.items()], 1)
        power = torch.fft.rfft(values, dim=0).abs().square().sum(1).numpy()
        count = int((np.cumsum(power[::-1]) > tol**2 * power.sum()).sum())
        partition = fallback.partition
        if (
            count > min(_MAX_MODES, fallback.size)
            or partition.corners
            or partition.widths.min() < 0.02
        ):
            return fallback
        return FourierSpace(max(self.count, count), fallback)

    def projection_error(self, vectors: Tensor) -> float:
        return float(vectors[self.size :].norm())

    def refined(self, vectors: Tensor, tol: float) -> NestedSpace:
        count = self.enriched().count + self.count // 3
        nearly = self.projection_error(vectors) < 300 * tol  # elements would have to start again
        return replace(self, count=count) if count <= _MAX_MODES * (1 + nearly) else self.fallback


@dataclass(frozen=True)
class DiscontinuousSpace:
    """Piecewise polynomials that may jump, orthonormal for their law: the space of a parameter,
    or of time. Most parameters matter little, so these start small and grow only on need."""

    partition: Partition

    @staticmethod
    def first(law: Law | None, degree: int) -> DiscontinuousSpace:
        return DiscontinuousSpace(Partition.at(law.breaks if law else (), degree, law=law))

    @property
    def size(self) -> int:
        return self.partition.size

    def features(self) -> Features:
        return legendre_on(self.partition)

    def enriched(self) -> DiscontinuousSpace:
        # By two at least: an even function gains nothing from an odd degree.
        return DiscontinuousSpace(
            self.partition.with_degrees(lambda degree: degree + 2 + degree // 5)
        )

    def resolving(self, data: ModeVectors, tol: float) -> DiscontinuousSpace:
        corners = (corner for part in data for corner in part.corners)
        return DiscontinuousSpace(seeing(union(self.partition, Partition.at(corners)), data, tol))

    def projection_error(self, vectors: Tensor) -> float:
        return float(np.linalg.norm(_tails(vectors, self.partition, self.enriched().partition)[1]))

    def refined(self, vectors: Tensor, tol: float) -> DiscontinuousSpace:
        partition, pieces = self.partition, []
        blocks = vectors.split([degree + 1 for degree in self.enriched().partition.degrees])
        target = tol / math.sqrt(len(blocks))
        for (low, high), degree, block in zip(
            pairwise(partition.breaks), partition.degrees, blocks, strict=True
        ):
            tail = float(block[degree + 1 :].norm())
            if tail <= target:
                pieces.append((low, degree))
            elif degree < 6 or (partition.law and degree < 24):
                fall = min(tail / max(float(block[max(degree - 1, 0) :].norm()), tail), 0.5) ** 0.5
                more = math.ceil(math.log(target / tail) / math.log(fall))
                pieces.append((low, degree + min(more, 2 + degree // 2)))
            elif partition.law:
                pieces += [(low, 12), (float(partition.law.recurrence(low, high, 1).a[0]), 12)]
            else:
                singular = [end in (0, 1, *partition.corners) for end in (low, high)]
                cuts = _hp_refinement(block, degree, tail / target, singular, high - low)
                pieces += [(low + cut * (high - low), new) for cut, new in cuts]
        breaks, degrees = zip(*pieces, strict=True)
        return DiscontinuousSpace(
            replace(partition, breaks=(*map(float, breaks), 1.0), degrees=degrees)
        )

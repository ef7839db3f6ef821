"""Evaluation of a train at points."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from tnpde.core.tensors.train import Train, log_sum, normalized

CHUNK_BYTES = 3 * 2**22  # of one site's intermediate, which then stays in the cache
_BATCH = 2**17  # values of bases that are evaluated together
_FEW = 2**11  # values of one site's factors, below which its calls cost more than its work

Basis = Callable[[Tensor], Tensor]  # from points (N, axes of a site) to values (N, n)
Groups = Sequence[Sequence[int]]


def chunk_rows(train: Train) -> int:
    """How many points to evaluate at a time."""
    shapes = {core.shape for core in train.cores}
    widest = max(max(k * s * (min(n, r) if k == 1 else r), n) for k, r, n, s in shapes)
    return max(256, (CHUNK_BYTES if train.device.type == "cpu" else 2**28) // (8 * widest))


def _step(state: Tensor, values: Tensor, core: Tensor) -> Tensor:
    """``(N, K, r), (N, n), (K, r, n, s) -> (N, K, s)``, through the smaller intermediate."""
    terms, r, n, s = core.shape
    if terms == 1 and min(r, s) > 8 and n * s < 400:  # on such small blocks, bmm is a plain loop
        pairs = state[:, 0].T.contiguous()[:, None] * values.T.contiguous()
        return (core.reshape(r * n, s).T @ pairs.view(r * n, -1)).T[:, None]
    if terms == 1 and r > 1 and n <= 2 * r:
        return values[:, None] @ (state[:, 0] @ core.reshape(r, n * s)).view(-1, n, s)
    matrices = torch.tensordot(values, core, ([1], [2]))  # (N, K, r, s)
    if r > 8:
        return (state[:, :, None] @ matrices)[:, :, 0]
    return state * matrices[:, :, 0] if r == 1 else (state[..., None] * matrices).sum(2)


def _table(basis: Basis, points: Tensor, axes: np.ndarray) -> Tensor:
    """The values ``(sites, N, n)`` of a basis that sites share, on their axes ``(sites, m)``."""
    x = points.T[torch.from_numpy(axes.ravel())].view(*axes.shape, len(points)).mT.flatten(0, 1)
    return basis(x).unflatten(0, (len(axes), len(points)))


def _tables(
    train: Train, points: Tensor, bases: Sequence[Basis], groups: Groups
) -> Iterator[Tensor]:
    """Each site's basis at the points. Sites that share a basis are evaluated in one call."""
    step = max(1, _BATCH // (max(len(points), 1) * max(train.modes)))
    for start in range(0, len(bases), step):
        batch, tables = range(start, min(start + step, len(bases))), dict[int, Tensor]()
        sharing: dict[Basis, list[int]] = {}
        for site in batch:
            sharing.setdefault(bases[site], []).append(site)
        for basis, sites in sharing.items():
            table = _table(basis, points, np.array([groups[site] for site in sites], int))
            tables.update(zip(sites, table.unbind(), strict=True))
        yield from (tables[site] for site in batch)


class Evaluator:
    """The function with ``bases[k]`` on the axes ``groups[k]`` at site ``k`` of a train."""

    def __init__(self, train: Train, bases: Sequence[Basis], groups: Groups) -> None:
        self.train, self.bases, self.groups = train, bases, groups

    @cached_property
    def _factors(self) -> list[tuple[Basis, Tensor, np.ndarray]] | None:
        """Of a sum of products in which few factors differ: each with the axes that it is on."""
        distinct = {id(core): core for core in self.train.cores}
        products = all(core.shape[1] == core.shape[3] == 1 for core in distinct.values())
        if not products or 4 * len(distinct) >= len(self.train.cores):
            return None
        alike: dict[tuple[Basis, int], list[Sequence[int]]] = {}
        for basis, core, group in zip(self.bases, self.train.cores, self.groups, strict=True):
            alike.setdefault((basis, id(core)), []).append(group)
        return [(basis, distinct[key], np.array(axes, int)) for (basis, key), axes in alike.items()]

    def __call__(self, points: Tensor) -> Tensor:
        """The values ``(N,)``."""
        train = self.train
        if 0 < len(points) * train.terms < _FEW and self._factors:
            return self._of_products(points)
        results = []
        for chunk in points.split(chunk_rows(train)):
            state = chunk.new_ones(len(chunk), train.terms, 1)
            logs = train.log_weights.to(chunk.dtype).expand(len(chunk), -1)
            for site, values in enumerate(_tables(train, chunk, self.bases, self.groups)):
                state = _step(state, values, train.cores[site].to(chunk.dtype))
                if site % 4 == 3:
                    state, log = normalized(state, keep=2)
                    logs = logs + log
            mantissa, log = log_sum(state[:, :, 0], logs)
            results.append(mantissa * log.exp())
        return torch.cat(results)

    def _of_products(self, points: Tensor) -> Tensor:
        """Factors commute, so all the sites with the same basis and core go together."""
        signs, logs = points.new_ones(()), self.train.log_weights.to(points.dtype)
        for basis, core, axes in self._factors or ():
            core = core.flatten(1).to(points.dtype)
            step = max(1, 4 * _BATCH // (len(points) * core.shape[1]))
            for start in range(0, len(axes), step):
                factors = _table(basis, points, axes[start : start + step]) @ core.T
                sizes = factors.detach().abs().clamp_(min=torch.finfo(factors.dtype).tiny ** 0.5)
                signs, logs = signs * (factors / sizes).prod(0), logs + sizes.log().sum(0)
        mantissa, log = log_sum(signs, logs)
        return mantissa * log.exp()


def evaluate(train: Train, points: Tensor, bases: Sequence[Basis], groups: Groups) -> Tensor:
    return Evaluator(train, bases, groups)(points)


def on_fibres(train: Train, columns: Sequence[Tensor], bases: Sequence[Basis]) -> Tensor | None:
    """Values at coordinates that broadcast as the fibres of a cross do: in one shape up to a site,
    and in one after it. Each side is contracted once. None for any other layout."""
    runs = [len(list(run)) for _, run in groupby(column.shape for column in columns)]
    if train.terms > 1 or not (len(runs) == 2 or runs[1:-1] == [1]):
        return None

    def side(sites: Sequence[int], cores: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        points = torch.stack([columns[site].flatten() for site in sites], 1)
        state, logs = points.new_ones(len(points), 1, 1), points.new_zeros(len(points), 1)
        own = [bases[site] for site in sites], [(k,) for k in range(len(sites))]
        for k, values in enumerate(_tables(train, points, *own)):
            state = _step(state, values, cores[sites[k]])
            if k % 4 == 3:
                state, log = normalized(state, keep=2)
                logs = logs + log
        shape = columns[sites[0]].shape
        return state.reshape(*shape, -1), logs.reshape(shape)

    last = range(len(columns) - 1, len(columns) - 1 - runs[-1], -1)
    left, before = side(range(runs[0]), train.cores)
    right, after = side(last, [core.transpose(1, 3) for core in train.cores])
    if len(runs) == 3:
        x, core = columns[runs[0]], train.cores[runs[0]][0]
        matrices = torch.tensordot(bases[runs[0]](x.reshape(-1, 1)), core, ([1], [1]))
        left = torch.einsum("...r,...rs->...s", left, matrices.unflatten(0, x.shape))
    return torch.einsum("...r,...r->...", left, right) * (before + after + train.log_weights).exp()

"""Equations of fourth order, with their auxiliary components eliminated.

Where ``w = Δu`` has other essential conditions than ``u``, as for a clamped plate, the two rows
make a saddle point whose projections on the bonds are unstable. But the bases are orthonormal, so
the row of ``w`` gives it outright, and the Schur complement is a product of two operator trains.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from tnpde.core.linalg.pencil import Pencil
from tnpde.core.tensors.mpo import MPO, Block, SparseCore, applied
from tnpde.core.tensors.rounding import rounded
from tnpde.core.tensors.train import Train
from tnpde.solver.discretisation.trains import assembly
from tnpde.solver.discretisation.trains.coefficients import ONE
from tnpde.solver.discretisation.trains.form import Term
from tnpde.solver.discretisation.trains.grids import Grid
from tnpde.solver.discretisation.trains.levels import Level
from tnpde.solver.discretisation.trains.operators import Operator
from tnpde.solver.discretisation.trains.scaling import Averages
from tnpde.solver.problems.jets import jet, jets_in
from tnpde.solver.problems.residual import INSIDE


def condensable(level: Level) -> dict[int, float]:
    """The auxiliary components, with their weights in their own rows, if all can be eliminated and
    some should be."""
    form = level.form
    auxiliary = {c for c, part in enumerate(form.residual.components) if part.auxiliary}
    nonlinear = {j.component for term in form.nonlinear for j in jets_in(term.law)}
    own = [t for t in form.linear if t.row in auxiliary and t.law.component in auxiliary]
    plain = all(t[1:] == (ONE, jet(t.row), t.row, (), INSIDE, False) for t in own)
    if len(level.alike) == 1 or auxiliary & nonlinear or not plain or len(own) != len(auxiliary):
        return {}
    return {term.row: term.weight for term in own}


class Condensed(Operator):
    """The eliminated components stay in the state, as zeros."""

    def __init__(
        self, level: Level, grids: Sequence[Grid], terms: Sequence[Term], scales: np.ndarray
    ) -> None:
        form, masses = level.form, condensable(level)
        self.grids, self.scales, self.space = grids, scales, form.box.space
        self.terms, self.rows, self.least, self.heads = list(terms), np.eye(form.count), 1.0, 0
        uses = [
            term.scaled(-1 / masses[term.law.component])
            for term in terms
            if term.row not in masses and term.law.component in masses
        ]
        stiffnesses = [self._fourth_order(level, uses, axis) for axis in range(level.dim)]
        lowest = [float(pencil.values.min()) for pencil in stiffnesses]
        size = np.sqrt(lowest).sum() ** 2 or 1.0
        self.pencils = [
            Pencil((p.stiffness - torch.diag(0 * p.values + low)) / size, rough=True)
            for p, low in zip(stiffnesses, lowest, strict=True)
        ]
        self.pencils.append(Pencil(torch.diag(level.like.new_ones(form.count))))
        kept = [Term(1.0, ONE, jet(c), c) for c in range(form.count) if c not in masses]
        self._elimination = self._plain([term.scaled(1 / size) for term in (*kept, *uses)])
        self._zeros = [Term(1.0, ONE, jet(c), c) for c in masses]

    def _fourth_order(self, level: Level, uses: Sequence[Term], axis: int) -> Pencil:
        """The square of the mean second derivative along one axis."""
        grid, averages = level.grids[axis], Averages(self.grids)
        total = grid.weights.new_zeros(grid.free, grid.free)
        for term in (term for term in uses if term.test == term.law.axes == (axis,)):
            kinds = grid.kinds[term.row], grid.kinds[term.law.component]
            test, trial = (grid.tables[kind][1, :, : grid.free] for kind in kinds)
            second = test.T @ (grid.weights[:, None] * trial)
            total += abs(term.weight * averages(term).mean) * second @ second.T
        unused = total.diagonal() == 0
        return Pencil(total + torch.diag(unused * total.diagonal().median()))

    def _plain(self, terms: Sequence[Term], padded: bool = False) -> MPO:
        return assembly.operator(terms, self.grids, self.space, self.rows, self.scales, padded)

    def assembled(self, terms: Sequence[Term], padded: bool = False) -> MPO:
        """With ``padded``, it is the operator itself, and has a row for each zero."""
        like, cores = self.grids[0].weights, []
        sizes = [*((grid.size, grid.free) for grid in self.grids), (len(self.rows),) * 2]
        parts = self._elimination, self._plain(terms), self._plain(self._zeros * padded, padded)
        for k, ((size, free), *sparse) in enumerate(zip(sizes, *parts, strict=True)):
            first, second, added = (core.dense(torch.diag(like.new_ones(size))) for core in sparse)
            product = torch.einsum("aijb,cjkd->acikbd", first[:, :, :free], second[:, :free])
            product = product.flatten(4).flatten(0, 1)
            r, s = len(product) * (k > 0), product.shape[3] * (k < len(self.grids))
            left, right = r + len(added), s + added.shape[3]
            blocks = (
                Block(slice(0, len(product)), slice(0, product.shape[3]), 1.0, product),
                Block(slice(r, left), slice(s, right), 1.0, added),
            )
            cores.append(SparseCore(left, right, blocks))
        return cores

    def loads(self, terms: Sequence[Term]) -> list[Train]:
        return [rounded(applied(self._elimination, load)) for load in super().loads(terms)]

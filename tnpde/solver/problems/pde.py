"""``PDE``: an operator on a box, with its boundary conditions."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import sympy as sp
from torch import Tensor

from tnpde.core.functions.fields import Expression, Field, as_field
from tnpde.core.spaces.box import Box
from tnpde.solver.problems.conditions import Boundary, Dirichlet
from tnpde.solver.problems.ellipticity import check_diffusion
from tnpde.solver.problems.terms import Part, parts_of

_ZERO = Dirichlet(0)


class PDE:
    """The left side of ``-div(A grad u) + b·grad u + c u = g``.

    Parameters
    ----------
    domain : Box
    diffusion
        ``A``: a field, a list of fields (the diagonal), or a nested list (a symmetric matrix).
        It must be positive definite.
    advection
        ``b``: a list of fields, one for each axis.
    reaction
        ``c``: a field, of any sign.
    bc
        One condition for all faces, or a list with one entry for each axis: a condition or a
        ``(low, high)`` pair.

    A field is a number, a SymPy expression in ``domain.x``, a callable from an ``(n, d)`` tensor
    to ``(n,)`` values, or a ``Function``.
    """

    def __init__(
        self,
        domain: Box,
        diffusion: Any = 1,
        advection: Any = None,
        reaction: Any = 0,
        bc: Any = _ZERO,
    ) -> None:
        _check_domain(domain)
        parts = [*_diffusion(diffusion, domain), Part(as_field(reaction, domain, "reaction"))]
        if advection is not None:
            for axis, entry in enumerate(_entries(advection, domain, "advection")):
                parts.append(Part(as_field(entry, domain, f"advection[{axis}]"), trial=axis))
        self._set(domain, parts, bc, sign=1.0)

    @classmethod
    def from_terms(cls, domain: Box, terms: Iterable[Any], bc: Any = _ZERO) -> PDE:
        """The elliptic operator that is the sum of ``terms``.

        Each is a ``Term``, or a pair ``(coefficient, {axis: order})``. The second derivatives
        may have either sign, so ``Δu = g`` can be written as it stands. In Neumann and Robin
        conditions, ``A`` is their positive definite matrix.
        """
        _check_domain(domain)
        parts = [p for k, term in enumerate(terms) for p in parts_of(term, domain, f"terms[{k}]")]
        first = [part for part in parts if part.trial == part.test == 0]
        centre = [
            part.scale * part.field.sample(np.full((1, len(part.field.axes)), 0.5))
            for part in first
        ]
        sign = -1.0 if np.sum(centre) < 0 else 1.0
        pde = cls.__new__(cls)
        pde._set(domain, [part._replace(scale=sign * part.scale) for part in parts], bc, sign)
        return pde

    def _set(self, domain: Box, parts: list[Part], bc: Any, sign: float) -> None:
        """The parts are those of ``sign`` times the user's operator."""
        self.domain, self.sign, self.bc = domain, sign, bc
        self.parts = tuple(part for part in parts if not part.field.is_zero)
        self.boundary = Boundary(bc, domain)
        given = (*self.boundary.values, *self.boundary.fluxes, *self.boundary.transfers)
        for field in (*(part.field for part in self.parts), *(entry.field for entry in given)):
            if isinstance(field, Expression):
                field.check_symbols()
        check_diffusion(self.parts, domain)

    def __repr__(self) -> str:
        left = "-div(A grad u)"
        left += " + b·grad u" * any(p.trial is not None and p.test is None for p in self.parts)
        left += " + c u" * any(part.trial is None for part in self.parts)
        return f"PDE({left} = {'-' * (self.sign < 0)}g on {self.domain})"


def _check_domain(domain: Any) -> None:
    if not isinstance(domain, Box):
        raise TypeError(f"domain must be a Box, not {domain!r:.60}.")


def _is_list(value: Any) -> bool:
    arrays = isinstance(value, np.ndarray | Tensor) and value.ndim > 0
    return arrays or isinstance(value, list | tuple | sp.MatrixBase)


def _entries(value: Any, box: Box, name: str) -> list[Any]:
    if not _is_list(value):
        raise TypeError(f"{name} must be a list with one field for each axis, not {value!r:.60}.")
    if isinstance(value, sp.MatrixBase):
        value = list(value) if 1 in value.shape else value.tolist()
    if len(value) != box.dim:
        raise ValueError(f"{name} has {len(value)} entries, but the box has {box.dim} axes.")
    return list(value)


def _diffusion(value: Any, box: Box) -> Iterator[Part]:
    if not _is_list(value):
        field = as_field(value, box, "diffusion")
        yield from (Part(field, 1.0, axis, axis) for axis in range(box.dim))
        return
    rows = _entries(value, box, "diffusion")
    if not any(map(_is_list, rows)):
        for axis, entry in enumerate(rows):
            yield Part(as_field(entry, box, f"diffusion[{axis}]"), 1.0, axis, axis)
        return
    rows = [_entries(row, box, f"diffusion[{axis}]") for axis, row in enumerate(rows)]
    for i, row in enumerate(rows):
        yield Part(as_field(row[i], box, f"diffusion[{i}][{i}]"), 1.0, i, i)
        for j in range(i):
            if all(isinstance(e, int | float) and e == 0 for e in (row[j], rows[j][i])):
                continue  # a banded matrix in high dimension is mostly these
            lower = as_field(row[j], box, f"diffusion[{i}][{j}]")
            _check_equal(lower, as_field(rows[j][i], box, f"diffusion[{j}][{i}]"))
            yield from (Part(lower, 1.0, i, j), Part(lower, 1.0, j, i))


def _check_equal(a: Field, b: Field) -> None:
    if a.key == b.key:
        return
    points = np.random.default_rng(0).random((64, a.box.dim))
    first, second = (field.sample(points[:, list(field.axes)]) for field in (a, b))
    worst = abs(first - second).argmax()
    if abs(first - second)[worst] > 1e-12 * abs(first).max() + 1e-300:
        raise ValueError(
            f"diffusion must be symmetric, but {a.name} is {first[worst]:.6g} where {b.name} is "
            f"{second[worst]:.6g}."
        )

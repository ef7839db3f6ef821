"""``PDE``: an operator on a domain, with its boundary conditions."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from copy import copy
from typing import Any

import numpy as np
import sympy as sp
from torch import Tensor

from tnpde.core.fields.field import BlackBox, Field, Values, as_field
from tnpde.core.functions.separated import Separated
from tnpde.core.spaces.box import Box
from tnpde.core.spaces.fem.mesh import Mesh
from tnpde.core.spaces.parameters import Parameters
from tnpde.solver.problems.conditions import Boundary, Dirichlet
from tnpde.solver.problems.ellipticity import check_diffusion
from tnpde.solver.problems.nonlinearity import Nonlinearity
from tnpde.solver.problems.terms import Part, parts_of

_ZERO = Dirichlet(0)


class PDE:
    """The left side of ``-div(A grad u) + b·grad u + c u + N(u) = g``.

    Parameters
    ----------
    domain : Box or Mesh
    diffusion
        ``A``: a field, a list of fields (the diagonal), or a nested list (a symmetric matrix).
        It must be positive definite.
    advection
        ``b``: a list of fields, one for each axis.
    reaction
        ``c``: a field, of any sign.
    bc
        One condition for all faces, or a list with one entry for each axis: a condition or a
        ``(low, high)`` pair. On a mesh, one condition or a dict by boundary name; what it leaves
        out is insulated.
    nonlinearity
        ``N``: a function of one SymPy symbol, such as ``lambda u: u**3 - u``.
    parameters : Parameters, optional

    A field is a number, a SymPy expression in ``domain.x``, the parameters' symbols and ``t``, a
    callable from an ``(n, d)`` tensor to ``(n,)`` values, or a ``Function``. Other symbols are
    bound by a verb's ``values``.

    Attributes
    ----------
    box : Box
        All the axes: those of the domain, the parameters, and in a step of time that too.
    initial : Separated or None
        In a step of time, the solution at its start.
    steady : bool
        Whether the operator is to be inverted, as opposed to followed in time or diagonalised.
    """

    initial: Separated | None = None
    steady = True

    def __init__(
        self,
        domain: Box | Mesh,
        diffusion: Any = 1,
        advection: Any = None,
        reaction: Any = 0,
        bc: Any = _ZERO,
        nonlinearity: Callable[[sp.Symbol], Any] | None = None,
        parameters: Parameters | None = None,
    ) -> None:
        box = _joined(domain, parameters)
        parts = [*_diffusion(diffusion, box), Part(as_field(reaction, box, "reaction"))]
        if advection is not None:
            for axis, entry in enumerate(_entries(advection, box, "advection")):
                parts.append(Part(as_field(entry, box, f"advection[{axis}]"), trial=axis))
        self._set(domain, box, parts, bc, nonlinearity, parameters, oriented=True)

    @classmethod
    def from_terms(
        cls,
        domain: Box | Mesh,
        terms: Iterable[Any],
        bc: Any = _ZERO,
        nonlinearity: Callable[[sp.Symbol], Any] | None = None,
        parameters: Parameters | None = None,
    ) -> PDE:
        """The elliptic operator that is the sum of ``terms``.

        Each is a ``Term``, or a pair ``(coefficient, {axis: order})``. The second derivatives
        may have either sign, so ``Δu = g`` can be written as it stands. In Neumann and Robin
        conditions, ``A`` is their positive definite matrix.
        """
        box, pde = _joined(domain, parameters), cls.__new__(cls)
        parts = [p for k, term in enumerate(terms) for p in parts_of(term, box, f"terms[{k}]")]
        pde._set(domain, box, parts, bc, nonlinearity, parameters, oriented=False)
        return pde

    def _set(
        self,
        domain: Box | Mesh,
        box: Box,
        parts: list[Part],
        bc: Any,
        nonlinearity: Any,
        parameters: Parameters | None,
        oriented: bool,
    ) -> None:
        self.domain, self.box, self.parameters = domain, box, parameters
        self.parts = tuple(part for part in parts if not part.field.is_zero)
        self.boundary = Boundary(bc, domain, box)
        self.nonlinearity = Nonlinearity.of(nonlinearity, box)
        self.sign, self.oriented, self.checked = 1.0, oriented, False
        names = set(map(str, box.x))
        for field in self.fields:
            if names & set(map(str, field.free_symbols)):  # no verb's values are meant by that
                field.check_symbols()
        diffusion = [part.field for part in self.parts if part.test is not None]
        if not any(field.free_symbols for field in diffusion):
            # A callable may read a column of time, which only a verb can give it.
            timed = (IndexError, RuntimeError) * any(isinstance(f, BlackBox) for f in diffusion)
            with suppress(*timed):
                self._check()

    def _check(self) -> None:
        """Make the parts those of ``sign`` times the user's operator, with positive diffusion."""
        if not self.oriented:
            first = (part for part in self.parts if part.trial == part.test == 0)
            centre = (p.scale * p.field.sample(np.full((1, len(p.field.axes)), 0.5)) for p in first)
            self.sign, self.oriented = -1.0 if sum(centre) < 0 else 1.0, True
            self.parts = tuple(part._replace(scale=self.sign * part.scale) for part in self.parts)
        check_diffusion(
            self.parts, self.box, self.domain if isinstance(self.domain, Mesh) else None
        )
        self.checked = True

    @property
    def fields(self) -> list[Field]:
        return [*(part.field for part in self.parts), *self.boundary.fields]

    def altered(self, **attributes: Any) -> PDE:
        pde = copy(self)
        vars(pde).update(attributes)
        return pde

    def mapped(self, change: Callable[[Field], Field]) -> PDE:
        """The same form with other fields, unchecked."""
        pde, known = copy(self), {id(field): field for field in self.fields}
        known = {key: change(field) for key, field in known.items()}
        parts = (part._replace(field=known[id(part.field)]) for part in self.parts)
        pde.parts = tuple(part for part in parts if not part.field.is_zero)
        pde.boundary = self.boundary.mapped(lambda field: known[id(field)])
        return pde

    def substituted(self, values: Values) -> PDE:
        """With numbers for some of its stray symbols, unchecked."""
        nonlinearity = self.nonlinearity and self.nonlinearity.substituted(values)
        return self.mapped(lambda f: f.bound(self.box, values)).altered(nonlinearity=nonlinearity)

    def bound(self, values: Values, box: Box | None = None) -> PDE:
        """The PDE with numbers for its stray symbols, and perhaps on a box with time: checked,
        and ready to solve."""
        box = box or self.box
        pde = self.mapped(lambda field: field.bound(box, values))
        pde.box, pde.nonlinearity = box, self.nonlinearity and self.nonlinearity.bound(box, values)
        for field in pde.fields:
            field.check_symbols()
        if not self.checked:
            pde._check()
        return pde

    def __repr__(self) -> str:
        left = "-div(A grad u)"
        left += " + b·grad u" * any(p.trial is not None and p.test is None for p in self.parts)
        left += " + c u" * any(part.trial is None for part in self.parts)
        left += " + N(u)" * bool(self.nonlinearity)
        where = self.box if isinstance(self.domain, Box) else self.domain
        more = f" × {self.parameters}" * (self.parameters is not None and where is self.domain)
        return f"PDE({left} = {'-' * (self.sign < 0)}g on {where}{more})"


def _joined(domain: Any, parameters: Any) -> Box:
    if not isinstance(domain, Box | Mesh) or isinstance(domain, Parameters):
        raise TypeError(f"domain must be a Box or a Mesh, not {domain!r:.60}.")
    if not isinstance(parameters, Parameters | None):
        raise TypeError(f"parameters must be tn.Parameters([...]), not {parameters!r:.60}.")
    box = domain.box if isinstance(domain, Mesh) else domain
    return box if parameters is None else Box.of([*box.axes, *parameters.axes])


def _is_list(value: Any) -> bool:
    arrays = isinstance(value, np.ndarray | Tensor) and value.ndim > 0
    return arrays or isinstance(value, list | tuple | sp.MatrixBase)


def _entries(value: Any, box: Box, name: str) -> list[Any]:
    if not _is_list(value):
        raise TypeError(f"{name} must be a list with one field for each axis, not {value!r:.60}.")
    if isinstance(value, sp.MatrixBase):
        value = list(value) if 1 in value.shape else value.tolist()
    if len(value) != len(box.space):
        raise ValueError(f"{name} has {len(value)} entries, but the box has {len(box.space)} axes.")
    return list(value)


def _diffusion(value: Any, box: Box) -> Iterator[Part]:
    if not _is_list(value):
        field = as_field(value, box, "diffusion")
        yield from (Part(field, 1.0, axis, axis) for axis in box.space)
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
    rng = np.random.default_rng(0)
    values = {
        symbol: rng.uniform(0.5, 1) for symbol in sorted(a.free_symbols | b.free_symbols, key=str)
    }
    a, b, points = a.bound(a.box, values), b.bound(a.box, values), a.box.draw(64, rng)
    first, second = (field.sample(points[:, list(field.axes)]) for field in (a, b))
    worst = abs(first - second).argmax()
    if abs(first - second)[worst] > 1e-12 * abs(first).max() + 1e-300:
        raise ValueError(
            f"diffusion must be symmetric, but {a.name} is {first[worst]:.6g} where {b.name} is "
            f"{second[worst]:.6g}."
        )

"""A weak form on one tensor product space: its matrices, its loads and its boundary values."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache, cached_property, lru_cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from tnpde.core.functions.function import Function
from tnpde.core.functions.grouping import Site, grouped
from tnpde.core.functions.separated import Separated
from tnpde.core.limits import MAX_OPERATOR_BYTES, AccuracyError
from tnpde.core.linalg.pencil import Pencil, ShiftedPencil
from tnpde.core.spaces import legendre
from tnpde.core.spaces.basis import Basis
from tnpde.core.spaces.box import Face, Groups
from tnpde.core.tensors.mpo import SparseCore
from tnpde.core.tensors.plans import shared
from tnpde.core.tensors.rounding import rounded, rounded_sum
from tnpde.core.tensors.train import Train, on_mode, telescoped
from tnpde.solver.discretisation.tensor.assembly import Label, assemble, pattern, site_matrix
from tnpde.solver.discretisation.tensor.banded import BandedSystem
from tnpde.solver.discretisation.tensor.dissipation import Dissipation
from tnpde.solver.discretisation.tensor.spectrum import Spectrum
from tnpde.solver.problems.splitting import AxisForm, split, undershoot
from tnpde.solver.problems.traces import Trace
from tnpde.solver.problems.weak_form import MEAN, Factor, WeakForm, WeakTerm

Around = tuple[list[Tensor], list[Tensor]]  # a function's cores before a face, and after it

_STEEP, _FITTED_DIM = 30.0, 12  # the contrast, and the axes, for which geometric means pay


class Layout:
    """What a weak form's systems on the same groups of axes have in common."""

    def __init__(self, form: WeakForm, groups: Groups) -> None:
        self.form, self.groups = form, groups
        self.axes = split(form)

    @cached_property
    def fitted_axes(self) -> list[AxisForm] | None:
        """One-axis operators that precondition a steep diffusion better than ``axes`` do."""
        form = self.form
        steep = form.contrast > _STEEP and not (form.separable or form.box.random)
        return split(form, geometric=True) if steep and form.box.dim <= _FITTED_DIM else None

    @cached_property
    def undershoot(self) -> float:
        return undershoot(self.form, self.axes)

    @cached_property
    def dissipation(self) -> Dissipation:
        return Dissipation(self.form, self.axes)

    @cached_property
    def anchor(self) -> float:
        """The eigenvalue that a null space of constants is given: about the next one."""
        sizes = (
            sum(w * (c.mean() if c else 1) for w, c, (factor,) in axis.terms if factor.test)
            for axis in set(self.axes[: len(self.form.box.space)])
        )
        return math.pi**2 * min(sizes)

    @cached_property
    def pattern(self) -> list[SparseCore]:
        terms = list(self.form.terms)
        if self.form.constant_null_space:
            means = tuple(Factor(axis, side=MEAN) for axis in self.form.box.space)
            terms.append(WeakTerm(self.anchor, None, means))
        return pattern(terms, self.groups)


class Load(NamedTuple):
    """The right side on the free functions is ``volume - operator @ lift``."""

    volume: list[Train]
    lift: Train | None


class System:
    """The Galerkin equations of a layout in the given bases, one for each group. ``banded()`` gives
    the same equations as a sparse matrix, if that is the quicker to solve."""

    def __init__(
        self,
        layout: Layout,
        bases: Sequence[Basis],
        banded: Callable[[], BandedSystem | None] = lambda: None,
    ) -> None:
        self.banded = cache(banded)
        self.layout, self.form, self.groups = layout, layout.form, layout.groups
        self.bases = tuple(bases)
        self.free = tuple(basis.free for basis in bases)
        self.like = bases[0].matrix

    @cached_property
    def operator(self) -> list[SparseCore]:
        """The whole operator. A null space of constants gets the eigenvalue ``anchor``."""
        return assemble(self.layout.pattern, self.bases, self.bases, self.like)

    @cached_property
    def pencils(self) -> list[Pencil]:
        """The separable part of the operator on each site's free functions."""
        return self._pencils(self.layout.axes)

    @cached_property
    def preconditioner(self) -> list[Pencil]:
        """The pencils whose Kronecker sum is nearest to the operator in ratio."""
        axes = self.layout.fitted_axes
        pencils = self.pencils if axes is None else self._pencils(axes)
        lowest, spacing = self.spectrum.lowest, self.spectrum.spacing
        if lowest < 0 and not self.form.separable and self.layout.undershoot > -0.7 * lowest:
            # The negative eigenvalues are the splitting's own, and would only be false resonances.
            rise = (spacing / 3 - lowest) / len(pencils)
            pencils = shared(lambda pencil: pencil.raised(0 * pencil.values + rise), pencils)
        return self.layout.dissipation.added_to(pencils, self.groups)

    def _pencils(self, axes: Sequence[AxisForm]) -> list[Pencil]:
        forms: dict[tuple[AxisForm, ...], tuple[AxisForm, ...]] = {}
        keys = (tuple(axes[axis] for axis in group) for group in self.groups)
        sites = [forms.setdefault(key, key) for key in keys]
        _check_memory(set(zip(sites, self.bases, strict=True)))
        return shared(site_pencil, sites, self.bases)

    @cached_property
    def spectrum(self) -> Spectrum:
        return Spectrum(self.form, self.layout.axes, self.pencils)

    @cached_property
    def means(self) -> list[Tensor]:
        """For each site of one axis, the row ``(1, size)`` that takes the mean of a function."""
        return shared(
            lambda b: legendre.mean(b.partitions[0]).to(self.like) @ b.coefficients, self.bases
        )

    def function(self, train: Train) -> Function:
        """The function with these coefficients, of the free functions or of all."""
        return Function(self.form.box, self.bases, self.padded(train), self.groups)

    def padded(self, train: Train) -> Train:
        def pad(core: Tensor, basis: Basis) -> Tensor:
            missing = basis.size - core.shape[2]
            return torch.nn.functional.pad(core, (0, 0, 0, missing)) if missing else core

        return Train(tuple(shared(pad, train.cores, self.bases)), train.log_weights)

    def free_part(self, train: Train) -> Train:
        cores = shared(lambda core, basis: core[:, :, : basis.free], train.cores, self.bases)
        return Train(tuple(cores), train.log_weights)

    def _sites(self, function: Separated) -> tuple[list[Site], Tensor]:
        return grouped(function.to(self.like.device), self.groups)

    def projected(self, function: Separated) -> Train:
        """The L2 projection of a function onto all the basis functions."""
        sites, log_weights = self._sites(function)
        return Train(tuple(shared(_projected, sites, self.bases)), log_weights)

    def volume(self, source: Separated) -> list[Train]:
        """The loads of the fluxes, and of a source that has the operator's sign."""
        return ([] if source.is_zero else [self.free_part(self.projected(source))]) + self._fluxes

    def load(self, source: Separated) -> Load:
        return Load(self.volume(source), self._lift)

    def guess(self, function: Separated) -> Train:
        """The coefficients of the free functions, for a function near the solution."""
        sites, log_weights = self._sites(function)
        return self.free_part(Train(tuple(self._interior(self._layers, sites)[0]), log_weights))

    def _extensions(self, width: float) -> list[dict[Face, Tensor]]:
        return shared(lambda basis: basis.extensions(width), self.bases)

    @cached_property
    def _layers(self) -> list[dict[Face, Tensor]]:
        # Layers this thin leave the rest of the solution about as large as the whole of it. With
        # wide ones the two could differ by a factor that is exponential in the dimension.
        return self._extensions(1 / (4 * len(self.form.box.space)))

    def _interior(self, extensions: list[dict[Face, Tensor]], sites: Sequence[Site]) -> Around:
        """Each site less its boundary layers, and with them: an interpolant at the fixed faces."""

        def both(site: Site, basis: Basis, on_face: dict[Face, Tensor]) -> tuple[Tensor, Tensor]:
            inside = _projected(site, basis)
            layers = _on_faces(site, basis, on_face, inside)
            inside = inside - layers
            inside[:, :, basis.free :] = 0
            return inside, inside + layers

        inside, whole = zip(*shared(both, sites, self.bases, extensions), strict=True)
        return list(inside), list(whole)

    def _over_faces(
        self,
        trace: Trace,
        matrix: Callable[[int, Face], Tensor],
        around: Callable[[Sequence[Site]], Around],
    ) -> Train:
        """``Σ_faces before ⊗ (matrix @ trace) ⊗ after``, at twice the ranks of the data."""
        sites, log_weights = self._sites(trace.function)
        before, after = around(sites)
        at = self.on_faces(trace, matrix, before)
        return rounded(Train(tuple(telescoped(before, at, after)), log_weights))

    def on_faces(
        self, trace: Trace, matrix: Callable[[int, Face], Tensor], like: Sequence[Tensor]
    ) -> list[Tensor]:
        """For each site, the core ``Σ_faces matrix @ trace``."""
        sites, faces, cores = self._sites(trace.function)[0], set(trace.faces), []
        for k, group in enumerate(self.groups):
            group_faces = (
                Face(j, s) for j, axis in enumerate(group) for s in (0, 1) if (axis, s) in faces
            )
            matrices = {face: matrix(k, face) for face in group_faces}
            cores.append(_on_faces(sites[k], self.bases[k], matrices, like[k]))
        return cores

    def _interpolant(self, extensions: list[dict[Face, Tensor]]) -> Train:
        around, traces = partial(self._interior, extensions), self.form.values
        parts = [self._over_faces(t, lambda k, f: extensions[k][f], around) for t in traces]
        return _summed(parts, traces)

    @cached_property
    def thin_lift(self) -> Train:
        """The transfinite interpolant of the Dirichlet data with the thinnest layers, which has no
        free part. Where two faces disagree along an edge, the jump is as sharp as can be."""
        return self._interpolant(self._extensions(0.0))

    @cached_property
    def _lift(self) -> Train | None:
        """That, with the free part of a smooth interpolant, which keeps the load moderate."""
        if not self.form.values:
            return None
        smooth = self.padded(self.free_part(self._interpolant(self._layers)))
        return _summed([self.thin_lift, smooth], self.form.values)

    @cached_property
    def _fluxes(self) -> list[Train]:
        return self.flux_loads(self.form.fluxes)

    def flux_loads(self, traces: list[Trace]) -> list[Train]:
        def functional(k: int, face: Face) -> Tensor:
            return self.bases[k].trace(face).T / self.form.box.lengths[self.groups[k][face.axis]]

        def around(sites: Sequence[Site]) -> Around:
            cores = shared(_projected, sites, self.bases)
            return cores, cores

        parts = [self._over_faces(trace, functional, around) for trace in traces]
        return [self.free_part(_summed(parts, traces))] if parts else []


def _summed(parts: list[Train], traces: list[Trace]) -> Train:
    """The sum of the faces' parts, whose ranks only collapse above the errors of their data."""
    return rounded_sum(parts, max(1e-14, min(trace.function.error for trace in traces) / 2))


def _projected(site: Site, basis: Basis) -> Tensor:
    return on_mode(basis.coefficients.flatten(0, -2).T, site.coefficients(basis.partitions))


def _on_faces(site: Site, basis: Basis, matrices: dict[Face, Tensor], like: Tensor) -> Tensor:
    """The sum of a matrix applied to each of a site's traces."""
    total = torch.zeros_like(like)
    for face, matrix in matrices.items():
        total += on_mode(matrix, site.coefficients(basis.partitions, face))
    return total


def _check_memory(sites: set[tuple[tuple[AxisForm, ...], Basis]]) -> None:
    """An operator with a varying coefficient keeps its own matrix and eigenvectors."""
    sizes = [
        16 * basis.free**2
        for forms, basis in sites
        if any(term.coefficient is not None for form in forms for term in form.terms)
    ]
    if sum(sizes) > MAX_OPERATOR_BYTES:
        raise AccuracyError(
            f"The matrices of {len(sizes):,} axes with different varying coefficients need "
            f"{sum(sizes) / 2**30:.3g} GiB, past the memory limit of "
            f"{MAX_OPERATOR_BYTES / 2**30:g} GiB. Loosen tol, or give more axes the same operator."
        )


@lru_cache(maxsize=32)
def _plain_matrix(factors: tuple[Factor, ...], basis: Basis) -> Tensor:
    """The matrix of a constant coefficient, which all axes with this basis share."""
    return site_matrix(Label(None, factors), basis, basis, basis.matrix)[0, :, :, 0]


@lru_cache(maxsize=16)
def _laplacian(basis: Basis) -> Pencil:
    return Pencil(_plain_matrix((Factor(0, 1, 1),), basis)[: basis.free, : basis.free])


def _matrix(terms: Sequence[WeakTerm], basis: Basis) -> Tensor:
    total = basis.matrix.new_zeros(basis.size, basis.size)
    for weight, _, factors in (term for term in terms if term.coefficient is None):
        total.add_(_plain_matrix(factors, basis), alpha=weight)
    if varying := [term for term in terms if term.coefficient is not None]:
        whole = pattern(varying, (tuple(range(basis.dim)),))
        for block in assemble(whole, [basis], [basis], basis.matrix)[0].blocks:
            total.add_(block.entry[0, :, :, 0], alpha=block.weight)
    return total


def site_operator(form: AxisForm, basis: Basis) -> Tensor:
    """The matrix of one axis's operator, on all the functions of its basis."""
    return _matrix(form.terms, basis)


def site_pencil(forms: Sequence[AxisForm], basis: Basis) -> Pencil:
    """The one-axis operators of a group, on the free functions of its basis."""

    def matrix(terms: list[WeakTerm]) -> Tensor:
        return _matrix(terms, basis)[: basis.free, : basis.free]

    terms = [term.moved(axis) for axis, form in enumerate(forms) for term in form.terms]
    weight = forms[0].weight if len(forms) == 1 else None
    orders = [term.factors[0][1:] if term.coefficient is None else None for term in terms]
    second, zeroth = (1, 1, None), (0, 0, None)
    if basis.dim == 1 and weight is None and second in orders and set(orders) <= {second, zeroth}:
        sums = (
            sum(t.weight for t, o in zip(terms, orders, strict=True) if o == order)
            for order in (second, zeroth)
        )
        return ShiftedPencil(_laplacian(basis), *sums)
    if weight is None:
        return Pencil(matrix(terms))
    if torch.linalg.cholesky_ex(mass := matrix([weight])).info:
        raise AccuracyError(
            "Where the diffusion is least, or in the far tail of a law, it drowns in the error of "
            "its approximation: it varies over too many orders of magnitude, or too quickly for "
            "so wide a law. Narrow it, or truncate the law."
        )
    return Pencil(matrix(terms), mass)

"""The meshes of a problem's axes: where they start, and the systems on them."""

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from copy import copy
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from tnpde.core.functions.function import Function
from tnpde.core.functions.separated import Separated
from tnpde.core.limits import MAX_FEATURES, AccuracyError
from tnpde.core.spaces.basis import Basis, Constraints, Plain
from tnpde.core.spaces.features import Combination, Features
from tnpde.core.spaces.partition import Partition
from tnpde.core.spaces.resolve import resolve
from tnpde.core.tensors.plans import shared
from tnpde.core.tensors.profiles import profiles
from tnpde.core.tensors.rounding import rounded, triangle
from tnpde.solver.galerkin.levels import Levels, Tuning
from tnpde.solver.galerkin.meshes import Elements, Mesh, Modes, Pieces
from tnpde.solver.galerkin.system import Layout, System
from tnpde.solver.problems.splitting import AxisForm
from tnpde.solver.problems.weak_form import WeakForm

_SHARED_SIZE = 400  # past this, axes with one operator but different data get their own meshes
_MANY, _STAND_INS = 24, 6  # different axes, and those that stand for them in a rehearsal


class Hierarchy:
    """Axes with the same operator hold the same mesh object, and so share all its work."""

    def __init__(self, form: WeakForm, device: torch.device) -> None:
        self.form, self.device = form, device
        self.layout = Layout(form, form.box.groups())
        self.constraints = [form.boundary.constraints([axis]) for axis in range(form.box.dim)]
        self.tuning = Tuning()
        self._bases = lru_cache(maxsize=16)(self._basis)
        self._levels: tuple[tuple[Mesh, ...], Levels] | None = None

    def start(self, tol: float, earlier: Sequence[Mesh] = ()) -> list[Mesh]:
        """Meshes that see the operator and the boundary data, from those of an ``earlier`` solve
        if there was one."""
        form, counts = self.form, Counter(self.layout.axes)
        depth = -sum(n * own.extremes(trial=0, test=0)[0] for own, n in counts.items())
        first = {own: k for k, own in enumerate(self.layout.axes)}
        meshes = {own: self._first_mesh(own, axis, depth) for own, axis in first.items()}
        if len(meshes) > _MANY:  # one mesh for all that start alike saves a basis for each
            alike: dict[Hashable, Mesh] = {}
            for own, axis in first.items():
                if axis in form.box.space:
                    meshes[own] = alike.setdefault(
                        (meshes[own], self.constraints[axis]), meshes[own]
                    )
        return self.resolving(earlier or [meshes[own] for own in self.layout.axes], form.data, tol)

    def _first_mesh(self, own: AxisForm, axis: int, depth: float) -> Mesh:
        """What the operator alone says: where its layers are, and how short its waves."""
        if axis not in self.form.box.space:
            degree = 1 if axis in self.form.box.random else 5
            return Pieces.first(self.form.box.laws[axis], degree)
        coupling = (c for _, c, _ in self.form.terms if c is not None and not self.form.separable)
        parts = (
            c.partitions[c.axes.index(axis)]
            for c in set(coupling)
            if axis in c.axes and len(c.axes) > 1
        )
        elements = Elements(Partition(degrees=(6,)), tuple({x for p in parts for x in p.corners}))
        diffusion = max(own.extremes(trial=1, test=1)[0], 1e-300)
        backward, forward = own.extremes(trial=1, test=0)
        periodic = axis in self.form.boundary.periodic
        for side, speed in enumerate((-backward, forward)):
            if speed > 20 * diffusion and not periodic:
                elements = elements.graded(side, 8 * diffusion / speed)
        mesh: Mesh = Modes(4, elements) if periodic else elements
        if self.form.pde.steady and (wavenumber := math.sqrt(max(depth, 0.0) / diffusion)) > 6:
            if wavenumber > MAX_FEATURES / 2:
                raise AccuracyError(
                    f"The reaction makes {wavenumber / 2 / math.pi:.3g} wavelengths along "
                    f"x{axis}, too many for the limit of {MAX_FEATURES:,} basis functions. Use a "
                    f"smaller domain."
                )
            if periodic and wavenumber < 500:
                return Modes(math.ceil(wavenumber / 5) + 4, elements)
            waves = resolve(lambda t: np.cos(np.c_[wavenumber * t, wavenumber * t + 1.5]), 1e-9)
            mesh = elements.resolving({waves.partition: waves.coefficients}, 1e-8)
        return mesh

    def resolving(
        self, meshes: Sequence[Mesh], data: Iterable[Separated], tol: float
    ) -> list[Mesh]:
        """The meshes, refined until they see the given functions."""
        seen: list[dict[int, tuple[Partition, Tensor]]] = [{} for _ in meshes]
        for function in data:
            if not function.is_constant:
                columns = profiles(function.train)
                for axis, part, own in zip(
                    function.axes, function.partitions, columns, strict=True
                ):
                    seen[axis][id(own)] = part, own

        def refined(mesh: Mesh, axes: list[int]) -> Mesh:
            grouped: dict[Partition, list[Tensor]] = {}
            for part, own in {key: entry for a in axes for key, entry in seen[a].items()}.values():
                grouped.setdefault(part, []).append(own)
            joined = {part: triangle(torch.cat(own, 1)) for part, own in grouped.items()}
            share = math.sqrt(len(meshes) * sum(map(len, grouped.values())) or 1)
            return mesh.resolving(joined, max(tol / share, 1e-14)) if joined else mesh

        result = list(meshes)
        for mesh, axes in _families(meshes):
            common = refined(mesh, axes)
            mixed = len({self.layout.axes[axis] for axis in axes}) > 1
            limit = 2 * refined(mesh, axes[:1]).size + 20 if mixed else _SHARED_SIZE
            alone = common.size > max(limit, mesh.size)
            if alone:
                same: dict[tuple[int, ...], Mesh] = {}
                for axis in axes:
                    key = tuple(seen[axis])
                    result[axis] = same[key] = same.get(key) or refined(mesh, [axis])
            else:
                for axis in axes:
                    result[axis] = common
        return result

    def _shortfalls(
        self, meshes: Sequence[Mesh], function: Function, tol: float
    ) -> list[tuple[Mesh, list[int], Tensor, float]]:
        """Each mesh, its axes, the function's profile along those, and what it misses of that."""
        solution = function.train
        # The terms of an exponential sum have layers that cancel in the total. With dense
        # bonds it takes rounding to show it, which for a long train costs more than it saves.
        if solution.terms > 1 and max(solution.ranks) > 1 and len(meshes) <= 100:
            solution = rounded(solution, tol / 100)
        columns, families = shared(_unmixed, function.features, profiles(solution)), []
        for mesh, axes in _families(meshes):
            distinct = list({id(columns[axis]): columns[axis] for axis in axes}.values())
            raw = triangle(torch.cat(distinct, 1)).cpu() / math.sqrt(len(distinct))
            families.append((mesh, axes, raw, mesh.missed(mesh.enriched(), raw)))
        return families

    def missed(self, meshes: Sequence[Mesh], function: Function) -> float:
        """About what the meshes miss of a solution in the enriched ones."""
        families = self._shortfalls(meshes, function, 1e-10)
        return math.sqrt(sum(len(axes) * missed**2 for _, axes, _, missed in families))

    def refined(self, meshes: Sequence[Mesh], function: Function, tol: float) -> list[Mesh]:
        """The meshes, refined where they miss it."""
        families, result = self._shortfalls(meshes, function, tol), list(meshes)
        share = tol / math.sqrt(len(meshes))
        worst = max(missed for *_, missed in families)
        for mesh, axes, raw, missed in families:
            # An axis that is accurate already would only chase its rounding error.
            if missed >= min(share / 4, worst / 10):
                better = mesh.refined(mesh.enriched(), raw, min(share, worst / 2))
                for axis in axes:
                    result[axis] = better
        return result

    def rehearsal(self, meshes: Sequence[Mesh]) -> "Hierarchy | None":
        """That of a like problem in which a few axes stand for the many that share their mesh,
        if there are so many. It needs about the same meshes, and finds them for far less."""
        axes = list(self.layout.axes)
        for _, members in _families(meshes):
            forms = sorted({axes[k] for k in members}, key=lambda own: own.scale)
            groups = np.array_split(np.array(forms), min(_STAND_INS, len(forms)))
            stand_in = {own: group[len(group) // 2] for group in groups for own in group}
            for k in members:
                axes[k] = stand_in[axes[k]]
        if not self.form.separable or len(set(self.layout.axes)) <= max(_MANY, 2 * len(set(axes))):
            return None
        result = copy(self)
        result.layout, result._levels = copy(self.layout), None
        result.layout.axes = axes
        return result

    def _basis(self, mesh: Mesh, constraints: Constraints) -> Basis:
        if isinstance(mesh, Pieces):
            return Plain(mesh.features(), self.device)
        return Basis(mesh.features(), constraints, self.device)

    def system(self, meshes: Sequence[Mesh]) -> System:
        keys = list(zip(meshes, self.constraints, strict=True))
        bases = {key: self._bases(*key) for key in dict.fromkeys(keys)}
        return System(self.layout, [bases[key] for key in keys])

    def levels(self, meshes: Sequence[Mesh]) -> Levels:
        """The systems on these meshes and on their enrichments. The last are kept."""
        if self._levels is None or self._levels[0] != tuple(meshes):
            richer = shared(lambda mesh: mesh.enriched(), meshes)
            self._levels = (
                tuple(meshes),
                Levels(self.system(meshes), self.system(richer), self.tuning),
            )
        return self._levels[1]


Spaces = tuple[Hierarchy, Sequence[Mesh]]


def _unmixed(features: Features, profile: Tensor) -> Tensor:
    assert isinstance(features, Combination)
    return features.matrix @ profile


def _families(meshes: Sequence[Mesh]) -> list[tuple[Mesh, list[int]]]:
    families: dict[int, tuple[Mesh, list[int]]] = {}
    for axis, mesh in enumerate(meshes):
        families.setdefault(id(mesh), (mesh, []))[1].append(axis)
    return list(families.values())

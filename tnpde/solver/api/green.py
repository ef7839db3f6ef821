"""``Green``: the solution operator of a PDE."""

from functools import partial
from typing import Any, overload

import numpy as np
import torch
from torch import Tensor

from tnpde.core.fields.field import Field, as_field
from tnpde.core.functions.function import Function
from tnpde.core.kernels.low_rank import DecGreenNetTT, paired
from tnpde.core.limits import AccuracyError
from tnpde.core.linalg import exponential_sums
from tnpde.core.spaces.features import Combination, Features
from tnpde.core.tensors import export
from tnpde.core.tensors.plans import shared
from tnpde.core.tensors.train import Train
from tnpde.solver.algorithms.adjoint import Adjoint, Bindings
from tnpde.solver.algorithms.differences import Differences
from tnpde.solver.api.arguments import check_plain
from tnpde.solver.api.methods import Galerkin, Method, Prepared
from tnpde.solver.discretisation.fitted.refit import error_against, reference_solution
from tnpde.solver.discretisation.tensor.linear import Report
from tnpde.solver.discretisation.tensor.point_kernel import kernel
from tnpde.solver.discretisation.tensor.system import System
from tnpde.solver.learning.loop import reporting
from tnpde.solver.problems.pde import PDE


class Green:
    """The map from a source to the solution, to relative L2 error ``tol``.

    It solves the PDE with its boundary data, so it is affine where those are not zero. It
    refines itself for a source that needs it; results that it has returned do not change.
    """

    def __init__(
        self,
        pde: PDE,
        tol: float,
        method: Method,
        bindings: Bindings,
        device: torch.device,
        seed: int,
        progress: bool | None,
    ) -> None:
        self.pde, self.tol, self.method, self.bindings = pde, tol, method, bindings
        self._progress, arguments = progress, (pde.bound(bindings.numbers), tol, device, seed)
        self._solve = method.prepare(*arguments)
        self.prepared = (
            self._solve if isinstance(self._solve, Prepared) else Galerkin().prepare(*arguments)
        )

    @overload
    def __call__(self, source: list[Any] | tuple[Any, ...]) -> list[Function]: ...
    @overload
    def __call__(self, source: Any) -> Function: ...
    def __call__(self, source: Any) -> Function | list[Function]:
        """The solution for a source, or a list of them for a list. If one of a list fails, the
        error's ``best`` is the list up to and with that one."""
        if not isinstance(source, list | tuple):
            return self.solve(as_field(source, self.pde.box, "The source"))
        fields = [as_field(own, self.pde.box, f"Source {k}") for k, own in enumerate(source)]
        results: list[Function] = []
        for field in fields:
            try:
                results.append(self.solve(field))
            except AccuracyError as error:
                raise AccuracyError(f"{field.name}: {error}", [*results, error.best]) from None
        return results

    def solve(self, source: Field, guess: Field | None = None) -> Function:
        bindings, prepared, last = self.bindings, self.prepared, None
        bound, start = (
            own and own.bound(self.pde.box, bindings.numbers) for own in (source, guess)
        )
        assert bound is not None
        with reporting(self._progress, "refine") as report:
            if self._solve is prepared:
                u, last = prepared.solved(bound, report, start)
            else:
                u = self._solve(bound, report)
        if not bindings.tensors:
            return u
        for field in (source, *self.pde.fields):
            for symbol in field.free_symbols.intersection(bindings.symbols):
                field.check_smooth(symbol)
        if last is not None:
            settings = partial(prepared.method.settings, prepared.device, prepared.seed)
            return u.depending(Adjoint(self.pde, source, bindings, u, last, self.tol, settings))

        def compute(numbers: dict[Any, float], tol: float) -> Function:
            nearby = Green(
                self.pde, tol, self.method, Bindings(numbers), prepared.device, prepared.seed, False
            )
            return nearby.solve(source, guess)

        return u.depending(Differences(bindings, compute, u, self.tol).of(lambda side: side))

    def loosened(self, tol: float) -> "Green":
        """That of the same PDE, to another tolerance."""
        own = self.prepared
        return Green(
            self.pde, tol, self.method, self.bindings, own.device, own.seed, self._progress
        )

    def kernel(self, x: Any, y: Any) -> Tensor:
        """Values ``(n,)`` of ``G(x, y)`` at pairs of points ``(n, d)``, each to relative ``tol``.

        The operator must be a sum of one-axis operators with a positive spectrum. The values
        carry no gradients.
        """
        check_plain(self.pde, "kernel")
        like = torch.from_numpy(np.zeros(1))
        first, second = paired(*(self.pde.box.to_unit(p, like).detach() for p in (x, y)))
        return kernel(self.prepared.solver().hierarchy, first.numpy(), second.numpy(), self.tol)

    def _system(self) -> System:
        check_plain(self.pde, "An operator train")
        solver = self.prepared.solver()
        return solver.hierarchy.levels(solver.spaces).fine

    @property
    def features(self) -> list[Features]:
        """The orthonormal functions of each axis, on (0, 1), that ``to_tensorly`` uses."""
        return shared(lambda b: Combination(b.inner, b.matrix[:, : b.free]), self._system().bases)

    def to_tensorly(self, format: str = "tt") -> Any:
        """The operator train at its present resolution, from a source's coefficients over
        ``features`` to the solution's, for zero boundary data.

        ``"tt"`` gives a ``TTMatrix``. ``"cp"`` keeps the bonds diagonal, as a ``CPTensor`` whose
        modes are the flattened matrices.
        """
        export.check_format(format)
        system, tol = self._system(), self.tol / 10
        form, spectrum = system.form, system.spectrum
        if not form.separable or not spectrum.decay:
            raise ValueError(
                "Only a sum of one-axis operators with a positive spectrum has its inverse as a "
                "train. This G solves for each source instead."
            )
        density = exponential_sums.density_for(tol)
        times = spectrum.times(
            tol, density if form.symmetric else int(2 * density + spectrum.skewness**0.5) + 1
        )
        count, last = len(times.values), form.box.dim - 1
        bonds = [count ** (1 + (format == "tt" and 0 < k < last)) for k in range(last + 1)]
        remedy = (
            "Use format='cp', which keeps the bonds diagonal." if format == "tt" else "Loosen tol."
        )
        export.check_size(zip(bonds, system.free, system.free, strict=True), remedy)
        train = exponential_sums.inverse(system.pencils, times, form.symmetric).scaled(
            form.pde.sign
        )
        return export.to_cp(train) if format == "cp" else export.to_tt_matrix(train)

    def __repr__(self) -> str:
        return f"Green({self.pde}, tol={self.tol:g})"


class LearnedGreen(Green):
    """A Green's function for one family of sources. Every answer is that of ``model``, and is
    checked against an independent solve before it is returned."""

    def __init__(
        self, prepared: Prepared, model: DecGreenNetTT, bindings: Bindings, progress: bool | None
    ) -> None:
        self.pde = prepared.pde
        self.tol = prepared.tol
        self.method = prepared.method
        self.model = model
        self.prepared, self._solve = prepared, self._checked
        self.bindings, self._progress = bindings, progress

    def _checked(self, source: Field, report: Report) -> Function:
        solver, deadline = self.prepared.solver(), self.prepared.deadline()
        result = self.model.function(source)
        # A rough certificate is the quicker, and decides all but close cases.
        for tol in (5 * self.tol, self.tol / 2):
            reference, cause = reference_solution(solver, source, tol, deadline)
            result = result.with_estimate(error_against(result, reference, self.tol))
            if result.error_estimate <= self.tol:
                return result
            if result.error_estimate - 2 * reference.error_estimate > self.tol:
                cause = ""
                break
        outside = (
            "the source is outside the family that G was learned on. Add it to the sources, or "
            "use tn.green"
        )
        raise AccuracyError.missed(result.error_estimate, self.tol, cause or outside, result)

    def kernel(self, x: Any, y: Any) -> Tensor:
        """Values of the projection of the true kernel onto the family. It has the model's rank,
        and is not close to the true kernel at any point."""
        return self.model.kernel(x, y)

    @property
    def features(self) -> list[Features]:
        """Those of the modes of ``to_tensorly``."""
        networks = [*list(self.model.trunk.networks)[::-1], *self.model.branch.networks]
        return [network.frozen() for network in networks]

    def to_tensorly(self, format: str = "tt") -> Any:
        """The kernel's coefficients as a ``TTTensor``: the groups of ``x`` from the last to the
        first, and then those of ``y``. The bond in the middle has the model's rank."""
        export.check_format(format)
        trunk, branch = self.model.trunk, self.model.branch
        cores = [head.transpose(0, 2) for head in list(trunk.heads)[::-1]] + list(branch.heads)
        log_scale = trunk.log_scale + branch.log_scale - self.pde.box.log_volume
        train = Train.of([core.detach() for core in cores], log_scale)
        return export.to_cp(train) if format == "cp" else export.to_tt(train)

    def __repr__(self) -> str:
        return f"Green({self.pde}, tol={self.tol:g}, learned with rank {self.model.trunk.ranks[0]})"

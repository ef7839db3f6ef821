"""The paper's problems, with their exact solutions for measuring error. No solver sees those."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import sympy as sp
import torch
from torch import Tensor

from tnpde.core.fields.field import as_field
from tnpde.core.spaces.box import Box
from tnpde.solver.problems.pde import PDE


@dataclass(frozen=True)
class Problem:
    """A PDE, a source, and the solution for it."""

    pde: PDE
    source: Any
    solution: sp.Expr

    def exact(self, points: Any) -> Tensor:
        """The solution at points ``(n, d)``."""
        box = self.pde.box
        return as_field(self.solution, box, "The solution").at(box.to_unit(points, box.sample(1)))

    def errors(self, u: Callable[[Tensor], Tensor], count: int = 10_000) -> tuple[float, float]:
        """The RMSE and the relative L2 error of a function of points, on uniform samples."""
        points = self.pde.box.sample(count, seed=12345)
        with torch.no_grad():
            exact = self.exact(points)
            misfit = u(points).to(exact) - exact
        size = exact.abs().max()
        return float(misfit.norm()) / count**0.5, float(
            (misfit / size).norm() / (exact / size).norm()
        )


def bubble(a: float = 15) -> Problem:
    """``-Δu = -a (x² - x + y² - y)`` on the unit square, with ``u = a x(x-1) y(y-1) / 2``: the
    paper's Table 1 and Figure 1."""
    box = Box([(0, 1)] * 2)
    x, y = box.x
    return Problem(PDE(box), -a * (x**2 - x + y**2 - y), a * x * (x - 1) * y * (y - 1) / 2)


def sines(dim: int) -> Problem:
    """``u = Π sin 2πx_i`` on ``(-1, 1)^dim``: the paper's Tables 2 and 3, and Figure 2."""
    box = Box([(-1, 1)] * dim)
    u = sp.Mul(*(sp.sin(2 * sp.pi * x) for x in box.x))
    return Problem(PDE(box), 4 * dim * sp.pi**2 * u, u)

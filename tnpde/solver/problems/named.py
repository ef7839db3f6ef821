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

__all__ = ["Problem", "bubble", "sines"]


@dataclass(frozen=True)
class Problem:
    """A PDE, a source, and the solution for it.

    Parameters
    ----------
    pde : PDE
    source : field
    solution : sympy.Expr

    Examples
    --------
    >>> problem = tn.problems.bubble()
    >>> rmse, relative = problem.errors(tn.solve(problem.pde, problem.source))
    >>> relative < 1e-6
    True
    """

    pde: PDE
    source: Any
    solution: sp.Expr

    def exact(self, points: Any) -> Tensor:
        """The solution at some points.

        Parameters
        ----------
        points : array_like, shape (n, d)

        Returns
        -------
        Tensor, shape (n,)
        """
        box = self.pde.box
        return as_field(self.solution, box, "The solution").at(box.to_unit(points, box.sample(1)))

    def errors(self, u: Callable[[Tensor], Tensor], count: int = 10_000) -> tuple[float, float]:
        """The errors of an approximation, on uniform samples.

        Parameters
        ----------
        u : callable
            From points to values, such as a ``Function``.
        count : int
            The number of samples.

        Returns
        -------
        rmse, relative : float
            The root mean square error, and the relative L2 error.
        """
        points = self.pde.box.sample(count, seed=12345)
        with torch.no_grad():
            exact = self.exact(points)
            misfit = u(points).to(exact) - exact
        size = exact.abs().max()
        return float(misfit.norm()) / count**0.5, float(
            (misfit / size).norm() / (exact / size).norm()
        )


def bubble(a: float = 15) -> Problem:
    """The paper's Table 1 and Figure 1: ``-Δu = -a (x² - x + y² - y)`` on the unit square.

    Parameters
    ----------
    a : float
        The solution is ``a x(x-1) y(y-1) / 2``.

    Returns
    -------
    Problem

    Examples
    --------
    >>> tn.problems.bubble(32).exact([[0.5, 0.5]]).item()
    1.0
    """
    box = Box([(0, 1)] * 2)
    x, y = box.x
    return Problem(PDE(box), -a * (x**2 - x + y**2 - y), a * x * (x - 1) * y * (y - 1) / 2)


def sines(dim: int) -> Problem:
    """The paper's Tables 2 and 3, and Figure 2: ``u = Π sin 2πx_i`` on ``(-1, 1)^dim``.

    Parameters
    ----------
    dim : int

    Returns
    -------
    Problem

    Examples
    --------
    >>> tn.problems.sines(3).exact([[0.25] * 3]).item()
    1.0
    """
    box = Box([(-1, 1)] * dim)
    u = sp.Mul(*(sp.sin(2 * sp.pi * x) for x in box.x))
    return Problem(PDE(box), 4 * dim * sp.pi**2 * u, u)

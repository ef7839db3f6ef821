"""What all the linear solves of one call share."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from tnpde.core.fields.cross import Request
from tnpde.core.limits import Deadline
from tnpde.core.spaces.hp import Space
from tnpde.solver.discretisation.tensor.linear import Report, Solver, silent
from tnpde.solver.problems.pde import PDE


@dataclass(frozen=True)
class Settings:
    max_rank: int | None
    device: torch.device
    seed: int
    deadline: Deadline
    report: Report = silent

    def solver(self, pde: PDE, tol: float, spaces: Sequence[Space] = ()) -> Solver:
        return Solver(pde, tol, self.max_rank, self.device, self.seed, self.deadline, spaces)

    def request(self, tol: float) -> Request:
        return Request(max(tol, 1e-14), deadline=self.deadline, seed=self.seed)

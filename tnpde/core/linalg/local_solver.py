"""Which preconditioner each site's system gets, and for how many steps."""

import math
from collections.abc import Hashable

from torch import Tensor

from tnpde.core.context import Deadline
from tnpde.core.linalg.kronecker import KroneckerInverse
from tnpde.core.linalg.local import LocalSystem
from tnpde.core.linalg.modal import COARSE_WORK, ModalSystem

_SMALL = 1000  # unknowns, whose dense solve costs no more than a coarse space
_HURRIED = 18  # steps of GMRES for each factor of e, past which an impatient solver gives up


class TooSlow(Exception):
    """The local systems are too hard, for a caller who can pose easier ones."""


class LocalSolver:
    """Solves the systems of a train's sites, by GMRES with the Kronecker sum's inverse.

    Where ``long_waves`` may defeat that, a coarse space and a plane follow in turn. One gives way
    when it has cost as much as the next takes to build, and the next sweep starts with the one that
    served. An ``impatient`` solver raises ``TooSlow`` instead.
    """

    def __init__(self, long_waves: bool = False, impatient: bool = False) -> None:
        self.long_waves, self.impatient = long_waves, impatient
        self._modal: set[Hashable] = set()
        self._planar: dict[Hashable, bool] = {}  # whether the plane served, once it was tried

    def solve(
        self,
        site: Hashable,
        system: LocalSystem,
        inverse: KroneckerInverse,
        residual: Tensor,
        reduction: float,
        floor: float,
        deadline: Deadline,
    ) -> tuple[Tensor, float]:
        """As ``LocalSystem.solve``."""
        aims, most = (reduction, floor), system.most_steps(residual.numel())
        digits = math.log(1 / reduction)
        # The drift that the Kronecker sum holds would be lost, and then cost steps too.
        patience = digits * (4 + 0.15 * inverse.skewness)
        if self.impatient and residual.numel() > _SMALL:
            steps = int(_HURRIED * digits)
            update, left = system.iterated(residual, inverse, *aims, steps, deadline)
            if left and not deadline.passed:
                raise TooSlow
            return update, left
        if not self.long_waves or residual.numel() <= _SMALL or patience >= most:
            return system.solve(residual, inverse, *aims, deadline)
        if site not in self._modal:
            update, left = system.iterated(residual, inverse, *aims, int(patience), deadline)
            if not left or deadline.passed:
                return update, left
            self._modal.add(site)
        elif (update := inverse(residual)).norm() <= floor:
            return update, 0.0
        modal = ModalSystem(system, inverse, reduction)
        plane = modal.on_plane() if self._planar.get(site, True) else None
        if plane is not None:
            steps = min(most, int(plane.work / modal.work))
            if site not in self._planar and steps > COARSE_WORK:
                update, left = modal.solve(residual, modal.two_level, *aims, steps, deadline)
                if not left or deadline.passed:
                    return update, left
            update, left = modal.solve(residual, plane, *aims, int(15 * digits), deadline)
            self._planar[site] = not left
            if not left or deadline.passed:
                return update, left
        update, left = modal.solve(residual, modal.two_level, *aims, most, deadline)
        return system.finished(residual, update, left, deadline)

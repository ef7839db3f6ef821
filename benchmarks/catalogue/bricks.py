"""A product of intervals with constant diffusion, as a ``Box`` or as a ``Mesh``."""

from typing import NamedTuple

import numpy as np
import sympy as sp

import tnpde as tn


class Side(NamedTuple):
    """Some axes that are alike. ``ends`` has D for Dirichlet or N for Neumann, low end first."""

    axes: tuple
    ends: str = "DD"
    length: float = 1.0
    diffusion: float = 1.0

    @property
    def rate(self):
        return self.diffusion / self.length**2

    def wavenumbers(self, count):
        """Those of the lowest modes on the unit interval."""
        return np.pi * (np.arange(count) + self.ends.count("D") / 2)

    def modes(self, count, s):
        """The values ``(count, len(s))`` of the lowest modes, orthonormal on the unit interval."""
        k = self.wavenumbers(count)[:, None]
        return np.where(k > 0, np.sqrt(2), 1) * (np.sin if self.ends[0] == "D" else np.cos)(k * s)


class Brick:
    """With ``rng``, the domain is an irregular mesh, which in 2D may be turned by ``angle``."""

    def __init__(self, sides, rng=None, angle=0.0):
        self.sides, self.meshed = sides, rng is not None
        by_axis = {axis: side for side in sides for axis in side.axes}
        self.dim = len(by_axis)
        self.by_axis = [by_axis[axis] for axis in range(self.dim)]
        self.lengths = np.array([side.length for side in self.by_axis])
        cos, sin = np.cos(angle), np.sin(angle)
        self.rotation = np.array([[cos, sin], [-sin, cos]]) if angle else None
        if self.meshed:
            mesh = self._mesh(rng)
            self.domain, self.label = (
                tn.Mesh(mesh),
                type(mesh).__name__[:-1] + " turned" * bool(angle),
            )
        else:
            self.domain, self.label = tn.Box([(0, b) for b in self.lengths]), f"box d={self.dim}"
        self.label += " " + "-".join(side.ends for side in sides)
        self.x = self.rotation @ np.array(self.domain.x) if angle else self.domain.x

    @property
    def lowest(self):
        """The lowest eigenvalue of the diffusion."""
        return sum(side.rate * side.wavenumbers(1)[0] ** 2 for side in self.by_axis)

    def place(self, unit):
        """The points of the domain with these coordinates in the unit cube."""
        points = unit * self.lengths
        return points if self.rotation is None else points @ self.rotation

    def pde(self, reaction=0, boundary=0, factor=1, **options):
        """``factor`` multiplies the diffusion, and ``boundary`` is the Dirichlet value."""
        diffusion = [factor * side.diffusion for side in self.by_axis]
        condition = {"D": tn.Dirichlet(boundary), "N": tn.Neumann()}
        bc = [tuple(condition[end] for end in side.ends) for side in self.by_axis]
        if self.meshed:
            bc = {f"face {i} {j}": bc[i][j] for i in range(self.dim) for j in (0, 1)}
        diffusion = diffusion[0] if len(set(diffusion)) == 1 else diffusion
        return tn.PDE(self.domain, diffusion, reaction=reaction, bc=bc, **options)

    def product(self, profiles, height=1):
        """The expression of a product that has one profile for each side."""
        pairs = zip(self.sides, profiles, strict=True)
        factors = (f.expression([self.x[i] for i in side.axes], side.length) for side, f in pairs)
        return sp.Mul(height, *factors)

    def _mesh(self, rng):
        import skfem

        def nodes():
            cells = rng.integers(*{1: (4, 14), 2: (2, 6), 3: (2, 4)}[self.dim])
            inner = np.arange(1, cells) + rng.uniform(-0.3, 0.3, cells - 1)
            return np.concatenate([[0], inner / cells, [1]])

        kinds = {
            1: [skfem.MeshLine1],
            2: [skfem.MeshTri1, skfem.MeshTri1, skfem.MeshQuad1],
            3: [skfem.MeshTet1, skfem.MeshHex1],
        }[self.dim]
        kind, grids = kinds[rng.integers(len(kinds))], [nodes() for _ in range(self.dim)]
        unit = skfem.MeshLine(*grids) if self.dim == 1 else kind.init_tensor(*grids)
        faces = {
            f"face {i} {j}": np.flatnonzero((unit.p[i][unit.facets] == j).all(0))
            for i in range(self.dim)
            for j in (0, 1)
        }
        return kind(np.ascontiguousarray(self.place(unit.p.T).T), unit.t).with_boundaries(faces)


def drawn_brick(rng, dim, meshed, turned=False):
    """A brick with one side an axis, and with its lengths, diffusions and conditions drawn."""
    length, stiffness = (10 ** rng.uniform(-3, 3) if rng.random() < 0.3 else 1.0 for _ in range(2))
    angle = rng.uniform(0.1, 1.4) if turned and dim == 2 else 0.0
    spread = 0.5 * (not angle and rng.random() < 0.4)
    sides = [
        Side(
            (axis,),
            str(rng.choice(["DD", "DD", "DN", "ND", "NN"])),
            length * 10 ** rng.uniform(-0.2, 0.2),
            stiffness * 10 ** rng.uniform(-spread, spread),
        )
        for axis in range(dim)
    ]
    return Brick(sides, rng if meshed else None, angle)

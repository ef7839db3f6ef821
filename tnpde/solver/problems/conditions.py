"""Boundary conditions, and their assignment to the faces of a box."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tnpde.core.functions.fields import Field, as_field
from tnpde.core.spaces.basis import Constraints
from tnpde.core.spaces.box import Box, Face


@dataclass(frozen=True)
class Dirichlet:
    """``u = h``."""

    h: Any = 0


@dataclass(frozen=True)
class Neumann:
    """``n·A∇u = h``, with the outward normal ``n``."""

    h: Any = 0


@dataclass(frozen=True)
class Robin:
    """``n·A∇u + alpha u = h``, with the outward normal ``n``."""

    alpha: Any
    h: Any = 0


@dataclass(frozen=True)
class Periodic:
    """``u`` and its flux agree on the two faces of an axis."""


Condition = Dirichlet | Neumann | Robin | Periodic


class FaceField(NamedTuple):
    """One field, and the faces on which it is given."""

    field: Field
    faces: list[Face]


class Boundary:
    """The conditions on all faces, sorted by the part that they play in the weak form.

    Attributes
    ----------
    fixed, periodic : set
        The faces with a Dirichlet condition, and the periodic axes.
    values, fluxes, transfers : list of FaceField
        The Dirichlet data, the Neumann and Robin data, and the Robin coefficients. Those that
        are the number zero are left out.
    """

    def __init__(self, bc: Any, box: Box) -> None:
        self.fixed: set[Face] = set()
        self.periodic: set[int] = set()
        roles: dict[str, dict[Any, FaceField]] = {"values": {}, "fluxes": {}, "transfers": {}}
        fields: dict[int, Field] = {}

        def note(role: str, value: Any, face: Face, name: str) -> None:
            if id(value) not in fields:
                fields[id(value)] = as_field(value, box, name)
            if not (field := fields[id(value)]).is_zero:
                roles[role].setdefault(field.key, FaceField(field, []))[1].append(face)

        for axis, pair in enumerate(_pairs(bc, box.dim)):
            if isinstance(pair[0], Periodic) != isinstance(pair[1], Periodic):
                raise ValueError(f"Axis {axis} is periodic on one face only: {pair}.")
            for side, condition in enumerate(pair):
                face, kind = Face(axis, side), type(condition).__name__
                if isinstance(condition, Periodic):
                    self.periodic.add(axis)
                    continue
                if isinstance(condition, Dirichlet):
                    self.fixed.add(face)
                elif isinstance(condition, Robin):
                    note("transfers", condition.alpha, face, "The Robin coefficient alpha")
                role = "values" if face in self.fixed else "fluxes"
                note(role, condition.h, face, f"The {kind} datum h")
        self.values, self.fluxes, self.transfers = (list(role.values()) for role in roles.values())

    @property
    def has_data(self) -> bool:
        return bool(self.values or self.fluxes)

    @property
    def zero_faces(self) -> set[Face]:
        """The faces on which u = 0."""
        return self.fixed.difference(*(given.faces for given in self.values))

    def constraints(self, group: Sequence[int]) -> Constraints:
        """Those of one group, with its axes numbered from zero."""
        axes = list(enumerate(group))
        fixed = (Face(k, s) for k, axis in axes for s in (0, 1) if (axis, s) in self.fixed)
        return Constraints(tuple(fixed), tuple(k for k, axis in axes if axis in self.periodic))


def _pairs(bc: Any, dim: int) -> list[tuple[Condition, Condition]]:
    if not isinstance(bc, list | tuple):
        bc = [bc] * dim
    elif dim == 1 and isinstance(bc, tuple) and len(bc) == 2:
        bc = [bc]
    if len(bc) != dim:
        raise ValueError(
            f"bc has {len(bc)} entries, but the box has {dim} axes. Give one condition, or one "
            f"entry for each axis: a condition or a (low, high) pair."
        )
    pairs = [tuple(entry) if isinstance(entry, list | tuple) else (entry, entry) for entry in bc]
    for axis, pair in enumerate(pairs):
        if len(pair) != 2:
            raise ValueError(f"bc[{axis}] has {len(pair)} entries, but an axis has two faces.")
        for condition in pair:
            if not isinstance(condition, Condition):
                raise TypeError(
                    f"A boundary condition is Dirichlet(h), Neumann(h), Robin(alpha, h) or "
                    f"Periodic(), not {condition!r}."
                )
    return pairs

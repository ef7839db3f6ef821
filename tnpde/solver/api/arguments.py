"""Checks of the arguments that the verbs share."""

from collections.abc import Iterable
from typing import Any

import torch

from tnpde.core.fields.field import Field, as_field
from tnpde.core.spaces.fem.mesh import Mesh
from tnpde.solver.algorithms.adjoint import Bindings
from tnpde.solver.problems.pde import PDE


def check_pde(pde: Any) -> PDE:
    if not isinstance(pde, PDE):
        raise TypeError(f"pde must be a PDE, not {pde!r:.60}.")
    return pde


def check_plain(pde: PDE, what: str) -> PDE:
    """For what serves only linear problems on a box, without parameters."""
    extras = {"a mesh": isinstance(pde.domain, Mesh), "parameters": pde.box.random}
    for name, present in (extras | {"a nonlinearity": pde.nonlinearity}).items():
        if present:
            raise ValueError(f"{what} cannot serve a PDE with {name}. Use tn.solve as it comes.")
    return pde


def check_constant(bindings: Bindings, verb: str) -> Bindings:
    if bindings.tensors:
        raise ValueError(
            f"No gradient flows through {verb} to values[{bindings.symbols[0]}]. Detach it."
        )
    return bindings


def check_device(device: Any) -> torch.device:
    result = torch.device("cpu" if device is None else device)
    if result.type == "cuda" and not torch.cuda.is_available():
        raise ValueError(f"device={device!r} was asked for, but torch finds no CUDA device.")
    return result


def check_sources(sources: Any, pde: PDE, bindings: Bindings) -> list[Field]:
    """A list of sources; one alone is a list of one."""
    single = isinstance(sources, str) or getattr(sources, "ndim", None) == 0
    own = sources if isinstance(sources, Iterable) and not single else [sources]
    fields = (as_field(source, pde.box, f"Source {k}") for k, source in enumerate(own))
    return [field.bound(pde.box, bindings.numbers) for field in fields]

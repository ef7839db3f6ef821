"""Checks of the arguments that the verbs share."""

from collections.abc import Iterable
from typing import Any

import torch

from tnpde.core.functions.fields import Field, as_field
from tnpde.solver.problems.pde import PDE


def check_pde(pde: Any) -> PDE:
    if not isinstance(pde, PDE):
        raise TypeError(f"pde must be a PDE, not {pde!r:.60}.")
    return pde


def check_device(device: Any) -> torch.device:
    result = torch.device("cpu" if device is None else device)
    if result.type == "cuda" and not torch.cuda.is_available():
        raise ValueError(f"device={device!r} was asked for, but torch finds no CUDA device.")
    return result


def check_sources(sources: Any, pde: PDE) -> list[Field]:
    """A list of sources; one alone is a list of one."""
    single = isinstance(sources, str) or getattr(sources, "ndim", None) == 0
    own = sources if isinstance(sources, Iterable) and not single else [sources]
    return [as_field(source, pde.domain, f"Source {k}") for k, source in enumerate(own)]

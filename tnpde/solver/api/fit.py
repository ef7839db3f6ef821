"""``fit``: approximating a field, or data, to a tolerance."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from tnpde.core.context import isolated
from tnpde.core.fields.cross import Request
from tnpde.core.fields.field import as_field
from tnpde.core.functions.function import Function
from tnpde.core.functions.separated import ZERO
from tnpde.core.limits import MAX_SAMPLES, check_tol
from tnpde.core.spaces.box import Box
from tnpde.solver.api.arguments import check_device, running
from tnpde.solver.api.bindings import Bindings
from tnpde.solver.api.natural_gradient import NaturalGradient
from tnpde.solver.learning.natural.fitting import DataFit, SampledFit


@isolated()
def fit(
    target: Any,
    domain: Box,
    tol: float = 1e-6,
    *,
    values: Any = None,
    method: NaturalGradient | None = None,
    device: Any = None,
    progress: bool | None = None,
    seed: int = 0,
) -> Function:
    """A function within relative L2 error ``tol`` of a field, or of data ``(points, values)``.

    A field is evaluated at optimal samples, each of which is reused; the result's ``evaluations``
    counts them, and its ``history`` has the steps. The error is measured on samples that the fit
    has not seen, which for data are a fifth that is held out. Unless a ``method`` is given, an
    expression that separates by its own structure is not sampled at all.
    """
    tol, where = check_tol(tol), check_device(device)
    if not isinstance(domain, Box):
        raise TypeError(f"domain must be a Box or Parameters, not {domain!r:.60}.")
    if not isinstance(method, NaturalGradient | None):
        raise TypeError(f"fit takes method=NaturalGradient(...), not {method!r:.60}.")
    scheme = method or NaturalGradient()
    model = scheme.start(domain, where)
    with running(scheme.context(where, seed), progress, "fit") as context:
        if isinstance(target, tuple | list):
            points, data = _data(target, domain, model.like)
            if not data.any():
                return Function.of(domain, ZERO).to(where)
            return DataFit(points, data, model, scheme, context).run(tol)
        numbers = Bindings(values, domain.x).constant("fit").numbers
        field = as_field(target, domain, "The target").bound(domain, numbers)
        if field.is_zero or (method is None and field.is_separable):
            exact = field.separated(Request.within(context, tol / 10))
            if exact.error <= tol:
                return Function.of(domain, exact).to(where)
        return SampledFit(field, model, scheme, scheme.max_evaluations, context).run(tol)


def _data(pair: Any, box: Box, like: Tensor) -> tuple[Tensor, Tensor]:
    if len(pair) != 2:
        raise TypeError(f"Data are a pair (points, values), not {len(pair)} entries.")
    if not 10 <= len(pair[0]) <= MAX_SAMPLES:
        raise ValueError(f"fit takes 10 to {MAX_SAMPLES:,} data, not {len(pair[0]):,}.")
    points = pair[0].detach() if isinstance(pair[0], Tensor) else np.asarray(pair[0])
    points = box.to_unit(points[:, None] if points.ndim == box.dim == 1 else points, like)
    if len(points.unique(dim=0)) < 5:
        raise ValueError("fit takes data at 5 or more distinct points.")
    given = pair[1].detach().cpu() if isinstance(pair[1], Tensor) else pair[1]
    if np.iscomplexobj(np.asarray(given)):
        raise TypeError("The data are complex. Fit their real and imaginary parts one by one.")
    values = torch.from_numpy(np.asarray(given).astype(float))
    if values.shape not in ((len(points),), (len(points), 1)):
        raise ValueError(
            f"There are {len(points)} points, but the values have shape {tuple(values.shape)}."
        )
    if not (finite := values.flatten().isfinite()).all():
        row = int(finite.byte().argmin())
        raise ValueError(f"Value {row} of the data is {values[row].item()}; it must be finite.")
    return points, values.flatten().to(like)

"""The readings of a fit. Those that its L2 error does not cover are checked on the target."""

import math
from functools import cache

import numpy as np
from torch import Tensor

from tnpde.core.context import Context
from tnpde.core.fields.field import Field
from tnpde.core.fields.validation import mean_misfit
from tnpde.core.functions.expansion import Reading
from tnpde.core.functions.function import Function
from tnpde.core.limits import AccuracyError


def guaranteed_fit(u: Function, target: Field | None, tol: float) -> Function:
    """A fit of a field, or with no ``target`` of data, whose readings keep the contract."""
    if target is None:
        return u.with_evidence(defect=_unknown_mass).guaranteed(tol, Context())

    def sample(unit: np.ndarray) -> np.ndarray:
        try:
            target.check_unchanged()
            return target.sample(unit[:, list(target.axes)])
        except ValueError as error:
            raise AccuracyError(str(error)) from None

    @cache
    def lost() -> float:
        return mean_misfit(sample, u.separated.to("cpu"), u.box.laws, np.random.default_rng(0))

    def exact(reading: Reading, error: float, context: Context) -> tuple[Tensor, float]:
        scale = math.exp(reading.log_scale)
        if reading.averaged:
            return u.expansion.read(reading), lost() * scale
        inside = reading.points.cpu().numpy().clip(1e-12, 1 - 1e-12)  # a face may be singular
        return reading.points.new_tensor(sample(inside) * scale), 0.0

    return u.with_evidence(exact=exact).guaranteed(tol, Context())


def _unknown_mass(reading: Reading, scale: float) -> Tensor:
    """Values were checked at every datum, and nothing can check an integral."""
    return reading.points.new_full((len(reading),), math.inf if reading.averaged else 0.0)

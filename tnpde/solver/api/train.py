"""``train``: the research level, at which the user builds the model and chooses how it learns."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tnpde.core.context import isolated
from tnpde.core.fields.field import Field
from tnpde.core.kernels.low_rank import DecGreenNetTT, LowRank
from tnpde.core.kernels.model import Model
from tnpde.core.limits import AccuracyError
from tnpde.solver.api.arguments import (
    check_device,
    check_pde,
    check_plain,
    check_sources,
)
from tnpde.solver.api.bindings import Bindings
from tnpde.solver.api.methods import Galerkin, Prepared
from tnpde.solver.api.natural_gradient import NaturalGradient
from tnpde.solver.discretisation.fitted.refit import reference_solution
from tnpde.solver.learning.heads import Alternating, HeadSteps, least_tol, why_not
from tnpde.solver.learning.loop import Callback, CheckpointStore, History, Stepper, run
from tnpde.solver.learning.losses import Energy, LossSettings, Objective, Residual
from tnpde.solver.learning.natural.operators import NaturalSteps
from tnpde.solver.learning.optimisers import Factory, GaussNewton, GaussNewtonSteps, TorchSteps
from tnpde.solver.problems.equation import Equation
from tnpde.solver.problems.pde import PDE

_SECOND_ORDER = 20_000  # about the parameters, up to which Gauss-Newton is the default


@dataclass(frozen=True)
class Training:
    """The optimiser, the loss and the stopping rules of ``train``.

    Parameters
    ----------
    optimizer : optional
        ``Alternating()``, ``GaussNewton()``, or a callable from parameters to a torch optimiser,
        such as ``torch.optim.Adam``; the default is the first of these that suits the model. Or
        ``NaturalGradient()``.
    loss : Residual or Energy, optional
    steps : int, optional
        The most steps to take.
    patience : int, optional
        How many validations in a row may fail to improve.
    callbacks : list of callables
        Each is given the history after every step, and stops training by returning true.
    checkpoint : Checkpoint, optional
        Where to keep the state, and to resume from. Alternating solves, being few, take none.

    Examples
    --------
    >>> tn.Training(torch.optim.Adam, tn.Energy(points=256), steps=100).steps
    100
    """

    optimizer: Alternating | GaussNewton | NaturalGradient | Factory | None = None
    loss: LossSettings | None = None
    steps: int | None = None
    patience: int | None = None
    callbacks: Sequence[Callback] = field(default_factory=tuple)
    checkpoint: CheckpointStore | None = None

    def __post_init__(self) -> None:
        named = isinstance(self.optimizer, Alternating | GaussNewton | NaturalGradient | None)
        if not (named or callable(self.optimizer)) or self.optimizer in (
            Alternating,
            GaussNewton,
            NaturalGradient,
        ):
            raise TypeError(
                f"optimizer must be Alternating(), GaussNewton(), NaturalGradient() or a callable "
                f"from parameters to a torch optimiser, not {self.optimizer!r:.60}."
            )
        if not isinstance(self.checkpoint, CheckpointStore | None):
            raise TypeError(f"checkpoint must be tn.Checkpoint(path), not {self.checkpoint!r:.60}.")
        if not isinstance(self.loss, Residual | Energy | None):
            raise TypeError(f"loss must be Residual() or Energy(), not {self.loss!r:.60}.")
        for name, value in (("steps", self.steps), ("patience", self.patience)):
            if value is not None and not (hasattr(value, "__index__") and value >= 0):
                raise ValueError(f"{name} must be a whole number, not {value!r}.")


@isolated()
def train(
    model: Model,
    pde: PDE,
    sources: Any,
    data: Any = None,
    *,
    values: Any = None,
    method: Training | NaturalGradient | None = None,
    device: Any = None,
    progress: bool | None = None,
    seed: int = 0,
) -> History:
    """Train a model in place on a PDE. Its error is reported, and not enforced.

    Parameters
    ----------
    model : PINN, MODNet, DecGreenNet, DecGreenNetNL or DecGreenNetTT
    pde : PDE
        A linear one on a box, without parameters.
    sources : list of fields
        With none, the model learns from the data alone.
    data : list, optional
        Measurements, each ``(source, points, values)`` or ``(source, solution)``.
    method : Training or NaturalGradient, optional
    values, device, progress, seed
        As for ``solve``. No gradient flows to ``values``.

    Returns
    -------
    History
        However training ends, the model is left at its best validation.

    Raises
    ------
    ValueError
        If the model lives on another box, or the optimiser does not suit it.

    Examples
    --------
    >>> pde = tn.PDE(tn.Box([(0, 1)]))
    >>> method = tn.Training(steps=3)
    >>> len(tn.train(tn.PINN(pde), pde, [1], method=method))
    3
    """
    bindings = Bindings(values, check_pde(pde).box.x).constant("train")
    equation = check_plain(pde.equation.bound(bindings.numbers), "train")
    fields, data = check_sources(sources, pde.box, bindings), list(data or ())
    method = Training(method) if isinstance(method, NaturalGradient) else method or Training()
    if not isinstance(model, Model) or not isinstance(method, Training):
        wrong = method if isinstance(model, Model) else model
        raise TypeError(f"train takes a tnpde model and method=Training(...), not {wrong!r:.60}.")
    if model.box != pde.box:
        raise ValueError(f"The model lives on {model.box}, but the PDE on {pde.box}.")
    if not (fields or data):
        raise ValueError("There are no sources and no data to train on.")
    if device is not None:
        model.to(check_device(device))
    optimizer = method.optimizer or _default(
        model, equation, len(fields) + len(data), data, method.loss, bool(method.checkpoint)
    )
    if isinstance(optimizer, Alternating) and (reason := why_not(model, equation, data)):
        raise ValueError(reason)
    model.impose(equation.boundary.zero_faces)
    loop = partial(
        run,
        steps=method.steps,
        patience=method.patience,
        callbacks=method.callbacks,
        progress=progress,
        checkpoint=method.checkpoint,
    )

    if isinstance(optimizer, Alternating):
        assert isinstance(model, DecGreenNetTT)
        if method.checkpoint is not None:
            raise ValueError("Alternating solves take no checkpoint. Choose another optimizer.")
        if optimizer.aim(model) < least_tol(model):
            cause = f"{model.like.dtype} allows no tol below {least_tol(model):g}. Use float64"
            raise AccuracyError.missed(math.inf, optimizer.aim(model), cause)
        prepared = Prepared(
            Galerkin(), equation, optimizer.aim(model) / 10, model.like.device, seed
        )
        heads = HeadSteps(
            model, prepared.polynomials(), fields, optimizer, prepared.context(long=True)
        )
        history = loop(heads)
        history.error = heads.error
        return history
    if isinstance(model, LowRank):
        model.bias.requires_grad_(equation.boundary.has_data)
    prepared = Prepared(Galerkin(), equation, 1e-8, model.like.device, seed)
    objective = Objective(
        model, prepared.polynomials().form, fields, data, method.loss or Residual(), seed
    )
    stepper: Stepper
    if isinstance(optimizer, NaturalGradient):
        stepper = NaturalSteps(objective, optimizer, seed)
    elif isinstance(optimizer, GaussNewton):
        stepper = GaussNewtonSteps(objective, optimizer)
    else:
        stepper = TorchSteps(objective, optimizer)
    history = loop(stepper)
    history.measure = _measure(model, prepared, fields, seed)
    return history


def _default(
    model: Model, equation: Equation, sources: int, data: Any, loss: LossSettings | None, kept: bool
) -> Any:
    if loss is None and not kept and why_not(model, equation, data) is None:
        return Alternating()
    small = sum(p.numel() for p in model.parameters()) * math.sqrt(sources) <= _SECOND_ORDER
    return GaussNewton() if small and not isinstance(loss, Energy) else torch.optim.Adam


def _measure(
    model: Model, prepared: Prepared, sources: Sequence[Field], seed: int
) -> Callable[[], float]:
    """The model's answers as they are now, to be compared with reference solutions on request."""
    points = model.box.sample(2048, seed + 1)
    with torch.no_grad():
        answers = [model(points, source).double() for source in sources]
    return lambda: max(map(partial(_error, prepared, points), sources, answers), default=math.nan)


def _error(prepared: Prepared, points: Tensor, source: Field, answer: Tensor) -> float:
    error, context = math.nan, prepared.context()
    for tol in (1e-3, 1e-6, 1e-9):
        try:
            exact = reference_solution(prepared.polynomials(), source, tol, context)[0](points)
        except AccuracyError:
            break
        if (error := float((answer - exact).norm() / exact.norm())) > tol:
            break
    return error

"""Model classes whose tangent space is a small matrix: linear spaces and neural networks."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable
from copy import copy, deepcopy
from functools import cached_property, reduce
from itertools import combinations_with_replacement
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call, grad_and_value, jacrev, vmap

from tnpde.core.spaces.box import Box
from tnpde.core.spaces.laws import quantiles
from tnpde.core.spaces.polynomials import polynomials
from tnpde.core.tensors.rounding import left_singular
from tnpde.solver.learning.natural.framework import Design, Model, Tangent

MAX_PARAMETERS = 5000
_CUTS = (1e-12, 1e-1)  # the range of a network's numerical rank, in relative singular values


class Matrix(Design):
    """``rows`` are ``(N, m, D)``."""

    def __init__(self, rows: Tensor) -> None:
        self.rows, self.size = rows, rows.shape[2]

    def __call__(self, direction: Tensor) -> Tensor:
        return self.rows @ direction

    def adjoint(self, values: Tensor) -> Tensor:
        return values.flatten() @ self.rows.flatten(0, 1)

    def christoffel(self) -> Tensor:
        return self.rows.square().sum((1, 2))

    def dense(self, weights: Tensor) -> Tensor:
        rows = (self.rows * weights.sqrt()[:, None, None]).flatten(0, 1)
        return rows.T @ rows


class Explicit(Model):
    """A function of a vector of ``parameters``. Directions whose singular value is below ``cut``
    times the largest are left out of its tangent space."""

    parameters: Tensor
    cut = _CUTS[0]

    @abstractmethod
    def jacobian(self, unit: Tensor) -> Tensor:
        """The derivatives ``(N, m, P)`` of ``values``."""

    def pool(self, rng: np.random.Generator) -> Tensor:
        """A quadrature of equal weights: a Latin hypercube, of which each point is a fair draw."""
        count = max(1024, 4 * len(self.parameters))
        strata = rng.permuted(np.tile(np.arange(count), (self.box.dim, 1)), axis=1).T
        shares = (strata + rng.random(strata.shape)) / count
        return torch.from_numpy(quantiles(self.box.laws, shares)).to(self.like)

    def with_parameters(self, parameters: Tensor) -> Self:
        """The member of the same class with other parameters."""
        result = copy(self)
        result.parameters = parameters
        return result

    def tangent(self) -> Tangent:
        seed = self.parameters.detach().cpu().numpy().view(np.uint32)[:16]
        return Pooled(self, self.pool(np.random.default_rng(seed)))


class Nonlinear(Explicit):
    cut = 1e-3

    def adapted(self, share: float) -> Self:
        """A weak direction takes a long step in the parameters, which is where a retraction errs.
        So the numerical rank follows the steps, as a trust region would."""
        result = copy(self)
        result.cut = float(
            np.clip(self.cut * (0.5 if share > 0.2 else 1 if share > 0.05 else 2), *_CUTS)
        )
        return result


class Pooled(Tangent):
    """Orthonormal on a quadrature, whose nodes it draws from."""

    model: Explicit

    def __init__(self, model: Explicit, pool: Tensor) -> None:
        self.model, self._pool, rows = model, pool, model.jacobian(pool)
        vectors, values = left_singular(rows.flatten(0, 1).T / math.sqrt(len(pool)))
        self.dimension = int((values > model.cut * values[0]).sum())
        self._squares = values[: self.dimension] ** 2
        self._basis = (vectors / values)[:, : self.dimension]
        self._odds = (rows @ self._basis).square().sum((1, 2)).cpu().numpy()
        self.eigenvalues = (
            float(values[values > _CUTS[0] * values[0]][-1] ** 2),
            float(values[0] ** 2),
        )

    def design(self, unit: Tensor) -> Design:
        return Matrix(self.model.jacobian(unit) @ self._basis)

    def draw(self, count: int, rng: np.random.Generator) -> Tensor:
        chosen = rng.choice(len(self._pool), count, p=self._odds / self._odds.sum())
        return self._pool[torch.from_numpy(chosen).to(self._pool.device)]

    def gramian(self, direction: Tensor) -> Tensor:
        return self._squares * direction

    def natural(self, gradient: Tensor) -> Tensor:
        """The change of the parameters that a gradient with respect to them stands for."""
        return self._basis @ (gradient @ self._basis)

    def moved(self, direction: Tensor) -> Model:
        return self.model.with_parameters(self.model.parameters + self._basis @ direction)


class _Pointwise(Explicit):
    """A function of points of a box. With ``inner="h1"`` it is multiplied by a factor that is zero
    on the faces, and measured by its gradient in space. Its value counts too: that norm is
    equivalent, and optimal samples then also see a load where all gradients vanish."""

    def __init__(self, domain: Any, inner: str, parameters: Tensor) -> None:
        self.box, self.like, self.parameters = box_of(domain), parameters, parameters
        if inner not in ("l2", "h1"):
            raise ValueError(f"inner must be 'l2' or 'h1', not {inner!r}.")
        if len(parameters) > MAX_PARAMETERS:
            raise ValueError(
                f"This model has {len(parameters):,} parameters; the limit is {MAX_PARAMETERS:,}."
            )
        self.inner = inner

    @abstractmethod
    def _value(self, parameters: Tensor, x: Tensor) -> Tensor:
        """The function at one point ``(d,)`` of the domain."""

    def _seen(self, parameters: Tensor, unit: Tensor) -> Tensor:
        low, lengths = unit.new_tensor(self.box.low), unit.new_tensor(self.box.lengths)
        if self.inner == "l2":
            return self._value(parameters, low + lengths * unit)[None]
        space = len(self.box.space)

        def vanishing(t: Tensor) -> Tensor:
            return (4 * t * (1 - t))[:space].prod() * self._value(parameters, low + lengths * t)

        slopes, value = grad_and_value(vanishing)(unit)
        return torch.cat([value[None], (slopes / lengths)[:space]])

    def values(self, unit: Tensor) -> Tensor:
        return vmap(self._seen, (None, 0))(self.parameters, unit)

    def jacobian(self, unit: Tensor) -> Tensor:
        return vmap(jacrev(self._seen), (None, 0), chunk_size=2048)(self.parameters, unit)


def box_of(domain: Any) -> Box:
    box = getattr(domain, "box", None) if hasattr(domain, "equation") else domain
    if not isinstance(box, Box):
        raise TypeError(f"domain must be a Box, Parameters or a PDE on a box, not {domain!r:.60}.")
    return box


class Network(_Pointwise, Nonlinear):
    """The model class of any torch module.

    Parameters
    ----------
    domain : Box or Parameters
    module : torch.nn.Module
        A map from points ``(n, d)`` to values. It is copied, in float64, as the start.
    inner : {"l2", "h1"}
        The inner product. With "h1" the functions vanish on the faces.

    Examples
    --------
    >>> tn.natural.Network(tn.Box([(0, 1)]), torch.nn.Linear(1, 1))([[0.5]]).shape
    torch.Size([1])
    """

    def __init__(self, domain: Any, module: nn.Module, inner: str = "l2") -> None:
        self._module = deepcopy(module).double()
        start = nn.utils.parameters_to_vector(self._module.parameters()).detach()
        super().__init__(domain, inner, start)

    def state(self, parameters: Tensor | None = None) -> dict[str, Tensor]:
        """The parameters by name, for the module's ``load_state_dict``."""
        shapes = {name: parameter.shape for name, parameter in self._module.named_parameters()}
        parts = (self.parameters if parameters is None else parameters).split(
            [s.numel() for s in shapes.values()]
        )
        return {
            name: part.view(shape)
            for (name, shape), part in zip(shapes.items(), parts, strict=True)
        }

    def _value(self, parameters: Tensor, x: Tensor) -> Tensor:
        return functional_call(self._module, self.state(parameters), x[None]).reshape(())


class Span(_Pointwise):
    """The linear space of some features, starting at zero.

    Parameters
    ----------
    domain : Box or Parameters
    features : callable
        A torch function from points ``(n, d)`` to ``(n, P)``.
    inner : {"l2", "h1"}
        The inner product. With "h1" the functions vanish on the faces.

    Examples
    --------
    >>> tn.natural.Span(tn.Box([(0, 1)]), lambda p: torch.cat([p, p**2], 1)).tangent().dimension
    2
    """

    def __init__(
        self, domain: Any, features: Callable[[Tensor], Tensor], inner: str = "l2"
    ) -> None:
        self.features, point = features, box_of(domain).sample(1)
        super().__init__(domain, inner, point.new_zeros(features(point).shape[1]))

    def _value(self, parameters: Tensor, x: Tensor) -> Tensor:
        return self.features(x[None])[0] @ parameters


class Linear(Explicit):
    """The polynomials of a total degree, orthonormal for the domain's laws, starting at zero.

    Optimal samples are drawn exactly.

    Parameters
    ----------
    domain : Box or Parameters
    degree : int

    Attributes
    ----------
    parameters : Tensor
        The coefficients.

    Examples
    --------
    >>> tn.natural.Linear(tn.Box([(0, 1)] * 2), degree=2).tangent().dimension
    6
    """

    def __init__(self, domain: Any, degree: int) -> None:
        self.box = box_of(domain)
        if (
            not (isinstance(degree, int) and degree >= 0)
            or math.comb(self.box.dim + degree, degree) > MAX_PARAMETERS
        ):
            raise ValueError(
                f"degree must be a whole number that gives at most {MAX_PARAMETERS:,} "
                f"polynomials, not {degree!r}."
            )
        choices = combinations_with_replacement(range(self.box.dim + 1), degree)
        self.degrees = np.array(
            [np.bincount(choice, minlength=self.box.dim + 1)[1:] for choice in map(list, choices)]
            if degree
            else [[0] * self.box.dim]
        )
        self.axes = [polynomials(law, degree + 1) for law in self.box.laws]
        self.parameters = self.like = torch.from_numpy(np.zeros(len(self.degrees)))

    def jacobian(self, unit: Tensor) -> Tensor:
        columns = zip(self.axes, unit.T, self.degrees.T.tolist(), strict=True)
        return reduce(torch.mul, (axis(x)[degrees] for axis, x, degrees in columns)).T[:, None]

    def values(self, unit: Tensor) -> Tensor:
        return self.jacobian(unit) @ self.parameters

    def tangent(self) -> Tangent:
        return _Orthonormal(self)


class _Orthonormal(Tangent):
    model: Linear
    eigenvalues = (1.0, 1.0)

    def __init__(self, model: Linear) -> None:
        self.model, self.dimension = model, len(model.parameters)

    def design(self, unit: Tensor) -> Design:
        return Matrix(self.model.jacobian(unit))

    @cached_property
    def _eye(self) -> Tensor:
        return torch.from_numpy(np.eye(self.model.axes[0].size))

    def draw(self, count: int, rng: np.random.Generator) -> Tensor:
        axes = self.model.axes
        if len(axes) == 1:
            return axes[0].optimal(count, rng)[:, None]
        chosen = self.model.degrees[rng.integers(self.dimension, size=count)].T.tolist()
        return torch.stack(
            [
                axis.draw(self._eye[:, degrees], rng)
                for axis, degrees in zip(axes, chosen, strict=True)
            ],
            1,
        )

    def gramian(self, direction: Tensor) -> Tensor:
        return direction

    def moved(self, direction: Tensor) -> Model:
        return self.model.with_parameters(self.model.parameters + direction)

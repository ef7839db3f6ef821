"""Neural features: the hidden layers of a multilayer perceptron."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from itertools import chain, pairwise

import numpy as np
import torch
from torch import Tensor, nn

from tnpde.core.limits import MAX_BYTES
from tnpde.core.spaces.box import Face
from tnpde.core.spaces.features import Derivative, Features
from tnpde.core.spaces.jets import ACTIVATIONS, Jet

Layers = Sequence[tuple[Tensor, Tensor]]  # weights (..., inputs, outputs), biases (..., 1, outputs)


def propagate(jet: Jet, layers: Layers, activation: str) -> Jet:
    for weight, bias in layers:
        weight, bias = weight.to(jet.value), bias.to(jet.value)
        jet = jet.linear(weight.__rmatmul__, bias).through(ACTIVATIONS[activation])
    return jet


class Perceptron(Features):
    """The constant and the last hidden layer, times a factor that is zero on ``faces``.

    The first layer sees the unit box stretched to ``span``, a low and a high corner. Layers with
    a batch leg in front are several networks that run together, on points ``(B, N, dim)``.
    """

    def __init__(
        self, layers: Layers, activation: str, faces: Sequence[Face], span: Tensor
    ) -> None:
        self.layers, self.activation, self.faces, self.span = layers, activation, tuple(faces), span
        self.dim, self.size = layers[0][0].shape[-2], layers[-1][0].shape[-1] + 1

    def with_last(self, weight: Tensor, bias: Tensor) -> Perceptron:
        return Perceptron(
            [*self.layers[:-1], (weight, bias)], self.activation, self.faces, self.span
        )

    def on_cpu(self) -> Perceptron:
        layers = [(weight.cpu(), bias.cpu()) for weight, bias in self.layers]
        return Perceptron(layers, self.activation, self.faces, self.span.cpu())

    def inputs(self, x: Jet) -> Jet:
        """What the last hidden layer is given."""
        low, high = self.span.to(x.value)
        return propagate(x.linear((high - low).mul, low), self.layers[:-1], self.activation)

    def finished(self, x: Jet, hidden: Jet) -> Jet:
        factor = x.vanishing(self.faces)
        return hidden if factor is None else hidden * factor

    def jet(self, x: Tensor, derivatives: Sequence[Derivative]) -> Tensor:
        seed = Jet.of(x, derivatives)
        hidden = propagate(self.inputs(seed), self.layers[-1:], self.activation)
        return self.finished(seed, hidden.with_constant()).stacked(derivatives)

    def values(self, x: Tensor) -> Tensor:
        return self.jet(x, [()])[0]


def initial(
    dim: int, widths: Sequence[int], activation: str, rng: np.random.Generator
) -> list[tuple[Tensor, Tensor]]:
    """Random layers. With ReLU³ they are torch's defaults, as in the paper. Otherwise the first
    layer is spread over (-1, 1), the finer the wider it is, so that it is of use as it stands."""
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation must be one of {list(ACTIVATIONS)}, not {activation!r}.")
    if not len(widths) or not all(isinstance(w, int | np.integer) and w > 0 for w in widths):
        raise ValueError(f"Hidden widths must be a list of positive integers, not {widths!r}.")
    shapes = list(pairwise([dim, *widths]))
    if 8 * sum(a * b for a, b in shapes) > MAX_BYTES:
        raise ValueError(f"A network of widths {widths!r} is past the memory limit.")
    gain = 1.0 if activation == "relu3" else 3**0.5
    layers = [
        (rng.uniform(-gain, gain, (a, b)) / a**0.5, rng.uniform(-1, 1, (1, b)) / a**0.5)
        for a, b in shapes
    ]
    if activation != "relu3":
        width = widths[0]
        directions = rng.standard_normal((dim, width))
        directions /= np.linalg.norm(directions, axis=0)
        ladder = (np.arange(width) + rng.random(width)) / width
        if activation == "sin":
            weight = directions * ladder * max(2.0, 0.6 * width ** (1 / dim))
            layers[0] = weight, rng.uniform(-np.pi, np.pi, (1, width))
        else:
            weight = directions * max(1.0, width ** (1 / dim) / 8)
            offsets = 1.3 * (2 * ladder - 1) * np.sign(weight[0]) * np.linalg.norm(weight, axis=0)
            layers[0] = weight, offsets[None]
    return [(torch.from_numpy(weight), torch.from_numpy(bias)) for weight, bias in layers]


def standard_span(dim: int) -> Tensor:
    """The box (-1, 1) on every axis."""
    return torch.from_numpy(np.repeat([[[-1.0]], [[1.0]]], dim, axis=2))


class MLP(nn.Module):
    """The trainable form of a ``Perceptron``."""

    span: Tensor

    def __init__(self, start: Perceptron) -> None:
        super().__init__()
        self.activation, self.faces, self.size = start.activation, start.faces, start.size
        self.weights, self.biases = (
            nn.ParameterList(tensor.detach().clone() for tensor in column)
            for column in zip(*start.layers, strict=True)
        )
        self.register_buffer("span", start.span.clone())
        self._shapes = tuple(weight.shape for weight, _ in start.layers)
        self._frozen = start  # so that sites which start alike share their features

    @property
    def signature(self) -> Hashable:
        """Equal for networks that can run together."""
        return self._shapes, self.activation, self.faces

    def features(self) -> Perceptron:
        """The network as features, through which gradients reach its parameters."""
        layers = list(zip(self.weights, self.biases, strict=True))
        return Perceptron(layers, self.activation, self.faces, self.span)

    def frozen(self) -> Perceptron:
        """A copy in float64 that later training leaves alone. It is kept while it is current."""
        now, then = self.features(), self._frozen
        pairs = zip(chain(*now.layers), chain(*then.layers), strict=True)
        if now.faces != then.faces or not all(torch.equal(a.detach().to(b), b) for a, b in pairs):
            copies = [
                (w.detach().double().clone(), b.detach().double().clone()) for w, b in now.layers
            ]
            self._frozen = Perceptron(copies, self.activation, self.faces, self.span.double())
        return self._frozen

    def forward(self, x: Tensor) -> Tensor:
        return self.features().values(x)


def together(networks: Sequence[MLP]) -> Perceptron:
    """Networks of one signature, as one with a batch leg."""
    stacks = zip(*(network.features().layers for network in networks), strict=True)
    layers = [
        (torch.stack([w for w, _ in layer]), torch.stack([b for _, b in layer])) for layer in stacks
    ]
    span = torch.stack([network.span for network in networks], 1)
    return Perceptron(layers, networks[0].activation, networks[0].faces, span)

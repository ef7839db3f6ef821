"""The experiments and the theory of the slides on optimal sampling, over ten seeds or more."""

import numpy as np
import scipy.stats
import torch

from benchmarks.catalogue import slides
from benchmarks.reports.figures import band, panels, save
from benchmarks.reports.table import header, row, wanted
from tnpde import natural

SEEDS = range(10)


def traces(start, measure, steps, seeds=SEEDS):
    """Some step numbers, and for each seed a measurement after each."""
    marks, runs = np.unique(np.geomspace(1, steps, 40).round().astype(int)), []
    for seed in seeds:
        descent, values = start(seed), []
        for mark in marks:
            while descent.number < mark:
                descent.step()
            values.append(measure(descent))
        runs.append(values)
    return marks, np.array(runs)


def experiments():
    figure, (left, right) = panels(2)
    header("Experiment", "Steps", "Median loss", "Lowest", "Highest")
    least = slides.exponential(7)[1] / 2
    for label, sampling, count in (
        ("70 Gaussian samples", "plain", 70),
        ("7 optimal samples", "optimal", 7),
    ):
        parts = {"projection": "sgd", "sampling": sampling, "samples": count, "step": "decreasing"}
        marks, runs = traces(lambda seed, p=parts: slides.hermite(seed, **p), slides.within, 10_000)
        band(left, marks, runs / 2 + least, label)
        row(f"exp, {label}", marks[-1], *np.percentile(runs[:, -1] / 2 + least, [50, 0, 100]))
    left.axhline(least, color="black", linestyle=":", label=f"least loss, {least:.1e}")
    left.set(xlabel="step", ylabel="loss", title="exp(x), 7 Hermite polynomials")
    sgd = {"projection": "sgd", "sampling": "plain"}
    for label, parts in {
        "SGD": sgd | {"step": "decreasing"},
        "SGD, adaptive step": sgd,
        "NGD, optimal samples": {},
    }.items():
        marks, runs = traces(
            lambda seed, p=parts: slides.shallow(seed, **p), natural.Descent.validate, 500
        )
        band(right, marks, runs, label)
        row(f"sin, {label}", marks[-1], *np.percentile(runs[:, -1], [50, 0, 100]))
    right.set(xlabel="step", ylabel="loss", title="sin 2πx, 20 ReLU² units")
    save(figure, "slides")


def theory():
    header("D = 7, n = 7", "Theory", "Measured", "Standard error")
    parts, (y,) = {"projection": "quasi", "step": "constant", "samples": 7}, slides.NORMAL.x
    exact = np.array([0, 3, 0, 6**0.5, 0, 0, 0])

    def error(descent):
        return np.square(descent.model.parameters.numpy() - exact).sum() / 15

    ratios = traces(
        lambda seed: slides.hermite(seed, target=y**3, **parts), error, 1, range(10_000)
    )[1]
    row(
        "Contraction a step",
        f"{6 / 13:.4f}",
        f"{ratios.mean():.4f}",
        f"{scipy.stats.sem(ratios)[0]:.4f}",
    )
    levels = []
    for seed in SEEDS:
        descent, own = slides.hermite(seed, **parts), []
        for _ in range(3100):
            descent.step()
            own.append(1 + slides.within(descent) / slides.exponential(7)[1])
        levels.append(np.mean(own[100:]))
    row(
        "Loss over its minimum",
        f"{1 + 7 / 13:.3f}",
        f"{np.mean(levels):.3f}",
        f"{scipy.stats.sem(levels):.3f}",
    )


class Flat(natural.Distance):
    """``r⁴ / (1 + r²) / 2`` of the misfit: smooth, but too flat at its minimum to be PL."""

    def at(self, model, unit):
        return _Flat(self.field.at(unit)[:, None])


class _Flat(natural.Quadratic):
    def __init__(self, targets):
        self.targets = targets

    def gradient(self, values):
        r = values - self.targets
        return r - r / (1 + r**2) ** 2

    def integrand(self, values):
        squares = (values - self.targets)[:, 0] ** 2
        return squares**2 / (1 + squares) / 2


def rates():
    """The best case has its target in the space. In the worst the gradient never lies in it."""
    header("Assumption", "Case", "Step", "Bound", "Measured")
    (y,), nodes = slides.NORMAL.x, np.polynomial.hermite_e.hermegauss(40)
    unit = slides.NORMAL.to_unit(nodes[0][1:-1, None], torch.ones(1).double())
    weights = torch.from_numpy(nodes[1][1:-1] / nodes[1].sum())

    def slope(descent):
        model = descent.model
        gradient = descent.loss.at(model, unit).gradient(model.values(unit))
        return float(
            model.tangent().design(unit).adjoint(weights[:, None] * gradient).square().sum()
        )

    for name, kind, case, power, bound in (
        ("L-smooth", Flat, "best", 0.0, "t^-1"),
        ("L-smooth", Flat, "worst", 0.6, "t^-0.4"),
        ("PL", natural.Distance, "best", 0.0, "exp(-0.77 t)"),
        ("PL", natural.Distance, "worst", 0.9, "t^-0.9"),
    ):
        scheme = natural.Scheme(projection="quasi", samples=7, step=natural.Decreasing(power=power))
        loss = kind(y**3 if case == "best" else y**7 / 30, slides.NORMAL)
        linear = case + name == "bestPL"

        def start(seed, loss=loss, scheme=scheme):
            return natural.Descent(natural.Linear(slides.NORMAL, 6), loss, scheme, seed)

        marks, runs = traces(start, slope, *((8, range(1000)) if linear else (2000, SEEDS)))
        mean, late = runs.mean(0), marks >= (1 if linear else 100)
        fitted = np.polyfit((marks if linear else np.log(marks))[late], np.log(mean[late]), 1)[0]
        row(
            name,
            case,
            f"t^-{power}" if power else "constant",
            bound,
            f"exp({fitted:.2f} t)" if linear else f"t^{fitted:.2f}",
        )


def stability():
    figure, (left, right) = panels(2)
    counts = np.unique(np.geomspace(12, 10_000, 16).astype(int))
    least = slides.exponential(10)[1]
    header(
        "Sampling, 10 Hermite polynomials",
        *(f"{what}, n = {n}" for n in counts[[5, -1]] for what in ("Error", "RIP")),
    )
    for sampling in ("optimal", "plain"):
        runs = np.empty((2, 30, len(counts)))
        for seed, k in np.ndindex(runs.shape[1:]):
            descent = slides.hermite(seed, 10, samples=int(counts[k]), sampling=sampling)
            descent.step()
            runs[:, seed, k] = np.sqrt(slides.within(descent) + least) / np.e, descent.notes["rip"]
        band(left, counts, runs[0], sampling)
        band(right, counts, runs[1], sampling)
        row(sampling, *np.median(runs, 1)[:, [5, -1]].T.ravel())
    left.axhline(least**0.5 / np.e, color="black", linestyle=":", label="best approximation")
    right.axhline(0.5, color="black", linestyle=":", label="stable")
    left.set(xlabel="samples n", ylabel="relative L2 error", title="exp(x), 10 Hermite polynomials")
    right.set(xlabel="samples n", ylabel="RIP constant")
    save(figure, "stability")


if __name__ == "__main__":
    for job in (stability, theory, rates, experiments):
        if wanted(job.__name__):
            job()

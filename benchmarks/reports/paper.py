"""Rerun the paper's Tables 1 to 3 and draw its Figures 1 and 2, with its settings and with ours."""

import argparse
from functools import partial
from pathlib import Path

import torch
from matplotlib.figure import Figure

import tnpde as tn
from benchmarks.reports.table import header, row, timed

FAMILY = [tn.problems.bubble(a).source for a in range(10, 101, 10)]
EXPERIMENTS = {  # name: (the problem, the training sources if they are not its own)
    "Table 1": (tn.problems.bubble(15), None),
    "Figure 1": (tn.problems.bubble(15), FAMILY),
    "Tables 2 and 3, d = 2": (tn.problems.sines(2), None),
    "Tables 2 and 3, d = 3": (tn.problems.sines(3), None),
    "Tables 2 and 3, d = 4": (tn.problems.sines(4), None),
}
FIGURES = {"Figure 1": "paper-figure-1.png", "Tables 2 and 3, d = 2": "paper-figure-2.png"}
PAPER = {"activation": "relu3", "boundary": "penalty", "raw_inputs": True}


def dense(model, samples, box, **shape):
    return model(box, grid=tn.Grid.random(box, samples, [range(box.dim)]), **shape, **PAPER)


def train(points, box, groups=None, **shape):
    return tn.DecGreenNetTT(box, grid=tn.Grid.random(box, points, groups), **shape, **PAPER)


green, nonlinear = partial(dense, tn.DecGreenNet), partial(dense, tn.DecGreenNetNL)

# (experiment, model): (what builds it as the paper does, the boundary weight, the published error)
PUBLISHED = {
    ("Table 1", "PINN"): (partial(tn.PINN, hidden=[64] * 2, **PAPER), 10, 1.07e-3),
    ("Table 1", "DecGreenNet"): (
        partial(green, 100, rank=5, trunk=[128] * 3, hidden=[16] * 3),
        10,
        7.79e-4,
    ),
    ("Table 1", "DecGreenNet-NL"): (
        partial(nonlinear, 100, rank=5, trunk=[256] * 2, hidden=[32] * 3, output=[8]),
        1,
        8.13e-3,
    ),
    ("Table 1", "DecGreenNet-TT"): (
        partial(train, 10, rank=6, ranks=3, trunk=[512] * 2, hidden=[[64] * 3, [64] * 2]),
        10,
        4.90e-4,
    ),
    ("Figure 1", "DecGreenNet-TT"): (
        partial(train, 10, rank=3, ranks=2, trunk=[512] * 5, hidden=[[64] * 3, [64] * 2]),
        10,
        None,
    ),
    ("Tables 2 and 3, d = 2", "DecGreenNet"): (
        partial(green, 100, rank=5, trunk=[128] * 5, hidden=[64] * 4),
        10,
        0.0147,
    ),
    ("Tables 2 and 3, d = 2", "DecGreenNet-TT"): (
        partial(train, 10, rank=3, ranks=2, trunk=[256] * 3, hidden=[64] * 2),
        10,
        0.02259,
    ),
    ("Tables 2 and 3, d = 3", "DecGreenNet"): (
        partial(green, 1000, rank=10, trunk=[512] * 5, hidden=[256] * 3),
        1,
        0.7859,
    ),
    ("Tables 2 and 3, d = 3", "DecGreenNet-TT"): (
        partial(
            train, 10, rank=12, ranks=6, trunk=[512] * 4, hidden=[[128] * 2, [64] * 3, [64] * 2]
        ),
        1,
        0.34718,
    ),
    ("Tables 2 and 3, d = 4", "DecGreenNet"): (
        partial(green, 2000, rank=5, trunk=[512] * 4, hidden=[128] * 4),
        1,
        0.5682,
    ),
    ("Tables 2 and 3, d = 4", "DecGreenNet-TT-C"): (
        partial(
            train,
            200,
            groups=[[0, 1], [2, 3]],
            rank=32,
            ranks=6,
            trunk=[512] * 3,
            hidden=[[256] * 2, [128] * 3],
        ),
        1,
        0.2923,
    ),
}


def ours(name, box):
    """The default trains, and small sine networks for the others. The boundary is built in."""
    small = {"activation": "sin"}
    grid = tn.Grid.sobol(box, 32, [range(box.dim)])
    if name == "DecGreenNet-TT-C":
        return tn.DecGreenNetTT(box, groups=[[0, 1], *([list(range(2, box.dim))] * (box.dim > 2))])
    return {
        "PINN": lambda: tn.PINN(box, [24, 24], **small),
        "MOD-Net": lambda: tn.MODNet(
            box, [24, 24], tn.Grid.sobol(box, 8, [range(box.dim)]), **small
        ),
        "DecGreenNet": lambda: tn.DecGreenNet(box, 2, [24, 24], [8], grid, **small),
        "DecGreenNet-NL": lambda: tn.DecGreenNetNL(box, 2, [24, 24], [8], [2], grid, **small),
        "DecGreenNet-TT": lambda: tn.DecGreenNetTT(box),
    }[name]()


def runs(experiment, options):
    """Each model's name, settings, published error, and how to train it."""
    problem, family = EXPERIMENTS[experiment]
    box = problem.pde.domain
    for name in (
        "PINN",
        "MOD-Net",
        "DecGreenNet",
        "DecGreenNet-NL",
        "DecGreenNet-TT",
        "DecGreenNet-TT-C",
    ):
        if (experiment, name) in PUBLISHED:
            build, penalty, published = PUBLISHED[experiment, name]
            model = build(box).float()
            large = sum(p.numel() for p in model.parameters()) > 500_000
            steps = options.large_steps if large else options.steps
            method = tn.Training(
                torch.optim.Adam, tn.Residual(1024, penalty), steps, patience=steps
            )
            yield name, f"paper, {steps} steps", published, model, method
        if not (family and name == "PINN"):
            model = ours(name, box)
            if isinstance(model, tn.DecGreenNetTT):
                yield name, "ours", None, model, tn.Training(tn.Alternating(1e-5))
            else:
                points = 64 if family else 512
                yield (
                    name,
                    "ours",
                    None,
                    model,
                    tn.Training(tn.GaussNewton(), tn.Residual(points), options.newton_steps),
                )


def draw(problem, models, path):
    """The exact solution, and for each model its solution above its error."""
    (low, high), _ = problem.pde.domain.intervals
    line = torch.linspace(low, high, 101, dtype=torch.float64)
    points = torch.cartesian_prod(line, line)
    exact = problem.exact(points)
    figure = Figure(figsize=(2.5 * (len(models) + 1), 4.6), layout="constrained")
    panels = figure.subplots(2, len(models) + 1, sharex=True, sharey=True)
    images = [(panels[0, 0], "exact", exact, "viridis")]
    for column, (title, model) in enumerate(models.items(), 1):
        values = model(points, problem.source).detach().double()
        images += [
            (panels[0, column], title, values, "viridis"),
            (panels[1, column], "absolute error", (values - exact).abs(), "magma"),
        ]
    for panel, title, values, colours in images:
        image = panel.imshow(
            values.view(101, 101).T.numpy(), origin="lower", extent=(low, high) * 2, cmap=colours
        )
        figure.colorbar(image, ax=panel, shrink=0.7, format="%.1g")
        panel.set_title(title, fontsize=9)
    panels[1, 0].axis("off")
    figure.supxlabel("x")
    figure.supylabel("y")
    figure.savefig(path, dpi=70)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--steps", type=int, default=500, help="Adam steps with the paper's settings"
    )
    parser.add_argument(
        "--large-steps", type=int, default=100, help="the same, above 500,000 parameters"
    )
    parser.add_argument("--newton-steps", type=int, default=60, help="Gauss-Newton steps with ours")
    parser.add_argument("--images", type=Path, default=Path("docs/images"))
    options = parser.parse_args()
    for experiment, (problem, family) in EXPERIMENTS.items():
        print(f"\n### {experiment}")
        header("Model", "Settings", "Published", "RMSE", "Relative L2", "Seconds")
        row("u = 0", "", "", *problem.errors(lambda p: 0 * p[:, 0]), "")
        models = {}
        for name, settings, published, model, method in runs(experiment, options):
            sources = family or [problem.source]
            _, seconds = timed(tn.train, model, problem.pde, sources, method=method)
            rmse, relative = problem.errors(partial(model, source=problem.source))
            row(name, settings, str(published or ""), rmse, relative, seconds)
            models[f"{name}\n{settings}"] = model
        if experiment in FIGURES:
            draw(problem, models, options.images / FIGURES[experiment])


if __name__ == "__main__":
    main()

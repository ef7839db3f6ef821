"""Five diffusion coefficients in five dimensions, from 200 readings with 1% noise."""

import sympy as sp
import torch
from matplotlib.figure import Figure

import tnpde as tn

box, symbols = tn.Box([(0, 1)] * 5), sp.symbols("a:5")
pde, points = tn.PDE(box, diffusion=list(symbols)), box.sample(200)


def readings(logs):
    values = dict(zip(symbols, logs.exp(), strict=True))
    return tn.solve(pde, 1, tol=1e-4, values=values)(points)


truth = torch.tensor([0.5, 0.8, 1.0, 1.5, 2.5], dtype=torch.float64).log()
data = readings(truth) * (1 + 0.01 * torch.randn(200, generator=torch.Generator().manual_seed(0)))

logs = torch.zeros_like(truth, requires_grad=True)
optimizer = torch.optim.LBFGS([logs], tolerance_grad=1e-4, line_search_fn="strong_wolfe")


def misfit():
    optimizer.zero_grad()
    loss = (readings(logs) / data - 1).square().sum() / 20
    loss.backward()
    return loss


optimizer.step(misfit)

# The noise alone leaves each coefficient this uncertain.
jacobian = torch.autograd.functional.jacobian(lambda own: readings(own).log(), logs)
deviations = 0.01 * (jacobian.T @ jacobian).inverse().diagonal().sqrt()
found = logs.detach()
print("coefficients", found.exp(), "\nerrors in deviations", (found - truth) / deviations)
assert ((found - truth).abs() < 3 * deviations).all()

figure = Figure(figsize=(4.1, 3.4), layout="constrained")
panel = figure.subplots()
panel.errorbar(truth.exp(), 100 * (found - truth), 200 * deviations, fmt="o", capsize=3)
panel.axhline(0, color="black", linewidth=0.5)
panel.set(xlabel="true coefficient", ylabel="error of the fit, %", title="bars: two deviations")
figure.savefig("inverse.png", dpi=80)

"""Bratu's equation -u'' = e^u has two solutions, and with a factor of 4 it has none."""

import sympy as sp

import tnpde as tn

line = tn.Box([(0, 1)])
(x,) = line.x
pde = tn.PDE(line, nonlinearity=lambda u: -sp.exp(u))

lower, upper = tn.solve(pde, tol=1e-8), tn.solve(pde, tol=1e-8, guess=16 * x * (1 - x))
assert abs(lower([[0.5]]) - 0.14053921440) < 1e-8
try:
    tn.solve(tn.PDE(line, nonlinearity=lambda u: -4 * sp.exp(u)))
except tn.AccuracyError as error:
    print(error)

figure, points = tn.plot(upper), line.sample(200).sort(0).values
figure.axes[0].plot(points, lower(points))
figure.axes[0].legend(["from the guess", "from N = 0"])
figure.savefig("bratu.png", dpi=80)

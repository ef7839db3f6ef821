"""The lowest states of the Hénon-Heiles potential."""

import sympy as sp

import tnpde as tn

box = tn.Box([(-6, 6)] * 2)
x, y = box.x
pde = tn.PDE(box, reaction=x**2 + y**2 + x * (y**2 - x**2 / 3) / (2 * sp.sqrt(5)))

values, states = tn.eigs(pde, k=4)
print(values / 2)
assert abs(values[3] / 2 - 2.956242990) < 1e-8

tn.plot(states[3]).savefig("vibrations.png", dpi=80)

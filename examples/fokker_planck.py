"""The density of an Ornstein-Uhlenbeck process in nine dimensions, as it drifts to the origin."""

import math

import sympy as sp

import tnpde as tn

box = tn.Box([(-10, 10)] * 9)
pde = tn.PDE(box, advection=[-x / 2 for x in box.x], reaction=-9 / 2)  # u_t = Δu + div(x u / 2)
start = [4, -3, *[0] * 7]
initial = sp.Mul(
    *(sp.exp(-((x - c) ** 2)) / sp.sqrt(sp.pi) for x, c in zip(box.x, start, strict=True))
)

trajectory = tn.evolve(pde, initial, t_end=4)
mean = (trajectory.at(2) * tn.fit(box.x[0], box)).integral()
print(f"{trajectory}\nmean of x0 at t = 2: {mean:.6f}")
assert abs(mean - 4 / math.e) < 1e-5

tn.plot(trajectory).savefig("fokker_planck.png", dpi=60)

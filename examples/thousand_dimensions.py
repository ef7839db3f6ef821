"""Solve -Δu = 1 in a thousand dimensions."""

import math

import tnpde as tn

box = tn.Box([(0, 1)] * 1000)
u = tn.solve(tn.PDE(box), 1, tol=1e-6)
print(u)

# The mean of u is ∫ m(t)^d dt, where m is the mean of the one-axis heat solution from one. In
# this dimension only early times count, at which m = 1 - 4 √(t / π).
exact = math.pi / (8 * 1001 * 1002)
print(f"mean {float(u.integral()):.9e}, exactly {exact:.9e}")
assert math.isclose(u.integral(), exact, rel_tol=1e-5)

"""Heat in an L-shaped plate with three inclusions of unknown conductivity."""

import scipy.stats
import skfem
import sympy as sp

import tnpde as tn

mesh = tn.Mesh(skfem.MeshTri.init_lshaped().refined(2))
parameters = tn.Parameters([scipy.stats.uniform(0.2, 1.8)] * 3)
x, y = mesh.x
squares = [
    (abs(x - a) < 0.25) & (abs(y - b) < 0.25) for a, b in ((-0.5, -0.5), (-0.5, 0.5), (0.5, -0.5))
]
diffusion = sp.Piecewise(*zip(parameters.symbols, squares, strict=True), (1, True))

u = tn.solve(tn.PDE(mesh, diffusion, parameters=parameters), 1, tol=2e-3)
heat = u.integrate(mesh.x)
first = heat.sobol().first
print(f"total heat {float(heat.mean()):.4f} ± {float(heat.variance()) ** 0.5:.4f}")
print("Sobol indices", first)
assert abs(first[1] - first[2]) < 1e-2  # the two arms mirror each other

tn.plot(u, ["mean", "deviation"]).savefig("random_diffusion.png", dpi=80)

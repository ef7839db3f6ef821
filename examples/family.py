"""Learn a Green's function for a family of sources, and apply it to one that it has not seen."""

import numpy as np
import sympy as sp
import torch
from matplotlib.figure import Figure

import tnpde as tn

box = tn.Box([(0, 1)] * 8)
pde = tn.PDE(box)  # -Δu = g, and u = 0 on the boundary


def source(sharpness):
    centres = np.linspace(0.35, 0.65, 8)
    return sp.exp(-sharpness * sp.Add(*((x - c) ** 2 for x, c in zip(box.x, centres, strict=True))))


G = tn.learn(pde, [source(a) for a in np.linspace(1, 20, 24)], tol=1e-4)
u = G(source(13.7))

reference = tn.solve(pde, source(13.7), tol=1e-8)
error = float((u - reference).norm() / reference.norm())
print(f"{G}\nrelative L2 error on an unseen source: {error:.1e} (estimated {u.error_estimate:.1e})")
assert error < 1e-4

line = torch.linspace(0, 1, 101, dtype=torch.float64)
points = torch.full((101 * 101, 8), 0.5, dtype=torch.float64)
points[:, [0, 7]] = torch.cartesian_prod(line, line)
figure = Figure(figsize=(8, 3.3), layout="constrained")
images = {"learned solution": u(points), "error": u(points) - reference(points)}
for panel, (title, values) in zip(figure.subplots(1, 2), images.items(), strict=True):
    figure.colorbar(
        panel.imshow(values.view(101, 101).T.numpy(), origin="lower", extent=(0, 1, 0, 1))
    )
    panel.set(title=title, xlabel="x0", ylabel="x7")
figure.suptitle("An unseen source at d = 8, with the other axes at 1/2")
figure.savefig("family.png", dpi=90)
print("wrote family.png")

"""Build the paper's model by hand, and choose how it trains."""

import tnpde as tn

problem = tn.problems.bubble(a=15)
box = problem.pde.domain
model = tn.DecGreenNetTT(box, rank=6, ranks=3, trunk=[16, 16], grid=tn.Grid.random(box, 10))
method = tn.Training(tn.GaussNewton(), tn.Residual(points=256), steps=30)
history = tn.train(model, problem.pde, [problem.source], method=method)

rmse, relative = problem.errors(lambda points: model(points, problem.source))
print(f"{history}\nRMSE {rmse:.1e}, relative L2 error {relative:.1e}")
assert relative < 1e-4

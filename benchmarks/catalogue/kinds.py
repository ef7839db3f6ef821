"""Every kind of generated problem, and how many of each the sweep draws."""

import zlib
from functools import partial

import numpy as np

from benchmarks.catalogue import generated
from benchmarks.catalogue import generated_contrasts as contrasts
from benchmarks.catalogue import generated_diffusions as diffusions
from benchmarks.catalogue import generated_drifts as drifts
from benchmarks.catalogue import generated_equations as equations
from benchmarks.catalogue import generated_fits as fits
from benchmarks.catalogue import generated_goals as goals
from benchmarks.catalogue import generated_high as high
from benchmarks.catalogue import generated_local as local
from benchmarks.catalogue import generated_meshes as meshes
from benchmarks.catalogue import generated_trains as trains
from benchmarks.catalogue import generated_unbounded as unbounded
from benchmarks.catalogue.generated_mesh_equations import mesh_equations
from benchmarks.catalogue.generated_points import point_sources
from benchmarks.catalogue.generated_subdomains import subdomains

GENERATORS = {
    "mesh": (meshes.steady, 70),
    "mesh-eigen": (meshes.eigen, 35),
    "mesh-time": (meshes.in_time, 30),
    "mesh-random": (meshes.with_parameters, 30),
    "mesh-random-time": (meshes.in_time_with_parameters, 20),
    "mesh-subdomains": (subdomains, 40),
    "mesh-equations": (mesh_equations, 48),
    "mesh-points": (partial(point_sources, meshed=True), 40),
    "points": (partial(point_sources, meshed=False), 40),
    "fit-expression": (fits.peaked_expression, 25),
    "fit-callable": (fits.callable_target, 25),
    "fit-scattered": (fits.scattered_data, 25),
    "fit-gridded": (fits.gridded_data, 25),
    "singular": (equations.singular, 40),
    "quasilinear": (equations.quasilinear, 40),
    "system": (equations.system, 40),
    "complex": (equations.complex_valued, 40),
    "wave": (equations.wave, 40),
    "fourth-order": (equations.fourth_order, 40),
    "density": (equations.density, 40),
    "weighted-eigen": (equations.weighted_eigen, 40),
    "layers": (contrasts.layers, 55),
    "barrier": (contrasts.barrier, 45),
    "turning-point": (contrasts.turning_point, 30),
    "degenerate": (contrasts.degenerate, 35),
    "drift": (drifts.enclosed, 24),
    "drift-time": (drifts.carried, 24),
    "local-space": (local.in_space, 50),
    "local-time": (local.in_time, 30),
    "high-torsion": (high.torsion, 35),
    "high-source": (high.gaussian_source, 25),
    "high-time": (high.heat_flow, 25),
    "high-coupled": (high.coupled, 10),
    "unbounded": (unbounded.steady, 25),
    "unbounded-plume": (unbounded.plume, 15),
    "unbounded-time": (unbounded.in_time, 20),
    "unbounded-density": (unbounded.density, 20),
    "unbounded-eigen": (unbounded.eigen, 10),
    "goal": (goals.bounded, 40),
    "goal-unbounded": (goals.unbounded, 40),
    "control": (diffusions.control, 50),
    "options": (diffusions.options, 30),
    "trains-system": (trains.system, 12),
    "trains-complex": (trains.complex_valued, 12),
    "trains-quasilinear": (trains.quasilinear, 12),
    "trains-degenerate": (trains.degenerate, 12),
    "trains-fourth-order": (trains.fourth_order, 12),
    "trains-wave": (trains.wave, 12),
    "trains-density": (trains.density, 12),
}
COUNTS = {"linear": 240, "random": 40, "time": 50, "semilinear": 30, "eigen": 40} | {
    kind: count for kind, (_, count) in GENERATORS.items()
}


def drawn(kind, seed):
    """The ``Trial`` of that kind and seed."""
    if kind in generated.KINDS:
        return generated.trial(seed, kind)
    return GENERATORS[kind][0](np.random.default_rng([seed, zlib.crc32(kind.encode())]))

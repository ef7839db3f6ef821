"""Two generated problems of each kind, and the references and the judge that the sweep rests on."""

from functools import partial

import numpy as np
import pytest
import scipy.stats as stats
import sympy as sp

import tnpde as tn
from benchmarks.catalogue import heat
from benchmarks.catalogue.bricks import Brick, Side
from benchmarks.catalogue.closed_forms import closed_form
from benchmarks.catalogue.kinds import COUNTS, drawn
from benchmarks.catalogue.trials import Trial, judged
from benchmarks.reports import sweep

SEEDS = {
    "linear": [1],
    "random": [1],
    "time": [1],
    "semilinear": [1],
    "eigen": [1],
    "mesh": [0, 1],
    "mesh-eigen": [0, 1],
    "mesh-time": [0, 1],
    "mesh-random": [3],
    "mesh-random-time": [1],
    "mesh-subdomains": [0, 1],
    "mesh-equations": [1],
    "mesh-points": [2, 10],
    "points": [2],
    "fit-expression": [0],
    "fit-callable": [0, 1],
    "fit-scattered": [0, 1],
    "fit-gridded": [0, 1],
    **dict.fromkeys(["singular", "quasilinear", "system", "complex", "wave"], (0,)),
    **dict.fromkeys(["fourth-order", "density", "weighted-eigen"], (0,)),
    "layers": [0, 2],
    "barrier": [0, 1],
    "turning-point": [0, 1],
    "degenerate": [0, 1],
    "drift": [0, 10],
    "drift-time": [5],
    "local-space": [0, 1],
    "local-time": [1],
    "high-torsion": [0, 1],
    "high-source": [0],
    "high-time": [0],
    "high-coupled": [1],
    "unbounded": [2],
    "unbounded-plume": [0],
    "unbounded-time": [0],
    "unbounded-density": [0],
    "unbounded-eigen": [0],
    "goal": [0],
    "goal-unbounded": [0],
    "control": [0],
    "options": [0],
    "trains-system": [1],
    "trains-complex": [],  # these three are in tests/solver/discretisation/trains
    "trains-fourth-order": [],
    "trains-wave": [],
    "trains-quasilinear": [0],
    "trains-degenerate": [0],
    "trains-density": [1],
}


@pytest.mark.parametrize(("kind", "seed"), [(kind, s) for kind in COUNTS for s in SEEDS[kind]])
def test_a_generated_problem_keeps_the_contract(kind, seed):
    outcome = judged(partial(drawn, kind, seed), time_limit=60)
    assert outcome.within_contract, sweep.described(outcome)
    if outcome.well_conditioned:
        assert outcome.solved and outcome.error is not None, sweep.described(outcome)


@pytest.mark.parametrize(("dim", "centre"), [(2, 0.0736714), (100, 0.014830), (1000, 0.009751)])
def test_the_torsion_reference_holds_at_the_centre(dim, centre):
    cube = Brick([Side(tuple(range(dim)))] if dim > 3 else [Side((i,)) for i in range(dim)])
    release = heat.steady(cube, [heat.Step()] * len(cube.sides), 1, 0)
    probes = heat.superposed(cube, [release]).probes
    assert probes["centre"][1] == probes["peak"][1] == pytest.approx(centre, abs=5e-7)


@pytest.mark.parametrize("dim", [30, 1000])
def test_the_reference_conserves_mass_between_insulated_faces(dim):
    brick, bell = Brick([Side(tuple(range(dim)), "NN", length=5)]), heat.Bell(0.3, 0.08)
    mass = (5 * bell.width * np.sqrt(2 * np.pi) * np.diff(stats.norm(*bell).cdf([0, 1]))[0]) ** dim
    reference = heat.superposed(brick, [heat.steady(brick, [bell], 1, 2.0)], reaction=2.0)
    assert reference.integral == pytest.approx(mass / 2, rel=1e-9)


def test_a_closed_form_has_its_integral_and_variance():
    law = stats.gamma(3, scale=0.5)
    box = tn.PDE(tn.Box([(0, 1), (0, 2)]), parameters=tn.Parameters([law])).box
    x, y, a = box.x
    reference = closed_form(a * (x + y) * sp.exp(x), box, laws=[law])
    assert reference.integral == pytest.approx(2 * np.e * law.mean(), rel=1e-12)
    assert reference.variance == pytest.approx(4 * np.e**2 * law.var(), rel=1e-12)


def test_the_judge_tells_wrong_results_from_wrong_readings_refusals_and_failures():
    box = tn.Box([(0, 1)])
    (x,) = box.x
    right = closed_form(1 + x, box)

    def outcome(target, reference=right, tol=1e-6):
        return judged(lambda: Trial("", 1e-6, lambda _: [(tn.fit(target, box, tol), reference)]))

    assert outcome(1 + x).solved and outcome(1 + x).within_contract
    assert outcome(1.00001 + x).wrong and not outcome(1.00001 + x).wrong_readings
    assert set(outcome(1.001 + x).wrong_readings) == {"peak", "centre", "integral"}
    assert not outcome(1 + x, right._replace(integral=1.501)).within_contract
    refused, failed = outcome(1 + x, tol=1e-20), outcome("x")
    assert refused.refusal and refused.within_contract and not refused.solved
    assert failed.failure and not failed.within_contract


def test_the_report_prints_a_line_a_problem_and_a_row_a_kind(capsys):
    assert sweep.main(["--kind", "mesh-eigen", "--start", "1", "--count", "1"]) == 0
    printed = capsys.readouterr().out
    assert printed.startswith("mesh-eigen    1") and "| `mesh-eigen` | 1 | 1 | 1 | 0 |" in printed


def test_layers_whose_rounding_both_levels_share_are_solved_or_refused():
    outcome = judged(partial(drawn, "layers", 50), time_limit=60)
    assert outcome.within_contract, sweep.described(outcome)

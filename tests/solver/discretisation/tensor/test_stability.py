"""Problems on which two levels could agree on a wrong answer, or on one answer of many."""

import numpy as np
import pytest
import scipy.integrate
import scipy.stats
import sympy as sp
from scipy.integrate import quad
from scipy.special import erfi

import tnpde as tn
from benchmarks.catalogue.references import true_error
from tnpde.core.context import Context
from tnpde.solver.discretisation.tensor.tensor_product import TensorProduct

LINE, SQUARE = tn.Box([(0, 1)]), tn.Box([(0, 1)] * 2)
x, y = SQUARE.x


def across_a_turning_point(diffusion, at):
    ends = erfi((np.array([0, at, 1]) - 0.45) / np.sqrt(2 * diffusion))
    return (ends[1] - ends[0]) / (ends[2] - ends[0])


def turning_point(diffusion, coupled):
    factor, ends = 1 + y, tn.Dirichlet(x)
    if coupled:
        return tn.PDE(SQUARE, diffusion * factor, [(x - 0.45) * factor, 0], bc=[ends, tn.Neumann()])
    return tn.PDE(LINE, diffusion, [x - 0.45], bc=ends)


@pytest.mark.parametrize("diffusion", [0.01, 0.004])
@pytest.mark.parametrize("coupled", [False, True])
def test_a_turning_point_within_float64_is_solved(diffusion, coupled):
    u = tn.solve(turning_point(diffusion, coupled), 0)
    for at in (0.01, 0.5, 0.99):
        value = u([[at, 0.3][: 1 + coupled]]).item()
        assert value == pytest.approx(across_a_turning_point(diffusion, at), abs=1e-6)


@pytest.mark.parametrize("diffusion", [0.002, 0.0005])
@pytest.mark.parametrize("coupled", [False, True])
def test_a_turning_point_beyond_float64_is_refused(diffusion, coupled):
    with pytest.raises(tn.AccuracyError, match="eigenvalue at zero"):
        tn.solve(turning_point(diffusion, coupled), 0)


@pytest.mark.parametrize("source", [0, "sine"])
def test_a_stationary_density_is_not_unique(source):
    circle = tn.Box([(0, 2 * np.pi)])
    terms = [(-1, {x: 2}), tn.Term(sp.sin(x), outer=x)]
    with pytest.raises(tn.AccuracyError, match="stationary density"):
        tn.solve(tn.PDE.from_terms(circle, terms, tn.Periodic()), source and sp.sin(x))


def test_a_narrow_stationary_density_is_not_blamed_on_waves():
    terms = [(-1e-3, {x: 2}), tn.Term(0.5 - x, outer=x)]
    pde = tn.PDE.from_terms(LINE, terms, (tn.Robin(0.5), tn.Robin(0.5)))
    with pytest.raises(tn.AccuracyError, match="stationary density"):
        tn.solve(pde, 0)


def test_an_unexcited_resonance_of_a_coupled_operator():
    """With A = m² and u = v / m, the equation is that of the Laplacian for v."""
    m = 1 + x * y

    def pde(eigenvalue):
        return tn.PDE(SQUARE, m**2, reaction=-eigenvalue * sp.pi**2 * m**2)

    wave = sp.sin(sp.pi * x) * sp.sin(sp.pi * y)
    with pytest.raises(tn.AccuracyError, match="resonance"):
        tn.solve(pde(5), m * wave)
    assert true_error(tn.solve(pde(4.99), m * wave), wave / m / (-2.99 * sp.pi**2)) < 1e-6


def test_a_resonance_within_the_range_of_a_parameter():
    parameters = tn.Parameters([scipy.stats.uniform(5, 10)])
    pde, odd = tn.PDE(LINE, reaction=-parameters.x[0], parameters=parameters), sp.sin(2 * sp.pi * x)
    for source in (1, odd):
        with pytest.raises(tn.AccuracyError, match="resonance"):
            tn.solve(pde, source, 1e-2)


@pytest.mark.parametrize("hole", [2e-3, 2e-4, 1e-4, 1e-5])
def test_the_layer_at_a_small_insulated_hole(hole):
    ring = tn.Box([(hole, 1), (0, 2 * np.pi)])
    terms = [(x**2, {x: 2}), (x, {x: 1}), (1, {y: 2})]
    pde = tn.PDE.from_terms(ring, terms, [(tn.Neumann(), tn.Dirichlet(sp.cos(y))), tn.Periodic()])
    exact = (x + hole**2 / x) * sp.cos(y) / (1 + hole**2)
    assert true_error(tn.solve(pde, 0), exact) < 1e-6


def test_that_layer_in_a_system_of_equations():
    ring = tn.Box([(hole := 5e-5, 1), (0, 2 * np.pi)])
    u, v = ring.unknown("u"), ring.unknown("v")
    laws = [x**2 * w.diff(x, 2) + x * w.diff(x) + w.diff(y, 2) for w in (u, v)]
    inner, outer = [u.diff(x), v.diff(x)], [u - sp.cos(y), v - u]
    conditions = tuple(sp.And(*(sp.Eq(law, 0) for law in face)) for face in (inner, outer))
    pde = tn.PDE.from_equations(ring, laws, bc=[conditions, tn.Periodic()])
    exact = (x + hole**2 / x) * sp.cos(y) / (1 + hole**2)
    assert true_error(tn.solve(pde, tol=1e-7)[u], exact) < 1e-7


@pytest.mark.parametrize("contrast", [1e4, 1e8, 1e12, 1e16])
def test_a_stiff_inclusion_is_right_or_blames_rounding(contrast):
    diffusion = sp.Piecewise((contrast, (x > 0.2) & (x < 0.5)), (1, True))
    try:
        u = tn.solve(tn.PDE(LINE, diffusion, bc=tn.Dirichlet(x)), 0, 1e-4)
    except tn.AccuracyError as error:
        assert contrast > 1e8 and "rounding" in str(error)
    else:
        assert u([[0.4]]).item() == pytest.approx(0.2 / (0.7 + 0.3 / contrast), abs=1e-4)


@pytest.mark.parametrize("temperature", [0.2, 0.08, 0.05, 0.03])
def test_a_barrier_is_right_or_blames_rounding(temperature):
    diffusion = sp.exp(-(x / 5 - sp.cos(4 * sp.pi * x) / 2) / temperature)
    resistance = sp.lambdify(x, 1 / diffusion)
    exact = quad(resistance, 0, 0.4)[0] / quad(resistance, 0, 1, points=[0.25, 0.75])[0]
    try:
        u = tn.solve(tn.PDE(LINE, diffusion, bc=tn.Dirichlet(x)), 0, 1e-4)
    except tn.AccuracyError as error:
        assert temperature < 0.08 and "rounding" in str(error)
    else:
        assert u([[0.4]]).item() == pytest.approx(exact, abs=1e-4)


@pytest.mark.parametrize("coupled", [False, True])
def test_sweeps_go_on_for_the_condition_of_a_committor(coupled):
    """The drift along y does not act on the solution, but hides the barriers from the
    preconditioner."""
    box, temperature = tn.Box([(0, 1)] * 2), 0.06
    x, y = box.x
    potential = 0.35 * x + sp.cos(6 * sp.pi * x) / 2
    bc = [(tn.Dirichlet(0), tn.Dirichlet(1)), tn.Neumann()]
    pde = tn.PDE(box, temperature, [potential.diff(x), int(coupled) * x * y * (1 - y)], bc=bc)
    s = np.linspace(0, 1, 20001)
    resistance = np.exp(sp.lambdify(x, potential)(s) / temperature)
    exact = scipy.integrate.cumulative_simpson(resistance, x=s, initial=0)
    found = tn.solve(pde, 0, tol=1e-3)(np.c_[s, s[::-1]]).numpy()
    assert np.linalg.norm(found - exact / exact[-1]) < 1e-3 * np.linalg.norm(found)


def test_a_positive_peak_of_reaction_has_a_positive_preconditioner():
    box = tn.Box([(0, 1)] * 3)
    pde = tn.PDE(box, reaction=1e5 * sp.exp(-30 * sum((s - 0.5) ** 2 for s in box.x)))
    problem = TensorProduct(pde.equation, 1e-4, Context())
    system = problem.hierarchy.system(problem.spaces)
    assert system.spectrum.lowest < 0 < sum(p.values.min() for p in system.preconditioner)

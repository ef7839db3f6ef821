"""The same solves in each kind of features."""

import tnpde as tn
from benchmarks.catalogue.features import Chebyshev
from benchmarks.catalogue.stationary import CATALOGUE, measured_error
from benchmarks.reports.table import header, row, timed

NAMES = [
    "Helmholtz, d=3",
    "coupled coefficients, d=10",
    "constant source, d=10",
    "wave front, d=2",
    "thin layers, d=1",
]


KINDS = {
    "piecewise polynomials": None,
    "one polynomial": Chebyshev,
    "neural, trained": tn.Neural(),
    "neural, frozen": tn.Neural(trained=False),
}


def cell(name, features):
    problem = CATALOGUE[name][0]()

    def attempt():
        try:
            return tn.solve(
                problem.pde, problem.source, method=tn.Galerkin(features, time_limit=20)
            ), ""
        except tn.AccuracyError as error:
            return error.best, "refused: "

    (u, note), seconds = timed(attempt)
    size = max(features.size for features in u.features)
    return f"{note}{measured_error(name, u, problem.exact):.0e}, {size}, {seconds:.2g} s"


if __name__ == "__main__":
    header("Problem", *KINDS)
    for name in NAMES:
        row(name, *(cell(name, features) for features in KINDS.values()))

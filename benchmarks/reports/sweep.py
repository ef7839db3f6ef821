"""Solve generated problems, and compare each error estimate with the true error."""

import argparse
import time

import numpy as np

import tnpde as tn
from benchmarks.catalogue.generated import KINDS, checked, generated


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--start", type=int, default=0)
    parser.add_argument("--count", type=int, default=240)
    parser.add_argument("--time-limit", type=float)
    parser.add_argument("--kind", choices=KINDS, default=KINDS[0])
    options = parser.parse_args()
    rows, refused = [], 0
    for seed in range(options.start, options.start + options.count):
        case, start = generated(seed, options.kind), time.perf_counter()
        try:
            estimate, error = checked(case, method=tn.Galerkin(time_limit=options.time_limit))
        except tn.AccuracyError as refusal:
            refused += 1
            print(
                f"{seed:4} {time.perf_counter() - start:6.1f} s {case.label}: REFUSED {refusal}",
                flush=True,
            )
            continue
        seconds = time.perf_counter() - start
        rows.append((error / case.tol, estimate / max(error, 1e-16), seconds))
        figures = f"tol {case.tol:.0e}, estimate {estimate:.1e}, error {error:.1e}"
        print(
            f"{seed:4} {seconds:6.1f} s {case.label}: {figures}{' WRONG' * (error > case.tol)}",
            flush=True,
        )
    over, sharpness, seconds = np.array(rows).T
    print(f"solved {len(rows)}, refused {refused}, above tol {(over > 1).sum()}")
    print(f"largest error / tol: {over.max():.2g}")
    for name, values in (("estimate / error", sharpness), ("seconds", seconds)):
        shown = ", ".join(f"{value:.3g}" for value in np.percentile(values, [0, 10, 50, 90, 100]))
        print(f"{name}, least, 10%, median, 90%, most: {shown}")
    raise SystemExit(int((over > 1).any()))


if __name__ == "__main__":
    main()

"""Timing, and Markdown rows."""

import resource
import sys
import time


def timed(function, *arguments, **options):
    start = time.perf_counter()
    return function(*arguments, **options), time.perf_counter() - start


def row(*cells):
    def shown(cell):
        if not isinstance(cell, float):
            return str(cell)
        return f"{cell:.1e}" if cell < 5e-3 else f"{cell:.2g}" if cell < 10 else f"{cell:.0f}"

    print("| " + " | ".join(map(shown, cells)) + " |", flush=True)


def header(*cells):
    print()
    row(*cells)
    row(*["---"] * len(cells))


def wanted(name):
    """Whether a job is to run: the command line may name parts of the names."""
    return len(sys.argv) == 1 or any(part in name for part in sys.argv[1:])


def peak_gigabytes():
    """Of the whole process so far, imports included."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        1e9 if sys.platform == "darwin" else 1e6
    )

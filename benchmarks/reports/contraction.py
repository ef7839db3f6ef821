"""Draw the asv contraction suite's measurements."""

import timeit
from functools import partial

from matplotlib.figure import Figure

from benchmarks.suites.contraction import BUDGET, FullContraction, SeparableContraction

NAMES = ("dimension d", "points an axis p", "rank r")


def measured(suite, case):
    """Megabytes and milliseconds, without gradients and with the backward pass."""
    suite.setup(case)
    calls = (partial(run, case) for run in (suite.time_forward, suite.time_backward))
    times = [1e3 * min(timeit.repeat(call, number=1, repeat=3)) for call in calls]
    peaks = [peak(case) / 1e6 for peak in (suite.track_forward_bytes, suite.track_backward_bytes)]
    share = suite.track_share_of_budget(case) if isinstance(suite, FullContraction) else None
    print(
        type(suite).__name__, case, *(f"{v:.3g}" for v in (*peaks, *times)), share or "", flush=True
    )
    return peaks, times


def main():
    figure = Figure(figsize=(11, 6), layout="constrained")
    panels = figure.subplots(2, 3, sharey="row")
    for suite, name, colour in (
        (SeparableContraction(), "separable", "C0"),
        (FullContraction(), "full", "C1"),
    ):
        results = {case: measured(suite, case) for case in suite.cases}
        for k, base in enumerate(suite.base):
            cases = [c for c in results if (*c[:k], base, *c[k + 1 :]) == suite.base]
            for row in (0, 1):
                for mode, (style, label) in enumerate(
                    (("o-", "no gradients"), ("s--", "with backward"))
                ):
                    values = [results[case][row][mode] for case in cases]
                    panels[row, k].loglog(
                        [c[k] for c in cases], values, style, color=colour, label=f"{name}, {label}"
                    )
    for k, name in enumerate(NAMES):
        panels[0, k].axhline(BUDGET / 1e6, color="C1", linestyle=":", label="the full one's budget")
        panels[1, k].set_xlabel(name)
        for panel in panels[:, k]:
            panel.set_xscale("log", base=10 if k == 0 else 2)
    panels[0, 0].set_ylabel("peak tensor memory (MB)")
    panels[1, 0].set_ylabel("time (ms)")
    figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=5)
    figure.savefig("docs/images/contraction.png", dpi=80)


if __name__ == "__main__":
    main()

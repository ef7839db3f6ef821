"""The peak memory that a piece of work takes."""

import tracemalloc
from itertools import accumulate

from torch.profiler import ProfilerActivity, profile


def peak_bytes(work):
    """The most bytes that tensors made by ``work()`` held at once, on the CPU."""
    with profile(
        activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=True
    ) as profiler:
        work()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(accumulate(event.nbytes() for event in events), default=0)


def peak_array_bytes(work):
    """The same for NumPy arrays and Python objects, which the profiler does not see."""
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()

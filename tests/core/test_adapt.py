"""The adaptive loop, on attempts whose errors are given."""

import time

import pytest

import tnpde as tn
from tnpde.core.adapt import Attempt, adapt
from tnpde.core.context import Context, Deadline, check_time
from tnpde.core.estimate import Estimate


def attempts(errors, part="discretisation"):
    return (Attempt(k, Estimate(**{part: error})) for k, error in enumerate(errors))


def test_the_first_attempt_within_tol_is_returned_and_each_is_reported():
    seen = []
    assert adapt(attempts([0.1, 0.01, 1e-4, 1e-5]), 1e-3, Context(report=seen.append)) == 2
    assert seen == [0.1, 0.01, 1e-4]


@pytest.mark.parametrize(
    ("part", "cause"),
    [
        ("discretisation", "space"),
        ("algebraic", "iteration"),
        ("data", "data"),
        ("rounding", "float64"),
    ],
)
def test_a_stall_blames_the_largest_part_and_keeps_the_best(part, cause):
    with pytest.raises(tn.AccuracyError, match=f"{cause}.*loosen tol to 2e-02") as caught:
        adapt(attempts([0.1, 0.01, *[0.02] * 100], part), 1e-3, Context())
    assert caught.value.best == 1


def test_a_looser_tol_is_not_advised_where_there_is_no_digit():
    with pytest.raises(tn.AccuracyError) as caught:
        adapt(attempts([float("nan"), *[3.0] * 100]), 1e-3, Context())
    assert "loosen" not in str(caught.value) and caught.value.best > 0


def test_a_failure_counts_only_if_its_attempt_is_not_good_enough():
    attempt = Attempt("u", Estimate(1e-4), tn.AccuracyError("Bond 1 is full."))
    assert adapt([attempt], 1e-3, Context()) == "u"
    with pytest.raises(tn.AccuracyError, match="exceeds tol=1e-05: bond 1 is full"):
        adapt([attempt], 1e-5, Context())


def test_the_clock_interrupts_a_step_and_says_what_was_in_the_way(monkeypatch):
    def slow():
        yield Attempt("rough", Estimate(algebraic=0.1), size="rank 7")
        later = time.monotonic() + 20
        monkeypatch.setattr(time, "monotonic", lambda: later)
        check_time()
        yield Attempt("never", Estimate())

    context = Context(deadline=Deadline(10))
    message = "time_limit=10 s ran out while the discrete solution was converging, at rank 7"
    with pytest.raises(tn.AccuracyError, match=message) as caught, context.deadline.enforced():
        adapt(slow(), 1e-3, context)
    assert caught.value.best == "rough"
    check_time()  # nothing stays enforced

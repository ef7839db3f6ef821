"""Whole solves, with their error and rank beside their time."""

from typing import ClassVar

import tnpde as tn


class Sines:
    param_names: ClassVar = ["d", "verb"]
    params: ClassVar = [[2, 10, 100], ["solve", "learn"]]
    rounds, number, repeat, warmup_time, timeout = 1, 1, 2, 0, 120

    def setup(self, dim, verb):
        self.problem = tn.problems.sines(dim)

    def solution(self, verb):
        pde, source = self.problem.pde, self.problem.source
        return tn.solve(pde, source) if verb == "solve" else tn.learn(pde, [source])(source)

    def time_solution(self, dim, verb):
        self.solution(verb)

    def track_error(self, dim, verb):
        return self.problem.errors(self.solution(verb))[1]

    def track_rank(self, dim, verb):
        return max(self.solution(verb).ranks)

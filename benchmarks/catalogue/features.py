"""Features as a user would add them."""

import torch

import tnpde as tn


class Chebyshev(tn.Features):
    def __init__(self, size):
        self.size = size

    def values(self, x):
        return torch.cos(torch.arange(self.size) * torch.acos(2 * x - 1))

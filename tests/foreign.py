"""Plain PyTorch models that stand for user code."""

from itertools import pairwise

import torch
from torch import nn


def mlp(sizes, activation=nn.Tanh, bias=True):
    layers = []
    for n_inputs, n_outputs in pairwise(sizes):
        layers += [nn.Linear(n_inputs, n_outputs, bias), activation()]
    return nn.Sequential(*layers[:-1])


def stack_outputs(modules, *inputs):
    return torch.stack([module(*inputs) for module in modules], dim=-1)


class Stepper(nn.Module):
    """An MLP with a user-defined integrator, which is called as `integrator(net, *inputs)`."""

    def __init__(self, sizes, integrator):
        super().__init__()
        self.net = mlp(sizes)
        self.integrator = integrator

    def forward(self, inputs):
        return self.integrator(self.net, *inputs)


class Basis(nn.Module):
    def __init__(self, nets):
        super().__init__()
        self.nets = nn.ModuleList(nets)

    def forward(self, inputs):
        return stack_outputs(self.nets, inputs)


class BatchedLinear(nn.Module):
    """One linear layer of each of k nets, from `[..., n_inputs, k]` to `[..., n_outputs, k]`."""

    def __init__(self, n_inputs, n_outputs, k):
        super().__init__()
        bound = n_inputs**-0.5
        self.weight = nn.Parameter(torch.empty(k, n_outputs, n_inputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(k, n_outputs).uniform_(-bound, bound))

    def forward(self, x):
        return torch.einsum("koi,...ik->...ok", self.weight, x) + self.bias.T


class BatchedBasis(nn.Module):
    """The RK4 increments of k ReLU nets of (state, control), with each layer of all nets in one Parameter."""

    def __init__(self, sizes, k):
        super().__init__()
        self.k = k
        layers = []
        for n_inputs, n_outputs in pairwise(sizes):
            layers += [BatchedLinear(n_inputs, n_outputs, k), nn.ReLU()]
        self.net = nn.Sequential(*layers[:-1])

    def forward(self, x, u):
        dt = 0.05
        x = x.unsqueeze(-1).repeat(*[1] * x.ndim, self.k)
        u = u.unsqueeze(-1).repeat(*[1] * u.ndim, self.k)
        derivatives = [self.net(torch.cat([x, u], dim=-2))]
        for fraction in 0.5, 0.5, 1.0:
            derivatives.append(self.net(torch.cat([x + fraction * dt * derivatives[-1], u], dim=-2)))
        return dt / 6 * (derivatives[0] + 2 * (derivatives[1] + derivatives[2]) + derivatives[3])

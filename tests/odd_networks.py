"""Torch modules that are more than their trainable weights, and a seeded family made of them."""

import functools
import random
import warnings

import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

WIDTH = 6


class Projection(nn.Module):
    """A fixed random matrix, as a plain attribute or as a buffer that is not saved."""

    def __init__(self, as_buffer=False):
        super().__init__()
        if as_buffer:
            self.register_buffer("matrix", torch.randn(WIDTH, WIDTH), persistent=False)
        else:
            self.matrix = torch.randn(WIDTH, WIDTH)

    def forward(self, x):
        return (x @ self.matrix).tanh()


class Bounded(nn.Linear):
    def forward(self, x):
        self.weight.data = self.weight.data.clamp(-0.3, 0.3)
        return super().forward(x)


class Tied(nn.Module):
    """By one Parameter, or by two that share their storage."""

    def __init__(self, by_storage=False):
        super().__init__()
        self.first, self.second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.second.weight = (
            nn.Parameter(self.first.weight.data) if by_storage else self.first.weight
        )

    def forward(self, x):
        return self.second(self.first(x).tanh())


class ThroughLambda(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(WIDTH, WIDTH)
        self.call = lambda x: self.layer(x).tanh()

    def forward(self, x):
        return self.call(x)


class InDtype(nn.Linear):
    def forward(self, x):
        return super().forward(x.to(self.weight.dtype)).float()


class Attention(nn.Module):
    """With an infinite buffer, a cache that changes shape, and a layer that it never uses."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mask", torch.tensor([0.0] * (WIDTH - 1) + [-torch.inf]))
        self.latest, self.unused = torch.zeros(0), nn.Linear(1, 1)

    def forward(self, x):
        weights = (x + self.mask).softmax(dim=1)
        self.latest = weights.detach()
        return x * weights


class SparseRows(nn.Embedding):
    def forward(self, x):
        return x + super().forward((x[:, 0] > 0).long())


def pretrained():
    """Frozen and left in eval mode, with statistics of its own."""
    part = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.Dropout(0.5))
    part[1].running_mean.normal_()
    return part.requires_grad_(False).eval()


def old_weight_norm():
    with warnings.catch_warnings(action="ignore"):
        return nn.utils.weight_norm(nn.Linear(WIDTH, WIDTH))


PARTS = {
    "dropout": lambda: nn.Dropout(0.3),
    "batch_norm": lambda: nn.BatchNorm1d(WIDTH),
    "attribute": Projection,
    "unsaved_buffer": lambda: Projection(as_buffer=True),
    "rebound": lambda: Bounded(WIDTH, WIDTH),
    "tied": Tied,
    "tied_storage": lambda: Tied(by_storage=True),
    "lambda": ThroughLambda,
    "float64": lambda: InDtype(WIDTH, WIDTH).double(),
    "attention": Attention,
    "sparse": lambda: SparseRows(2, WIDTH, sparse=True),
    "pretrained": pretrained,
    "spectral_norm": lambda: parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH)),
    "weight_norm": old_weight_norm,
    "pruned": lambda: prune.random_unstructured(nn.Linear(WIDTH, WIDTH), "weight", 0.5),
}


class Odd(nn.Module):
    """Some of the PARTS between two layers. It also changes its input in place."""

    def __init__(self, observation_space, output_space, names):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(observation_space.shape[0], WIDTH),
            *(layer for name in names for layer in (PARTS[name](), nn.Tanh())),
            nn.Linear(WIDTH, output_space.shape[0]),
        )

    def forward(self, x):
        return self.layers(x.mul_(2))


def odd(*names):
    return functools.partial(Odd, names=names)


def family(seed):
    """Names in threes, among which is every part."""
    names = random.Random(seed).sample(sorted(PARTS), len(PARTS))
    return [tuple(names[start : start + 3]) for start in range(0, len(names), 3)]

"""The first weights of a linear layer. Each function gives the matrix, [output, input], and the biases."""

import math
from collections.abc import Callable

import numpy as np
from numpy.random import Generator

Layer = tuple[np.ndarray, np.ndarray]

TRUNCATED_STD = 0.87962566103423978  # of a standard normal number that lies within ±2
SPARSITY = 0.9


def torch_default(random: Generator, inputs: int, outputs: int) -> Layer:
    bound = 1 / math.sqrt(inputs)
    return random.uniform(-bound, bound, (outputs, inputs)), random.uniform(-bound, bound, outputs)


def lecun(random: Generator, inputs: int, outputs: int) -> Layer:
    """Normal with variance 1 / inputs, and truncated at two standard deviations, as in Flax."""
    draws = random.standard_normal(outputs * inputs)
    while len(far := np.flatnonzero(np.abs(draws) > 2)):
        draws[far] = random.standard_normal(len(far))
    return draws.reshape(outputs, inputs) / (TRUNCATED_STD * math.sqrt(inputs)), np.zeros(outputs)


def he(random: Generator, inputs: int, outputs: int) -> Layer:
    matrix, biases = lecun(random, inputs, outputs)
    return math.sqrt(2) * matrix, biases


def orthogonal(random: Generator, inputs: int, outputs: int) -> Layer:
    """Orthogonal rows or columns, whichever are fewer, of length √2."""
    q, r = np.linalg.qr(random.standard_normal((max(inputs, outputs), min(inputs, outputs))))
    q *= math.sqrt(2) * np.sign(r.diagonal())  # the signs make every rotation equally likely
    return q.T if outputs < inputs else q, np.zeros(outputs)


def sparse(random: Generator, inputs: int, outputs: int) -> Layer:
    """Uniform, with nine in ten of each unit's weights at zero, rounded up. Elsayed, Vasan & Mahmood (2024)."""
    matrix, _ = torch_default(random, inputs, outputs)
    kept = np.arange(inputs) >= math.ceil(SPARSITY * inputs)
    return np.where(random.permuted(np.tile(kept, (outputs, 1)), axis=1), matrix, 0), np.zeros(outputs)


INITIALISERS: dict[str, Callable[[Generator, int, int], Layer]] = {
    "torch": torch_default,
    "lecun": lecun,
    "he": he,
    "orthogonal": orthogonal,
    "sparse": sparse,
}

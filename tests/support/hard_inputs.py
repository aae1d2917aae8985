"""Inputs on which careless arithmetic goes wrong. Each maker takes a generator, shape and dtype."""

import numpy as np


def ordinary(random, shape, dtype):
    return np.asarray(random.standard_normal(shape), dtype)


def _with_one(value, array, random):
    if array.size:
        array.flat[random.integers(array.size)] = value
    return array


def flat(random, shape, dtype):
    return np.full(shape, 1000.7, dtype)


def nearly_flat(random, shape, dtype):
    return _with_one(0, np.full(shape, 0.7, dtype), random)


def sparse(random, shape, dtype):
    return np.asarray(random.random(shape) < 0.15, dtype)


def far_from_zero(random, shape, dtype):
    offset = 500 if dtype == "float16" else 10_000
    return np.asarray(offset + random.standard_normal(shape), dtype)


def near_zero(random, shape, dtype):
    scale = 1e-3 if dtype == "float16" else 1e-8
    return np.asarray(scale * random.standard_normal(shape), dtype)


def near_the_limit_of_float16(random, shape, dtype):
    return np.asarray(random.choice([-1, 1], shape) * random.uniform(30_000, 65_000, shape), dtype)


def one_nan(random, shape, dtype):
    return _with_one(np.nan, ordinary(random, shape, dtype), random)


def one_infinity(random, shape, dtype):
    return _with_one(random.choice([-np.inf, np.inf]), ordinary(random, shape, dtype), random)


def small_integers(random, shape, dtype):
    if dtype == "bool":
        return np.asarray(random.random(shape) < 0.5)
    return np.asarray(random.integers(max(np.iinfo(dtype).min, -9), 10, shape), dtype)


FINITE = [flat, nearly_flat, sparse, far_from_zero, near_zero, near_the_limit_of_float16]
NOT_FINITE = [one_nan, one_infinity]
HARD = FINITE + NOT_FINITE


def hard_inputs(shape, dtype="float32", seed=0):
    """One array of each hard kind, by name."""
    random = np.random.default_rng(seed)
    return {make.__name__: make(random, shape, dtype) for make in HARD}

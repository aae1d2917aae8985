"""The XGBoost model that predicts a schedule's speed as a share of the best schedule's."""

from __future__ import annotations

import gzip
import math
from collections import deque
from collections.abc import Hashable, Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from loopwright.scheduler import features

if TYPE_CHECKING:
    from xgboost import Booster

PRETRAINED = Path(__file__).with_name("cost_model.json.gz")

_ROWS_PER_GROUP = 600  # the newest; with the limit below, they bound training time and memory
_ROWS_PER_FIT = 2000
_MIN_ROWS = 8
_PARAMETERS = {
    "objective": "reg:squarederror",
    "tree_method": "hist",
    "max_bin": 32,
    "max_depth": 5,
    "eta": 0.2,
    "min_child_weight": 0.5,
    "colsample_bytree": 0.7,
    "base_score": 0.5,
    "nthread": 1,  # OpenMP's idle threads spin, and would disturb the timing that follows
    "verbosity": 0,
}


class CostModel:
    """Learns what the shipped model gets wrong on this machine and these workloads.

    Costs are comparable only within a group: one kernel at one combination of sizes.
    """

    def __init__(self, seed: int = 0, *, pretrained: bool = True) -> None:
        self._seed, self._pretrained = seed, pretrained
        self._groups: dict[Hashable, deque[tuple[np.ndarray, float]]] = {}
        self._booster: Booster | None = None
        self._rows = self._fitted_rows = 0

    def observe(self, group: Hashable, row: np.ndarray, cost: float) -> None:
        """An infinite cost stands for a failure."""
        self._groups.setdefault(group, deque(maxlen=_ROWS_PER_GROUP)).append((row, cost))
        self._rows += 1

    def predict(self, rows: Sequence[np.ndarray]) -> np.ndarray:
        """Higher is faster. The model is trained again once a tenth of its data is new."""
        if self._rows - self._fitted_rows >= max(_MIN_ROWS, min(self._rows, _ROWS_PER_FIT) // 10):
            self._fit()
        matrix = np.stack(rows)
        scores = self._prior(matrix)
        if self._booster is not None:
            scores = self._booster.inplace_predict(matrix, base_margin=scores)
        return scores

    def _prior(self, matrix: np.ndarray) -> np.ndarray:
        shipped = load_pretrained() if self._pretrained else None
        if shipped is None:
            return np.full(len(matrix), 0.5, np.float32)
        return np.asarray(shipped.inplace_predict(matrix))

    def _fit(self) -> None:
        self._fitted_rows = self._rows
        share = max(_ROWS_PER_FIT // len(self._groups), 100)
        groups = [list(group) for group in self._groups.values()]
        rows = np.stack([row for group in groups for row, _ in group[-share:]])
        speeds = np.concatenate([relative_speeds([c for _, c in g])[-share:] for g in groups])
        self._booster = train(rows, speeds, 30, self._prior(rows), seed=self._seed % 2**31)


def relative_speeds(costs: Sequence[float]) -> np.ndarray:
    best = min(costs)
    return np.array([0.0 if math.isinf(cost) else best / cost for cost in costs])


def train(
    rows: np.ndarray, speeds: np.ndarray, rounds: int, prior: np.ndarray | None = None, **more: Any
) -> Booster:
    import xgboost

    # Telling the fast schedules apart matters more than telling the slow ones.
    data = xgboost.DMatrix(rows, speeds, weight=0.25 + speeds, base_margin=prior, nthread=1)
    return xgboost.train(_PARAMETERS | more, data, rounds)


def save_pretrained(booster: Booster, path: Path = PRETRAINED) -> None:
    booster.set_attr(features=str(features.VERSION))
    path.write_bytes(gzip.compress(bytes(booster.save_raw("json")), mtime=0))


@cache
def load_pretrained(path: Path = PRETRAINED) -> Booster | None:
    """None if there is no such file, or it was trained on other features."""
    if not path.exists():
        return None
    import xgboost

    booster = xgboost.Booster(
        {"nthread": 1}, model_file=bytearray(gzip.decompress(path.read_bytes()))
    )
    current = booster.attr("features") == str(features.VERSION)
    return booster if current and booster.num_features() == features.WIDTH else None

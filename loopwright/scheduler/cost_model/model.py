"""The XGBoost model that ranks a kernel's schedules. Scores differ as relative speeds do."""

from __future__ import annotations

import gzip
import math
import operator
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from loopwright.scheduler.cost_model import features
from loopwright.scheduler.cost_model.ranking import RankingLoss

if TYPE_CHECKING:
    from xgboost import Booster

PRETRAINED = Path(__file__).with_name("pretrained.json.gz")

_ROWS_PER_GROUP = 600  # the newest; with the limit below, they bound training time and memory
_ROWS_PER_FIT = 2000
_MIN_ROWS = 8
_ROUNDS = 30
_PARAMETERS = {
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

    def __init__(
        self, seed: int = 0, *, pretrained: bool = True, call: Callable[..., Any] = operator.call
    ) -> None:
        """`call(function, *args)` runs what needs XGBoost; the tuner does that in a worker."""
        self._seed, self._pretrained, self._call = seed % 2**31, pretrained, call
        self._groups: dict[Hashable, deque[tuple[np.ndarray, float]]] = {}
        self._trees: bytes | None = None
        self._rows = self._fitted_rows = 0
        self.is_loaded = False

    def observe(self, group: Hashable, row: np.ndarray, cost: float) -> None:
        """An infinite cost stands for a failure."""
        self._groups.setdefault(group, deque(maxlen=_ROWS_PER_GROUP)).append((row, cost))
        self._rows += 1

    def predict(self, rows: Sequence[np.ndarray]) -> np.ndarray:
        """Higher is faster. The model is trained again once a tenth of its data is new."""
        if self._rows - self._fitted_rows >= max(_MIN_ROWS, min(self._rows, _ROWS_PER_FIT) // 10):
            self._fit()
        self.is_loaded = True
        return np.asarray(self._call(_score, np.stack(rows), self._pretrained, self._trees))

    def _fit(self) -> None:
        self._fitted_rows = self._rows
        share = max(_ROWS_PER_FIT // len(self._groups), 100)
        groups = [list(group) for group in self._groups.values()]
        rows = np.stack([row for group in groups for row, _ in group[-share:]])
        speeds = np.concatenate([relative_speeds([c for _, c in g])[-share:] for g in groups])
        labels = np.repeat(np.arange(len(groups)), [len(group[-share:]) for group in groups])
        self._trees = self._call(_fit_residual, rows, speeds, labels, self._pretrained, self._seed)


def _score(rows: np.ndarray, pretrained: bool, trees: bytes | None = None) -> np.ndarray:
    shipped = load_pretrained() if pretrained else None
    scores = np.full(len(rows), 0.5) if shipped is None else shipped.inplace_predict(rows)
    if trees is not None:
        scores = _booster(trees).inplace_predict(rows, base_margin=scores)
    return np.asarray(scores)


def _fit_residual(
    rows: np.ndarray, speeds: np.ndarray, groups: np.ndarray, pretrained: bool, seed: int
) -> bytes:
    booster = train(rows, speeds, groups, _ROUNDS, _score(rows, pretrained), seed=seed)
    return bytes(booster.save_raw())


@lru_cache(maxsize=1)
def _booster(trees: bytes) -> Booster:
    import xgboost

    return xgboost.Booster({"nthread": 1}, model_file=bytearray(trees))


def relative_speeds(costs: Sequence[float]) -> np.ndarray:
    """Against the best twentieth, since the very best timing is a lucky one. A failure gets 0."""
    timed = [cost for cost in costs if cost < math.inf]
    good = float(np.quantile(timed, 0.05)) if timed else 0.0
    return np.array([min(good / cost, 1.1) for cost in costs])


def train(
    rows: np.ndarray,
    speeds: np.ndarray,
    groups: np.ndarray,
    rounds: int,
    prior: np.ndarray | None = None,
    start: Booster | None = None,
    **more: Any,
) -> Booster:
    """Trees that rank each group's rows. They add to the scores `prior`, or extend `start`."""
    import xgboost

    data = xgboost.DMatrix(rows, base_margin=prior, nthread=1)
    loss = RankingLoss(speeds, groups, more.get("seed", 0))
    return xgboost.train(
        _PARAMETERS | more, data, rounds, obj=lambda scores, _: loss(scores), xgb_model=start
    )


def save_pretrained(booster: Booster, path: Path = PRETRAINED) -> None:
    booster.set_attr(features=str(features.VERSION))
    path.write_bytes(gzip.compress(bytes(booster.save_raw("json")), mtime=0))


@cache
def load_pretrained(path: Path = PRETRAINED) -> Booster | None:
    """None if there is no such file, or it was trained on other features."""
    if not path.exists():
        return None
    booster = _booster(gzip.decompress(path.read_bytes()))
    current = booster.attr("features") == str(features.VERSION)
    return booster if current and booster.num_features() == features.MODEL_WIDTH else None

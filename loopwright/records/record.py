"""One measurement of one schedule, and the line of JSON that stands for it."""

from __future__ import annotations

import hashlib
import json
import math
import platform
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, get_args

from loopwright import __version__
from loopwright.compute_dag import ComputeDAG
from loopwright.errors import InputError, UnsupportedError, suggest
from loopwright.target.host import MAX_THREADS

if TYPE_CHECKING:
    from loopwright.loop_state import Schedule

FORMAT = 1

# From most to least trusted:
#   confirmed  checked, and then timed again beside the other finalists and the stored best
#   checked    its outputs agreed with the reference
#   measured   timed only, so it informs the search but is never the best
#   failed     no timing; `error` says why
Status: TypeAlias = Literal["confirmed", "checked", "measured", "failed"]
STATUSES: tuple[Status, ...] = get_args(Status)

MAX_ERROR_LENGTH = 2000
# No machine's speed varies more. A drift beyond it came from a comparison with a false time.
MAX_DRIFT = 4.0

# A record that refutes others names them at the start of its `error`, whatever its status.
REFUTES = "refutes "
MAX_REFUTED = 32
_REFUTED_IDS = re.compile(REFUTES + r"([0-9a-f]{32}(?: [0-9a-f]{32})*):")


@dataclass(frozen=True, kw_only=True)
class Record:
    """A record holds its own DAG, so one line is enough to replay it anywhere."""

    workload_key: str
    target: str  # a `Target.name`
    threads: int
    sizes: tuple[int, ...]  # of `dag.dims`, by position: the key ignores names
    status: Status
    latency_seconds: float | None = None
    drift: float = 1.0  # how much slower than usual the machine was while this was timed
    error: str | None = None
    machine: str = field(default_factory=platform.node)
    version: str = __version__
    created: float = field(default_factory=time.time)
    schedule_json: str = field(repr=False)
    dag_json: str = field(repr=False)

    @classmethod
    def of(
        cls,
        schedule: Schedule,
        *,
        target: str,
        threads: int,
        dims: Mapping[str, int] | None = None,
        latency_seconds: float | None = None,
        drift: float = 1.0,
        status: Status = "measured",
        error: str | None = None,
    ) -> Record:
        """A record made here and now. Giving `error` makes it a failure."""
        dag = schedule.dag
        record = cls(
            workload_key=dag.workload_key,
            target=target,
            threads=threads,
            sizes=sizes_of(dag, dims or {}),
            status=status if error is None else "failed",
            latency_seconds=None if latency_seconds is None else float(latency_seconds),
            drift=float(drift),
            error=None if error is None else error[:MAX_ERROR_LENGTH],
            schedule_json=_canonical(json.loads(schedule.to_json())),
            dag_json=_encode_dag(dag),
        )
        _check(record._fields())
        return record

    @property
    def cost(self) -> float:
        """Seconds with the machine's drift taken out; infinite for a failure."""
        if self.latency_seconds is None:
            return math.inf
        credible = 1 / MAX_DRIFT <= self.drift <= MAX_DRIFT
        return self.latency_seconds / self.drift if credible else self.latency_seconds

    @property
    def refutes(self) -> list[str]:
        """The ids of the records of its slot that this measurement keeps from being the best."""
        found = _REFUTED_IDS.match(self.error or "")
        return found[1].split() if found else []

    def refuting(self, others: Sequence[Record], reason: str) -> Record:
        """This measurement, as the refutation of at most MAX_REFUTED others."""
        ids = " ".join(other.id for other in others)
        return replace(self, error=f"{REFUTES}{ids}: {reason}"[:MAX_ERROR_LENGTH])

    @property
    def is_trusted(self) -> bool:
        """Whether it may be a best, unless another record refutes it."""
        return self.status in ("confirmed", "checked")

    @property
    def slot(self) -> tuple[str, str, int, tuple[int, ...]]:
        """Records compete only with others of their slot."""
        return self.workload_key, self.target, self.threads, self.sizes

    @property
    def rank(self) -> tuple[int, float, str]:
        """Lower is better. It is a total order, so the best never depends on who stored first."""
        return STATUSES.index(self.status), self.cost, self.id

    @cached_property
    def id(self) -> str:
        return digest(self.to_line())

    @property
    def dag(self) -> ComputeDAG:
        return decode_dag(self.dag_json)

    @property
    def dims(self) -> dict[str, int]:
        return self.dims_for(self.dag)

    def dims_for(self, dag: ComputeDAG) -> dict[str, int]:
        """`sizes` under the names that another DAG with this key uses."""
        return {dim.name: size for dim, size in zip(dag.dims, self.sizes, strict=True)}

    def replay(self, dag: ComputeDAG | None = None) -> Schedule:
        """The schedule, rebuilt through the checked steps on any DAG with this key."""
        from loopwright.loop_state import Schedule

        return Schedule.from_json(self.dag if dag is None else dag, self.schedule_json)

    def summary(self) -> dict[str, Any]:
        """Everything but the schedule and the DAG, as JSON values."""
        cost = None if self.latency_seconds is None else self.cost
        return {"id": self.id, **self._fields(), "dims": self.dims, "cost_seconds": cost}

    def _fields(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _PLAIN} | {"sizes": list(self.sizes)}

    def to_line(self) -> str:
        """The record as one line of JSON, without a line end. It is the same in every store."""
        head = json.dumps({"format": FORMAT, **self._fields()}, separators=(",", ":"))
        return f'{head[:-1]},"schedule":{self.schedule_json},"dag":{self.dag_json}}}'

    @classmethod
    def from_line(cls, line: str | bytes) -> Record:
        """Checks the form of each field. `verify` checks what they mean."""
        try:
            data = json.loads(line)
            if not isinstance(data, dict):
                raise InputError("a record is a JSON object")
            if _is_count(data.get("format"), FORMAT + 1, 2**31):
                raise UnsupportedError(
                    f"the record has format {data['format']!r}, but this version reads {FORMAT}; "
                    "upgrade Loopwright"
                )
            _check_names(data)
            # Tools that rewrite JSON turn 2 into 2.0, and 1.0 into 1. Neither makes a new record.
            data["threads"] = _whole(data["threads"])
            if type(data["sizes"]) is list:
                data["sizes"] = list(map(_whole, data["sizes"]))
            _check(data)
            plain: dict[str, Any] = {name: data[name] for name in _PLAIN}
            plain["sizes"] = tuple(data["sizes"])
            plain |= {name: data[name] + 0.0 for name in _REAL if data[name] is not None}
            return cls(
                **plain,
                schedule_json=_canonical(data["schedule"]),
                dag_json=_canonical(data["dag"]),
            )
        except InputError:
            raise
        except json.JSONDecodeError as error:
            cause = f"{error.msg} at column {error.colno}"
            raise InputError(f"not valid JSON: {cause}; each line holds one record") from None
        except (ValueError, RecursionError) as error:
            raise InputError(f"not valid JSON: {error}") from None

    def verify(self) -> None:
        """Raise unless the DAG has this key, the sizes fit it, and the schedule replays."""
        dag = self.dag
        if dag.workload_key != self.workload_key:
            raise InputError(f"its DAG has the key {dag.workload_key}, not {self.workload_key}")
        if len(self.sizes) != len(dag.dims):
            raise InputError(f"it has {len(self.sizes)} sizes for {len(dag.dims)} dimensions")
        _check_replays(self.dag_json, self.schedule_json)


def sizes_of(dag: ComputeDAG, dims: Mapping[str, int]) -> tuple[int, ...]:
    """Named sizes in the order in which records hold them; other names are ignored."""
    if missing := [dim.name for dim in dag.dims if dim.name not in dims]:
        raise InputError(f"no size is given for dimension {missing[0]!r}")
    return tuple(int(dims[dim.name]) for dim in dag.dims)


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


@lru_cache(maxsize=512)
def decode_dag(text: str) -> ComputeDAG:
    return ComputeDAG.from_json(text)


@lru_cache(maxsize=512)
def _encode_dag(dag: ComputeDAG) -> str:
    return _canonical(json.loads(dag.to_json()))


@lru_cache(maxsize=1024)
def _check_replays(dag_json: str, schedule_json: str) -> None:
    from loopwright.loop_state import Schedule

    Schedule.from_json(decode_dag(dag_json), schedule_json)


def _canonical(data: Any) -> str:
    return json.dumps(data, separators=(",", ":"), sort_keys=True, allow_nan=False)


def _whole(value: Any) -> Any:
    return int(value) if type(value) is float and value.is_integer() else value


def _is_number(value: Any, low: float, high: float) -> bool:
    return type(value) in (int, float) and low <= value <= high


def _is_count(value: Any, low: int, high: int) -> bool:
    return type(value) is int and low <= value <= high


def _is_name(value: Any, pattern: str) -> bool:
    return isinstance(value, str) and re.fullmatch(pattern, value, re.ASCII) is not None


def is_label(value: Any) -> bool:
    """Whether a value is text that every database can hold in an indexed column."""
    return isinstance(value, str) and len(value) <= 255 and value.isprintable()


# Each field that is a plain value, in the line's order: what it must be, and the test of that.
_PLAIN: dict[str, tuple[str, Any]] = {
    "workload_key": ("a workload key", lambda v: _is_name(v, r"[\w-]{1,64}")),
    "target": ("a name such as 'cpu:znver3'", lambda v: _is_name(v, r"\w{1,15}:[\w.+-]{1,48}")),
    "threads": (f"1 to {MAX_THREADS}", lambda v: _is_count(v, 1, MAX_THREADS)),
    "sizes": (
        "a list of at most 64 whole numbers",
        lambda v: type(v) is list and len(v) <= 64 and all(_is_count(n, 0, 2**62) for n in v),
    ),
    "status": (f"one of {', '.join(STATUSES)}", lambda v: v in STATUSES),
    "latency_seconds": ("a positive number", lambda v: v is None or _is_number(v, 1e-15, 1e9)),
    "drift": ("a positive number", lambda v: _is_number(v, 1e-9, 1e9)),
    "error": (
        f"at most {MAX_ERROR_LENGTH} characters",
        lambda v: v is None or (isinstance(v, str) and len(v) <= MAX_ERROR_LENGTH),
    ),
    "machine": ("a short name", is_label),
    "version": ("a short name", is_label),
    "created": ("seconds since 1970", lambda v: _is_number(v, 0, 1e11)),
}
_REAL = ("latency_seconds", "drift", "created")
_NAMES = ("format", *_PLAIN, "schedule", "dag")


def _check_names(data: Mapping[str, Any]) -> None:
    if unknown := [name for name in data if name not in _NAMES]:
        raise InputError(f"unknown field {unknown[0][:80]!r}; {suggest(unknown[0][:80], _NAMES)}")
    if missing := [name for name in _NAMES if name not in data]:
        raise InputError(f"the field {missing[0]!r} is missing")
    if data["format"] != FORMAT:
        raise InputError(f"format must be {FORMAT}, not {data['format']!r:.80}")
    if not isinstance(data["dag"], dict) or not isinstance(data["schedule"], dict | list):
        raise InputError("the fields 'dag' and 'schedule' must hold JSON objects")


def _check(data: Mapping[str, Any]) -> None:
    for name, (expected, holds) in _PLAIN.items():
        if not holds(data[name]):
            raise InputError(f"{name} must be {expected}, not {data[name]!r:.80}")
    if (data["status"] == "failed") != (data["latency_seconds"] is None):
        raise InputError("a record has latency_seconds unless its status is 'failed'")

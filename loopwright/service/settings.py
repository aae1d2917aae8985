"""What an operator sets through the environment: limits and tokens."""

import os
from dataclasses import dataclass, field, fields
from typing import Self

from loopwright.errors import InputError, ResourceError

MIB = 1 << 20
GIB = 1 << 30

TOKEN_VARIABLES = ("LOOPWRIGHT_TOKEN", "LOOPWRIGHT_READ_TOKEN")


class LimitError(ResourceError):
    """A request is over one of the `Limits`, so sending it again will not help."""


@dataclass(frozen=True, slots=True)
class Limits:
    """Each is set by a variable: `upload_bytes` by LOOPWRIGHT_MAX_UPLOAD_BYTES, and so on."""

    upload_bytes: int = 2 * GIB  # a model, also once it is unpacked, or an import of records
    sample_bytes: int = 256 * MIB  # one sample input, also once it is unpacked
    model_samples: int = 256
    json_bytes: int = 2 * MIB
    json_depth: int = 32
    dag_nodes: int = 20_000
    tensor_bytes: int = 4 * GIB  # all the tensors of one kernel, at the sizes to be tuned
    job_kernels: int = 2_000
    job_seconds: int = 86_400
    queued_jobs: int = 1_000
    parse_seconds: int = 120
    compile_seconds: int = 900  # also bounds an import of records, and a round's overrun
    sample_seconds: int = 1_800  # running a model on a job's samples, and planning with them
    memory_bytes: int = 8 * GIB  # of a process that parses, compiles or runs a model
    attempts: int = 5  # deaths in a row on one kernel, after which its job fails
    silence_seconds: int = 10  # without a heartbeat, after which a worker counts as dead

    @classmethod
    def from_environment(cls) -> Self:
        found = {}
        for limit in fields(cls):
            if text := os.environ.get(variable_of(limit.name), "").strip():
                if not text.isdecimal() or int(text) < 1:
                    raise InputError(
                        f"{variable_of(limit.name)} must be a positive whole number, not {text!r}"
                    )
                found[limit.name] = int(text)
        return cls(**found)

    def describe(self, name: str) -> str:
        return f"the limit of {getattr(self, name):,} ({variable_of(name)})"

    def check(self, name: str, amount: float, what: str) -> None:
        """`what` has a `{}` for the amount, as in "the DAG has {} nodes"."""
        if amount > getattr(self, name):
            raise LimitError(f"{what.replace('{}', f'{amount:,}')}, over {self.describe(name)}")


def variable_of(limit: str) -> str:
    return f"LOOPWRIGHT_MAX_{limit.upper()}"


@dataclass(frozen=True, slots=True)
class Tokens:
    write: str = field(default="", repr=False)
    read: str = field(default="", repr=False)

    @classmethod
    def from_environment(cls) -> Self:
        write, read = (os.environ.get(name, "").strip() for name in TOKEN_VARIABLES)
        for name, token in zip(TOKEN_VARIABLES, (write, read), strict=True):
            if not (token.isascii() and token.isprintable()):
                raise InputError(f"{name} must be printable ASCII, since it travels in a header")
        if write and write == read:
            raise InputError("LOOPWRIGHT_READ_TOKEN must differ from LOOPWRIGHT_TOKEN")
        return cls(write, read)

    @property
    def required(self) -> bool:
        return bool(self.write or self.read)

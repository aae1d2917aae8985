"""Reading records and plans from JSON Lines, one line in memory at a time."""

import codecs
import hashlib
import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

from loopwright.errors import InputError, LoopwrightError, ResourceError
from loopwright.plan import Plan
from loopwright.records.limits import check_possible
from loopwright.records.record import Record

MAX_LINE_BYTES = 16 * 2**20


def read_records(file: BinaryIO) -> Iterator[Record | Plan]:
    """Each record or plan, verified. The first bad line raises an error that gives its number."""
    impossible: dict[object, str] = {}
    refuted: set[object] = set()
    for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES + 1), b""), start=1):
        try:
            if (record := _read_line(line)) is None:
                continue
        except LoopwrightError as error:
            raise type(error)(f"line {number}: {error}") from None
        if isinstance(record, Plan):
            yield record
            continue
        try:
            check_possible(record)
        except InputError as error:
            impossible.setdefault((record.slot, record.id), f"line {number}: {error}")
        refuted.update((record.slot, other) for other in record.refutes)
        yield record
    # The backup of a store may hold a false claim together with its refutation.
    for claim, cause in impossible.items():
        if claim not in refuted:
            raise InputError(cause)


def _read_line(line: bytes) -> Record | Plan | None:
    if len(line) > MAX_LINE_BYTES:
        raise InputError(f"it is longer than the limit of {MAX_LINE_BYTES} bytes")
    if line.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise InputError("the file is UTF-16; save it as UTF-8")
    # Files that were joined have a byte-order mark in the middle too.
    if not (text := line.removeprefix(codecs.BOM_UTF8).strip()):
        return None
    if _is_plan(text):
        return Plan.from_line(text)
    record = Record.from_line(text)
    record.verify()
    return record


def _is_plan(text: bytes) -> bool:
    with suppress(ValueError, RecursionError):  # reading it as a record then names the fault
        return b'"plan"' in text and isinstance(data := json.loads(text), dict) and "plan" in data
    return False


@contextmanager
def verified(file: BinaryIO) -> Iterator[tuple[Iterator[Record], list[Plan], int, str]]:
    """The file's records and plans, their count and an origin, once every line has passed.

    They wait on disk, so that a slow upload never keeps the database locked.
    """
    count, plans, fingerprint = 0, [], hashlib.sha256()
    try:
        with tempfile.TemporaryFile() as waiting:
            for record in read_records(file):
                if isinstance(record, Plan):
                    plans.append(record)
                else:
                    waiting.write(record.to_line().encode() + b"\n")
                fingerprint.update(record.id.encode())
                count += 1
            waiting.seek(0)
            origin = f"import:{fingerprint.hexdigest()[:12]}"
            yield map(Record.from_line, waiting), plans, count, origin
    except OSError as error:
        raise ResourceError(f"cannot import the records: {error}") from error

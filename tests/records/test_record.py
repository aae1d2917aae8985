import io
import json

import pytest

import loopwright as lw
from loopwright.records import Record, lines
from tests.support.records import AVX2, DAG, file_of, record


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"latency_seconds": 0}, "latency_seconds must be a positive number"),
        ({"latency_seconds": float("nan")}, "latency_seconds must be"),
        ({"latency_seconds": "0.1"}, "latency_seconds must be"),
        ({"latency_seconds": None}, "unless its status is 'failed'"),
        ({"drift": float("inf")}, "drift must be"),
        ({"format": "1"}, "format must be 1"),
        ({"threads": True}, "threads must be"),
        ({"sizes": [-1]}, "sizes must be"),
        ({"sizes": [1, 2]}, "2 sizes for 1 dimensions"),
        ({"status": ["checked"]}, "status must be"),
        ({"target": "znver3"}, "target must be"),
        ({"machine": "a\0"}, "machine must be"),
        ({"created": 10**400}, "created must be"),
        ({"latency": 1}, "unknown field 'latency'; did you mean 'latency_seconds'"),
        ({"dag": "{}"}, "must hold JSON objects"),
        ({"dag": {"format": 1}}, "not a valid DAG"),
        ({"schedule": {"format": 1, "steps": [["__init__", 2]]}}, "no such step"),
    ],
)
def test_each_field_is_checked(fields, cause):
    line = json.dumps(json.loads(record(1).to_line()) | fields)
    with pytest.raises(lw.InputError, match=f"line 1: .*{cause}"):
        list(lines.read_records(file_of(line)))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"[1]", "a JSON object"),
        (b"{}", "'format' is missing"),
        (b"[" * 100_000, "not valid JSON"),
        (b'{"error": "\xe9"}', "not valid JSON"),
        ("{}\n".encode("utf-16"), "UTF-16"),
        (b" " * (lines.MAX_LINE_BYTES + 1), "longer than the limit"),
    ],
    ids=["list", "empty", "deep", "latin-1", "utf-16", "long"],
)
def test_other_files_are_refused(content, cause):
    with pytest.raises(lw.InputError, match=cause):
        list(lines.read_records(io.BytesIO(content)))


def test_a_record_needs_every_size():
    with pytest.raises(lw.InputError, match="dimension 'm'"):
        Record.of(lw.Schedule(DAG), target=AVX2, threads=1, latency_seconds=1)

"""Databases and machines as people have them: each works, or is refused with its cause."""

import io
import resource
import socket
import sqlite3
import uuid
import zipfile
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import onnx
import psutil
import psycopg
import pytest
import sqlalchemy as sa

import loopwright as lw
from loopwright.records import open_store
from loopwright.service.database import Database
from loopwright.service.scratch import scratch_folder, sweep
from tests.support.records import AVX2, KEY, record
from tests.support.service.harness import SCRIPTED, Process, Server, Worker, wait_for


def exercise(store):
    assert store.add([slow := record(2), record(None, error="é")], "Zoë") == 2
    assert store.add([slow, fast := record(1)]) == 1
    assert store.best(KEY, AVX2) == fast
    assert store.origins() == {"Zoë": 2, "local": 1}
    assert store.delete(origin="local") == store.prune() == 1
    assert store.bests() == [slow]


def test_records_need_no_returning_clause(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
    statements = []
    with open_store(tmp_path / "records.db", create=True) as store:
        sa.event.listen(store.engine, "before_cursor_execute", lambda *a: statements.append(a[2]))
        exercise(store)
    assert statements
    assert not [text for text in statements if "RETURNING" in text]


def test_an_sqlite_that_is_too_old_is_named_before_a_file_is_made(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
    with pytest.raises(lw.UnsupportedError, match=r"SQLite 3\.35 .* has 3\.34\.1"):
        Database(tmp_path / "records.db")
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 7, 17))
    with pytest.raises(lw.UnsupportedError, match=r"SQLite 3\.25 .* has 3\.7\.17"):
        open_store(tmp_path / "records.db", create=True)
    assert list(tmp_path.iterdir()) == []


def test_a_file_on_a_network_has_no_log_in_shared_memory(tmp_path, monkeypatch):
    def journal(name):
        with open_store(tmp_path / name, create=True) as store:
            store.bests()
            store.add([record(1)])
        with closing(sqlite3.connect(tmp_path / name)) as connection:
            return connection.execute("PRAGMA journal_mode").fetchone()[0]

    assert journal("moved.db") == "wal"
    mounts = [("/", "ext4"), (str(tmp_path.resolve()), "nfs4")]
    table = [SimpleNamespace(mountpoint=point, fstype=kind) for point, kind in mounts]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: table)
    assert journal("new.db") == journal("moved.db") == "delete"


def database_in(postgres_url, encoding):
    name = f"encoded_{uuid.uuid4().hex}"
    with psycopg.connect(postgres_url, autocommit=True) as connection:
        connection.execute(
            f"CREATE DATABASE {name} ENCODING {encoding} LOCALE 'C' TEMPLATE template0"
        )
    return f"{postgres_url.rpartition('/')[0]}/{name}"


@pytest.mark.parametrize("encoding", ["SQL_ASCII", "LATIN1"])
def test_records_in_other_encodings(postgres_url, encoding):
    with open_store(database_in(postgres_url, encoding), create=True) as store:
        exercise(store)
        with pytest.raises(lw.InputError, match="cannot hold this text"):
            store.add([record(3)], "語" * 200)


def test_a_job_runs_in_sql_ascii_at_a_url_with_no_database(postgres_url):
    url, _, name = database_in(postgres_url, "SQL_ASCII").rpartition("/")
    with Server(url, PGDATABASE=name) as server, Worker(url, SCRIPTED, PGDATABASE=name):
        assert server.finished(server.submit(trials=2))["state"] == "succeeded"


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("/loopwright_", "/missing_", "does not exist"),
        ("loopwright@", "nobody@", "does not exist"),
        ("loopwright@", "loopwright:top@secret@", "%40"),
        ("?", "?sslmod=require", "sslmod"),
        ("?", "?options=-csearch_path%3Dnowhere", "no schema"),
    ],
)
def test_a_mistake_in_a_url_is_named(postgres_url, old, new, cause):
    with pytest.raises(lw.LoopwrightError, match=cause) as raised:
        Database(f"{postgres_url}?".replace(old, new))
    assert "secret" not in str(raised.value)


def model_of(megabytes):
    weights = np.ones((megabytes, 2**18), np.float32)
    ports = [onnx.helper.make_tensor_value_info(n, 1, weights.shape) for n in "xy"]
    node = onnx.helper.make_node("Add", ["x", "w"], ["y"])
    held = [onnx.numpy_helper.from_array(weights, "w")]
    graph = onnx.helper.make_graph([node], "add", ports[:1], ports[1:], held)
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 17)])
    return model.SerializeToString()


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="it limits another process")
def test_a_full_disk_is_named_and_leaves_no_file(tmp_path):
    (scratch := tmp_path / "tmp").mkdir()
    with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("model.onnx", model_of(4))
    with Server(tmp_path / "records.db", TMPDIR=str(scratch)) as server:
        resource.prlimit(server.pid, resource.RLIMIT_FSIZE, (2**21 + 2**12, resource.RLIM_INFINITY))
        causes = [
            (model_of(4), "cannot keep the upload: File too large"),
            (packed.getvalue(), "File too large"),  # as it is unpacked
            (model_of(2), "is the disk full?"),  # as it is stored
        ]
        for body, cause in causes:
            response = server.http.post("/v1/models", content=body)
            assert (response.status_code, response.json()["error"]) == (503, "ResourceError")
            assert cause in response.json()["detail"]
            assert list(scratch.iterdir()) == []
        assert (tmp_path / "records.db-wal").stat().st_size == 0
        assert server.http.post("/v1/models", content=model_of(1)).status_code == 201
        assert "Traceback" not in server.log()


def test_a_server_killed_in_an_upload_leaves_no_file(tmp_path):
    (scratch := tmp_path / "tmp").mkdir()
    with (
        Server(tmp_path / "records.db", TMPDIR=str(scratch)) as server,
        socket.create_connection(("127.0.0.1", server.port)) as unfinished,
        socket.create_connection(("127.0.0.1", server.port)) as finished,
    ):
        head = b"POST /v1/models HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
        unfinished.sendall(head % 2**26 + bytes(20 << 20))
        assert list(scratch.iterdir()) == []
        finished.sendall(head % len(model := model_of(1)) + model)
        wait_for(lambda: list(scratch.glob("*/upload")))  # a process is starting, to read it
        server.kill()
        wait_for(lambda: not list(scratch.iterdir()), seconds=60)


def test_only_the_folders_of_dead_processes_are_swept(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    code = (
        "import os; from loopwright.service.scratch import scratch_folder\n"
        "with scratch_folder() as folder: (folder / 'upload').touch(); os.kill(os.getpid(), 9)"
    )
    with Process(code, {"TMPDIR": str(tmp_path)}) as dying:
        dying.process.wait()
    assert len(list(tmp_path.iterdir())) == 1
    with scratch_folder() as folder:
        sweep()
        assert list(tmp_path.iterdir()) == [folder]
    assert list(tmp_path.iterdir()) == []

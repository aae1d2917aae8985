"""What is particular to databases: opening, migrations, other processes and outages."""

import os
import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory

import loopwright as lw
from loopwright.records import default_location, open_records, open_store, schema
from tests.support.postgres import free_port
from tests.support.records import AVX2, KEY, record

ROOT = Path(__file__).parents[2]


@pytest.fixture(params=["sqlite", "postgresql"])
def location(request, tmp_path):
    if request.param == "sqlite":
        return str(tmp_path / "a folder" / "100% é?.db")
    return request.getfixturevalue("postgres_url")


def python(code, *arguments, **options):
    return subprocess.Popen([sys.executable, "-c", code, *arguments], cwd=ROOT, **options)


def test_the_migrations_make_the_tables_that_the_code_uses(location):
    assert ScriptDirectory(schema.MIGRATIONS).get_current_head() == schema.HEAD
    with open_store(location, create=True) as store, store.engine.connect() as connection:
        options = {"version_table": schema.VERSION_TABLE}
        context = MigrationContext.configure(connection, opts=options)
        assert compare_metadata(context, schema.metadata) == []


def test_a_later_schema_is_refused(location):
    with open_store(location, create=True) as store, store.engine.begin() as connection:
        connection.execute(sa.text(f"UPDATE {schema.VERSION_TABLE} SET version_num = '9999'"))
    with pytest.raises(lw.UnsupportedError, match="upgrade Loopwright"):
        open_store(location)


def test_only_tuning_makes_a_store_that_is_named(location):
    with pytest.raises(lw.InputError, match=r"no .*records"):
        open_store(location)
    assert not Path(location).parent.exists()
    with open_records(location, create=True) as store:
        store.add([best := record(1)])
    with open_records(location) as store:
        assert store.best(KEY, AVX2) == best


WRITER = """
import dataclasses, sys
from loopwright.records import open_store, sql
from tests.support.records import record
import alembic.command
print(flush=True), sys.stdin.readline()
with open_store(sys.argv[1], create=True) as store:
    for n in range(20):
        shared = dataclasses.replace(record(n + 1), created=0.0)
        store.add([shared, record(100 + n)])
"""


@pytest.mark.slow
def test_processes_create_and_fill_one_store_at_once(location):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    writers = [python(WRITER, location, **pipes) for _ in range(3)]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        writer.stdin.close()
    assert [writer.wait(200) for writer in writers] == [0, 0, 0]
    with open_store(location) as store:
        assert store.count() == 20 + 3 * 20
        assert store.best(KEY, AVX2).latency_seconds == 0.001


DYING = """
import os, signal, sys
from loopwright.records import open_store, sql
from tests.support.records import record
store = open_store(sys.argv[1], create=True)
store.add([record(2)])
sql._offer = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
store.add([record(1)])
"""


def test_a_killed_writer_leaves_whole_batches_only(location):
    assert python(DYING, location).wait(200) == -signal.SIGKILL
    with open_store(location) as store:
        assert [r.latency_seconds for r in store.find()] == [0.002]
        assert store.add([record(3)]) == 1
        assert store.best(KEY, AVX2).latency_seconds == 0.002


FILLING = """
import os, resource, sys
import alembic.command, loopwright as lw
from loopwright.records import open_store
sys.dont_write_bytecode = True
for room in (0, 100, 5000, 40_000, 1 << 20):
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, resource.RLIM_INFINITY))
    try:
        open_store(sys.argv[1] + "/records.db", create=True).close()
    except lw.ResourceError as error:
        print(error, end=" ")
    print(os.listdir(sys.argv[1]))
"""


def test_a_full_disk_is_named_and_leaves_no_file(tmp_path):
    output, _ = python(FILLING, tmp_path, stdout=subprocess.PIPE, text=True).communicate()
    *failures, success = output.splitlines()
    assert len(failures) == 4
    for line in failures:
        assert line.startswith(f"cannot use the records at {tmp_path}/records.db: ")
        assert line.endswith("is the disk full? []")
    assert success == "['records.db']"


def test_a_file_that_another_opener_made_meanwhile_is_kept(tmp_path, monkeypatch):
    file, link = tmp_path / "records.db", os.link

    def overtaken(*paths):
        monkeypatch.undo()
        with open_store(file, create=True) as other:
            other.add([record(1)])
        link(*paths)

    monkeypatch.setattr(os, "link", overtaken)
    with open_store(file, create=True) as store:
        assert store.count() == 1
    assert list(tmp_path.iterdir()) == [file]


def test_the_log_of_a_deleted_file_does_not_reach_a_new_one(tmp_path):
    with open_store(tmp_path / "old.db", create=True) as old:
        old.add([record(1)])
        shutil.copy(tmp_path / "old.db-wal", tmp_path / "new.db-wal")
    with open_store(tmp_path / "new.db", create=True) as store:
        assert store.count() == 0


def test_a_store_outlives_a_restart_of_postgresql(postgres, postgres_url):
    with open_store(postgres_url, create=True) as store:
        store.add([best := record(1)])
        postgres.stop()
        try:
            with pytest.raises(lw.ResourceError, match="cannot use the records"):
                store.best(KEY, AVX2)
        finally:
            postgres.start()
        assert store.best(KEY, AVX2) == best


def test_the_default_is_made_when_it_is_missing(tmp_path, monkeypatch):
    with open_records() as store:
        assert store.location == os.environ["LOOPWRIGHT_RECORDS"]
        assert store.bests() == []
    monkeypatch.delenv("LOOPWRIGHT_RECORDS")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    open_store().close()
    assert [Path(default_location())] == list(tmp_path.rglob("*.db*"))


def test_a_url_and_a_path_name_one_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with open_store("sqlite:///records.db", create=True) as store:
        monkeypatch.chdir("/")
        store.add([record(1)])
    with open_store(tmp_path / "records.db") as store:
        assert store.count() == 1


def test_a_folder_that_cannot_be_written_is_still_read(tmp_path, monkeypatch):
    with open_store(file := tmp_path / "records.db", create=True) as store:
        store.add([best := record(1)])
    monkeypatch.setattr(os, "access", lambda *_: False)  # permissions do not bind root
    with open_store(file) as store:
        assert store.best(KEY, AVX2) == best
        assert list(tmp_path.iterdir()) == [file]
        with pytest.raises(lw.ResourceError, match="readonly"):
            store.add([record(2)])


def test_a_folder_that_cannot_be_written_is_named_with_a_way_out(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "access", lambda path, mode: Path(path) != tmp_path)
    monkeypatch.setenv("LOOPWRIGHT_RECORDS", str(tmp_path / "default.db"))
    with pytest.raises(lw.ResourceError, match=r"folder is read-only$"):
        open_store(tmp_path / "named.db", create=True)
    with pytest.raises(lw.ResourceError, match="read-only; set LOOPWRIGHT_RECORDS"):
        open_store()


def test_other_files_are_refused_and_left_alone(tmp_path):
    (text := tmp_path / "notes.txt").write_text("not a database\n" * 100)
    with pytest.raises(lw.InputError, match="not a records database"):
        open_store(text, create=True)
    assert text.read_text() == "not a database\n" * 100
    with closing(sqlite3.connect(other := tmp_path / "other.db")) as connection:
        connection.execute("CREATE TABLE theirs (x)")
    before = other.read_bytes()
    with pytest.raises(lw.InputError, match="holds no Loopwright records"):
        open_store(other)
    assert other.read_bytes() == before
    with pytest.raises(lw.InputError, match="is a folder"):
        open_store(tmp_path)
    with pytest.raises(lw.ResourceError, match="cannot make the records"):
        open_store(text / "records.db", create=True)


@pytest.mark.parametrize("records", [True, 3, "", "sqlite://", "mysql://x/y", "://", "http://"])
def test_other_arguments_are_refused(records):
    with pytest.raises(lw.LoopwrightError):
        open_store(records, create=True)


@pytest.mark.parametrize("scheme", ["http", "postgresql"])
def test_an_unreachable_store_is_an_error_that_hides_the_password(scheme):
    with pytest.raises(lw.ResourceError, match=r"127\.0\.0\.1") as raised:
        open_store(f"{scheme}://me:secret@127.0.0.1:{free_port()}/records")
    assert "secret" not in str(raised.value)


def test_no_records_need_no_database_library():
    code = "import sys, loopwright.records as r; r.open_store(False); "
    assert python(code + "sys.exit('sqlalchemy' in sys.modules)").wait(200) == 0

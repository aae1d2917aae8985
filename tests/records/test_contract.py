"""One suite for every kind of store."""

import dataclasses
import io
import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

import loopwright as lw
from loopwright.records import Record, open_store, remote, sql
from loopwright.tools.workloads import matmul
from tests.support.plans import a_plan
from tests.support.records import AVX2, AVX512, DAG, KEY, NEON, STATIC, file_of, record
from tests.support.service.harness import running_server


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with running_server(tmp_path_factory.mktemp("service") / "records.db") as server:
        yield server.url


@pytest.fixture(scope="module")
def database(postgres):
    return postgres.new_database()


@pytest.fixture(params=["memory", "sqlite", "postgresql", "http"])
def store(request, tmp_path, monkeypatch):
    monkeypatch.setattr(sql, "BATCH", 3)  # so that a few records span several pages
    monkeypatch.setattr(remote, "PAGE", 2)
    where = {"memory": False, "sqlite": tmp_path / "records.db"}.get(request.param)
    if where is None:
        where = request.getfixturevalue("service" if request.param == "http" else "database")
    with open_store(where, create=True) as opened:
        yield opened
        for origin in opened.origins():
            opened.delete(origin=origin)


def test_records_come_back_unchanged_and_in_order(store):
    records = [record(3), record(1, drift=1.25), record(None, error="a\0b\n\u2028é\ud800")]
    records += [record(0.1 + 0.2, dag=STATIC), record(7, m=0), record(2, status="measured")]
    assert store.add(records) == 6
    assert [r.to_line() for r in store.find()] == [r.to_line() for r in records]
    assert list(store.find(limit=4)) == records[:4]
    assert list(store.find(STATIC.workload_key)) == list(store.find(sizes=())) == [records[3]]
    assert list(store.find(KEY, sizes=[0], target=AVX2, threads=2)) == [records[4]]
    assert list(store.find(KEY, threads=1)) == list(store.find("unknown")) == []


def test_adding_twice_is_harmless(store):
    first, second = record(1), record(2)
    assert store.add([first, first], "job:1") == 1
    assert store.add([first, second], "job:2") == 1
    assert store.add([]) == 0
    assert store.origins() == {"job:1": 1, "job:2": 1}


def test_best_never_crosses_targets(store):
    store.add([record(1, target=AVX512), slower := record(2, target=AVX2)])
    assert store.best(KEY, AVX2) == slower
    assert store.best(KEY, NEON) is None
    assert store.best(KEY, AVX2, threads=4) is None
    assert store.best("unknown", AVX2) is None


def test_best_is_the_fastest_that_was_checked(store):
    store.add([record(0.5, status="measured"), record(None)])
    assert store.best(KEY, AVX2) is None
    for each in (records := [record(3), record(1), record(2)]):
        store.add([each])
    assert store.best(KEY, AVX2) == records[1]


def test_drift_is_taken_out_and_confirmed_records_win(store):
    store.add([record(2), on_a_slow_day := record(3, drift=2)])
    assert store.best(KEY, AVX2) == on_a_slow_day
    store.add([confirmed := record(5, status="confirmed"), record(0.1)])
    assert store.best(KEY, AVX2) == confirmed


def test_best_defaults_to_the_largest_sizes(store):
    store.add(records := [record(1, m=9), record(9, m=128), record(2, m=16)])
    assert store.best(KEY, AVX2) == records[1]
    assert store.best(KEY, AVX2, 2, [16]) == records[2]
    assert store.best(KEY, AVX2, 2, [17]) is None
    assert [r.dims for r in store.bests([KEY])] == [{"m": 9}, {"m": 16}, {"m": 128}]


def test_bests_agree_with_a_plain_search_through_adds_deletes_and_pruning(store):
    rng, kept = random.Random(0), {}
    dags = [DAG, STATIC, matmul(4, 8, 8)]
    keys = [dag.workload_key for dag in dags]
    for step in range(24):
        origin = rng.choice("abc")
        if step % 6 == 5:
            doomed = [r for r in kept if kept[r] == origin]
            assert store.delete(origin=origin) == len(doomed)
            kept = {r: source for r, source in kept.items() if r not in doomed}
        else:
            fields = {"dag": dags, "target": [AVX2, NEON], "m": [1, 8]}
            fields["status"] = ["measured", "checked", "confirmed"]
            new = [
                record(rng.randint(1, 3), **{n: rng.choice(v) for n, v in fields.items()})
                for _ in range(5)
            ]
            store.add(new, origin)
            kept |= dict.fromkeys(new, origin)
        trusted = [r for r in kept if r.status != "measured"]
        trusted.sort(key=lambda r: (r.status == "checked", r.latency_seconds, r.id), reverse=True)
        expected = [r for _, r in sorted({r.slot: r for r in trusted}.items())]
        assert store.bests() == store.bests(keys) == expected
    assert store.bests(target=NEON) == [r for r in expected if r.target == NEON]
    slots = {r.slot for r in kept}
    assert store.prune() == len(kept) - len(slots) > 0
    assert store.bests() == expected
    assert store.bests([]) == []


def test_pruning_keeps_as_many_as_asked(store):
    store.add(records := [record(None), record(4), record(1, status="measured"), record(2)])
    assert store.prune(keep=2) == 2
    assert list(store.find()) == [records[1], records[3]]
    with pytest.raises(lw.InputError, match="keeps every best"):
        store.prune(keep=0)


def test_a_bad_import_can_be_undone(store):
    store.add([honest := record(2)])
    done = store.import_lines(file_of(record(0.001, tile=8), honest))
    assert (done.added, done.duplicates) == (1, 1)
    assert store.best(KEY, AVX2) != honest
    assert store.delete(origin=done.origin) == 1
    assert store.best(KEY, AVX2) == honest


def test_delete_takes_filters_together_and_needs_one(store):
    other = dataclasses.replace(record(1), machine="other")
    store.add([other, record(2), record(3, target=NEON), left := record(4, dag=STATIC)])
    with pytest.raises(lw.InputError, match="which records"):
        store.delete()
    assert store.delete(machine="other", target=NEON) == 0
    assert store.delete(machine="other") == 1
    assert store.delete(key=KEY) == 2
    assert list(store.find()) == store.bests() == [left]


def test_the_dag_is_stored_beside_its_key(store):
    renamed = matmul(lw.dim("rows"), 24, 16)
    store.add(records := [record(2), record(1, dag=renamed), record(1, dag=STATIC)])
    assert list(store.find(KEY)) == records[:2]
    assert store.workload(KEY).workload_key == KEY
    assert store.workload("0" * 24) is None
    best = store.best(KEY, AVX2)
    assert (best.dims, best.dims_for(DAG)) == ({"rows": 16}, {"m": 16})
    assert str(best.replay(DAG)) == str(lw.Schedule(DAG).split("c", "j", 4))


def test_workload_keys_page(store):
    store.add(records := [record(1, dag=matmul(n, 8, 8)) for n in range(1, 6)])
    keys = store.workload_keys()
    assert keys == sorted(set(keys))
    assert {r.workload_key for r in records} <= set(keys)
    assert store.workload_keys(after=keys[0], limit=3) == keys[1:4]


def test_import_takes_files_as_people_save_them(store):
    one, two, three = records = [record(1), record(2), record(3)]
    respelt = {"drift": 1, "threads": 2.0, "sizes": [16.0]}
    rewritten = json.dumps(json.loads(one.to_line()) | respelt, sort_keys=True)
    text = (
        f"\ufeff{one.to_line()}\r\n\r\n  \n{rewritten}\n\ufeff{two.to_line()}\r\n{three.to_line()}"
    )
    done = store.import_lines(io.BytesIO(text.encode()), "a friend")
    assert (done.added, done.duplicates, done.origin) == (3, 1, "a friend")
    assert list(store.find(origin="a friend")) == records


def edited(**fields):
    return json.dumps(json.loads(record(1).to_line()) | fields)


ILLEGAL = {"format": 1, "steps": [["parallel", 2, 2]]}  # the loop over k


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"format": 1, "workl', "not valid JSON"),
        (edited(schedule=ILLEGAL), "parallel"),
        (edited(workload_key=STATIC.workload_key), "has the key"),
        (edited(format=2), "upgrade"),
    ],
    ids=["cut", "illegal", "wrong key", "later format"],
)
def test_a_bad_line_is_named_and_nothing_is_imported(store, line, cause):
    with pytest.raises(lw.LoopwrightError, match=f"line 6: .*{cause}"):
        store.import_lines(file_of(*map(record, range(1, 5)), "", line, record(9)))
    assert list(store.find()) == store.bests() == []


def test_threads_share_a_store(store):
    records = [record(n + 1, m=n % 3) for n in range(24)]
    orders = [random.Random(seed).sample(records, len(records)) for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(store.add, orders)) == len(records)
    assert store.bests() == records[:3]
    assert sorted(map(Record.to_line, store.find())) == sorted(map(Record.to_line, records))


@pytest.mark.parametrize("backwards", [False, True])
def test_a_refuted_claim_is_not_the_best_while_its_refutation_stays(store, backwards):
    false, honest = record(0.001, status="confirmed"), record(2, tile=8)
    refutation = record(9).refuting([false], "it claims 1 us")
    elsewhere = record(1, m=3).refuting([honest], "this is another slot")
    additions = [([false], "theirs"), ([honest, elsewhere], "ours"), ([refutation], "third")]
    for records, origin in additions[:: -1 if backwards else 1]:
        store.add(records, origin)
    assert store.best(KEY, AVX2) == honest
    store.delete(origin="third")
    assert store.best(KEY, AVX2) == false
    store.add([record(None).refuting([false], "it gave a wrong result")])
    assert store.best(KEY, AVX2) == honest
    assert store.prune() == 2
    assert set(store.find()) == set(store.bests()) == {honest, elsewhere}


def test_a_drift_that_no_machine_has_is_not_taken_out(store):
    store.add([record(3, drift=7e7), fastest := record(1, drift=1e-7), record(2)])
    assert store.best(KEY, AVX2) == fastest


@pytest.mark.parametrize(
    "false",
    [record(1e-12), record(1e-6, dag=matmul(64, 64, 64)), record(1, m=10**12)],
    ids=["a femtosecond", "a nanosecond", "a millisecond"],
)
def test_a_time_past_the_limits_of_the_machine_is_refused(store, false):
    with pytest.raises(lw.InputError, match=r"line 2: it claims .* past the limits of cpu:znver3"):
        store.import_lines(file_of(record(1), false))
    assert list(store.find()) == []


def test_plans_are_stored_once_found_by_model_and_deleted_by_origin(store):
    first, second = a_plan(), a_plan(model="b" * 32, target="cpu:znver5", created=2.0)
    assert store.add_plans([first, first]) == 1
    lines = f"{second.to_line()}\n{first.to_line()}\n".encode()
    imported = store.import_lines(io.BytesIO(lines))
    assert (imported.added, imported.duplicates) == (1, 1)
    assert store.plans() == [first, second] and list(store.find()) == []
    assert store.plans("b" * 32) == store.plans(target="cpu:znver5") == [second]
    assert store.origins() == {imported.origin: 1, "local": 1}
    assert store.prune() == store.delete(key="anything") == 0
    assert store.delete(origin=imported.origin) == 1
    assert store.plans() == [first]

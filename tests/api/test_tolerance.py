"""Tuning and compiling with a tolerance. Errors are real; times are scripted where they decide."""

import itertools
import pickle

import numpy as np
import onnx
import onnx.parser
import pytest

import loopwright as lw
from loopwright import graph as g
from loopwright.api import accuracy, planning
from loopwright.errors import InputError
from loopwright.options import Options
from loopwright.records import open_store
from loopwright.scheduler import planner
from loopwright.scheduler.planner import Option
from loopwright.scheduler.search.budget import Budget
from tests.support.plans import script_the_clock

RNG = np.random.default_rng(0)
WEIGHTS = {name: RNG.standard_normal((32, 32), "float32") / 6 for name in ("a", "b")}


def network(**weights):
    """The error of `minor` hardly reaches the output."""
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["" : 20]>
        net (float[rows, 32] x) => (float[rows, 32] y) <float small = {0.01}> {
            [major] p = MatMul(x, a)    t = Tanh(p)    [minor] q = MatMul(t, b)
            u = Tanh(q)    s = Mul(u, small)    y = Add(t, s)
        }""")
    for name, array in (WEIGHTS | weights).items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def samples(count, seed=1):
    rng = np.random.default_rng(seed)
    return [{"x": rng.standard_normal((8, 32), "float32")} for _ in range(count)]


def error_of(model, feeds):
    t = np.tanh(feeds["x"].astype("float64") @ WEIGHTS["a"])
    want = t + 0.01 * np.tanh(t @ WEIGHTS["b"])
    return np.linalg.norm(model.run(feeds)[0] - want) / np.linalg.norm(want)


def plan_for(tolerance, model=None, inputs=None, **settings):
    options = Options(tolerance=tolerance)
    return planning.make_plan(model or network(), inputs or samples(4), options, **settings)


@pytest.fixture
def file(tmp_path):
    onnx.save(network(), tmp_path / "net.onnx")
    return tmp_path / "net.onnx"


def test_tuning_then_compiling(file, tmp_path, monkeypatch):
    script_the_clock(monkeypatch)
    records = tmp_path / "records.db"
    result = lw.tune(file, inputs=samples(4), tolerance=2e-3, trials=4, records=records)
    model = lw.compile(file, tolerance=2e-3, records=records)
    assert model.plan == result.plan and result.plan.summary() in str(result)
    assert model.plan.forms == {"major": "int16", "minor": "int8"}
    assert {k.workload_key for k in result.kernels} == {k.workload_key for k in model.kernels}
    assert all(1e-5 < error_of(model, feeds) < 2e-3 for feeds in samples(10, seed=2))
    assert lw.load(model.to_bytes()).plan == pickle.loads(pickle.dumps(model)).plan == model.plan
    assert lw.compile(network(), tolerance=1e-2, records=records).plan == model.plan
    for unasked in ({}, {"tolerance": 0}):
        exact = lw.compile(file, records=records, **unasked)
        assert exact.plan is None and error_of(exact, samples(1)[0]) < 1e-6
    with pytest.raises(InputError, match=r"the least is 0\.002.*lw\.tune"):
        lw.compile(file, tolerance=1e-3, records=records)
    with pytest.raises(InputError, match="no plan for this model"):
        lw.compile(network(b=WEIGHTS["a"]), tolerance=2e-3, records=records)


def test_the_cache_of_executables_follows_the_stored_plans(file, tmp_path, monkeypatch):
    script_the_clock(monkeypatch)
    records, tight = tmp_path / "records.db", plan_for(2e-3)
    script_the_clock(monkeypatch, speedup=2.0)
    with open_store(records, create=True) as store:
        for plan in (tight, plan_for(5e-2)):
            store.add_plans([plan])
            for _ in range(2):
                assert lw.compile(file, tolerance=5e-2, records=records).plan == plan
        assert set(plan.forms.values()) == {"int8"}
        store.delete(origin="local")
    with pytest.raises(InputError, match="no plan"):
        lw.compile(file, tolerance=5e-2, records=records)


def test_external_weights_are_part_of_a_models_key(tmp_path):
    def key(folder, model):
        (tmp_path / folder).mkdir()
        onnx.save(model, tmp_path / folder / "m.onnx", save_as_external_data=True, location="w")
        return planning.model_key(tmp_path / folder / "m.onnx")

    swapped = network(a=WEIGHTS["b"], b=WEIGHTS["a"])
    assert key("one", network()) == key("two", network()) != key("three", swapped)


def test_a_traced_module_finds_its_plan_when_it_is_traced_again(monkeypatch):
    def traced(weights):
        return g.trace(lambda x: g.tanh(x @ weights), g.TensorType(("rows", 32)))

    script_the_clock(monkeypatch)
    store = open_store(False)
    store.add_plans([plan_for(2e-3, traced(WEIGHTS["a"]))])
    assert lw.compile(traced(WEIGHTS["a"]), tolerance=2e-3, records=store).plan.forms == {
        "dense": "int16"
    }
    with pytest.raises(InputError, match="no plan"):
        lw.compile(traced(WEIGHTS["b"]), tolerance=2e-3, records=store)


def test_a_model_that_carries_state_follows_its_plan(monkeypatch):
    def step(x, h):
        after = g.tanh(x @ WEIGHTS["a"] + h)
        return after * 2, after

    module = g.trace(step, *[g.TensorType(("rows", 32))] * 2, outputs=["y", "next"])
    script_the_clock(monkeypatch)
    store, carry = open_store(False), {"h": "next"}
    store.add_plans([planning.make_plan(module, samples(2), Options(tolerance=2e-3, carry=carry))])
    stream, h = lw.compile(module, tolerance=2e-3, carry=carry, records=store).stream(), 0
    for feeds in samples(3, seed=2):
        h = np.tanh(feeds["x"].astype("float64") @ WEIGHTS["a"] + h)
        assert 1e-5 < accuracy.relative_error(stream.run(feeds), [2 * h]) < 2e-3


def test_a_sample_that_did_not_choose_makes_the_planner_back_off(monkeypatch):
    weights = WEIGHTS["a"].copy()
    weights[0] = 0
    module = g.trace(lambda x: x @ weights, g.TensorType(("rows", 32)))
    usual, spiked = samples(2), samples(2)
    spiked[1]["x"][:, 0] = 100  # it takes up int8's range, and adds nothing to the result
    script_the_clock(monkeypatch)
    assert plan_for(3e-2, module, usual).forms == {"dense": "int8"}
    careful = plan_for(3e-2, module, spiked)
    assert careful.forms == {"dense": "int16"} and careful.error < 3e-2


@pytest.mark.parametrize(("finer", "form"), [(0.9, "int8"), (0.995, "int16"), (1.1, "int16")])
def test_a_coarser_form_must_be_faster_in_the_whole_model(monkeypatch, finer, form):
    script_the_clock(monkeypatch, finer=finer)
    assert set(plan_for(0.2).forms.values()) == {form}


def test_errors_that_vary_from_input_to_input_get_a_wider_margin():
    rng, misses = np.random.default_rng(0), []
    for spread in (0.05, 0.15, 0.3):
        for errors in rng.lognormal(-7, spread, (500, 5)):
            misses.append(errors[4] > planner.likely_worst(errors[:4]))
    assert np.mean(misses) < 0.02  # the worst of the four samples is passed one time in five
    assert planner.likely_worst([1e-3, 1.01e-3, 0.99e-3]) < 1.06e-3
    assert planner.likely_worst([1e-9, 1e-3]) == pytest.approx(2.5e-3)
    assert planner.likely_worst([0, 0.1]) == 0.1 and planner.likely_worst([1, np.inf]) == np.inf


def test_a_planner_that_is_short_of_time_tries_the_likeliest_form(monkeypatch):
    script_the_clock(monkeypatch)
    plan = plan_for(5e-2, budget=Budget(1e-3, None))
    assert set(plan.forms.values()) == {"int16"} and plan.error < 5e-2


@pytest.mark.parametrize(("tolerance", "speedup"), [(1e-9, 1.5), (2e-3, 0.9)])
def test_if_nothing_fits_or_gains_the_model_is_exact(monkeypatch, caplog, tolerance, speedup):
    script_the_clock(monkeypatch, speedup=speedup)
    store = open_store(False)
    store.add_plans([plan_for(tolerance)])
    model = lw.compile(network(), tolerance=tolerance, records=store)
    assert model.plan.is_exact and "no narrower form" in caplog.text
    exact = lw.compile(network(), records=False)
    np.testing.assert_array_equal(model.run(samples(1)[0]), exact.run(samples(1)[0]))


def test_a_metric_takes_the_place_of_the_norm(monkeypatch):
    def strict(got, want):
        return 1000 * np.abs(got[0] - want[0]).max()

    script_the_clock(monkeypatch)
    assert plan_for(5e-2, metric=strict).forms["major"] == "exact"
    lenient = plan_for(1e-9, metric=lambda got, want: 0)
    assert set(lenient.forms.values()) == {"int8"} and lenient.error == 0


def test_with_the_real_clock_every_form_is_timed_and_the_error_holds():
    plan = plan_for(2e-3, threads=1)
    assert {"exact", "float16", "int16", "int8"} <= {point.name for point in plan.points}
    assert plan.error <= 2e-3 and plan.speedup >= 1
    assert len({point.speedup for point in plan.points}) >= 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *(({"tolerance": t}, "tolerance must be") for t in (-1e-3, np.nan, np.inf, "1e-3", True)),
        ({"inputs": None}, "at least two"),
        ({"inputs": samples(1)[0]}, "at least two"),
        ({"inputs": samples(1) + samples(1)}, "are equal"),
        ({"inputs": [1, 2]}, "list of dicts"),
        ({"inputs": [*samples(1), {"z": np.zeros(3)}]}, "sample 2 does not fit"),
        ({"inputs": [*samples(1), {"x": np.zeros((2, 31), "float32")}]}, "sample 2 does not fit"),
        ({"metric": "cosine"}, "metric takes a function"),
        ({"metric": lambda got, want: "small"}, "must return one number"),
        ({"metric": lambda got, want: 0, "tolerance": None}, "pass tolerance="),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(InputError, match=message):
        lw.tune(network(), records=False, **{"inputs": samples(2), "tolerance": 2e-3} | arguments)


def test_the_error_is_the_worst_of_the_float_outputs_and_others_must_be_equal():
    error, ones, ids = accuracy.relative_error, np.ones(4, "float32"), np.arange(4)
    assert error([ones * 1.25, (ones * 150,), ids], [ones, (ones * 100,), ids]) == 0.5
    assert error([ones, ids[::-1]], [ones, ids]) == error([ones[:3]], [ones]) == np.inf
    assert error([ones * 0], [ones * 0]) == 0 and error([ones], [ones * 0]) == np.inf
    masked = np.array([-np.inf, np.nan, 2])
    assert error([masked * 1.5], [masked]) == 0.5
    assert error([-masked], [masked]) == error([ones * np.nan], [ones]) == np.inf


def test_the_choice_is_within_its_allowance_and_close_to_the_best():
    rng, ratios = np.random.default_rng(0), []
    for _ in range(40):
        sites = [
            [Option(t, 0), Option(t / 2, e), Option(t / 4, 8 * e)]
            for t, e in rng.uniform(0.1, 1, (6, 2))
        ]
        allowance = rng.uniform(0.5, 10)

        def seconds(mixture, sites=sites):
            return sum(own[place].time for own, place in zip(sites, mixture, strict=True))

        every = itertools.product(range(3), repeat=6)
        best = min(seconds(m) for m in every if planner.expected_error(sites, m) <= allowance)
        chosen = planner.best_within(sites, allowance)
        assert planner.expected_error(sites, chosen) <= allowance
        ratios.append(seconds(chosen) / best)
    assert np.mean(ratios) < 1.03

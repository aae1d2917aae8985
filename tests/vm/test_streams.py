"""A stream gives what onnxruntime gives when each call's state is fed to the next by hand."""

import pickle
import platform
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import loopwright as lw
from tests.support.decoders import (
    ByHand,
    concatenating_decoder,
    grouped_decoder,
    recurrent_model,
    tokens,
)
from tests.support.onnx.models import extended, parse
from tests.support.peer import assert_close, values


def compiled(model, carry=True, **options):
    return lw.compile(model, carry=carry, records=False, **options)


def follow(model, stream, counts, batch=1):
    peer = ByHand(model)
    for seed, count in enumerate(counts):
        feeds = tokens(batch, stream.length, count, seed)
        assert_close(stream.run(feeds), peer.run(feeds))
    assert stream.length == sum(counts)
    assert_close([stream.state[name] for name in peer.state], list(peer.state.values()))


def routines(model):
    return {kernel.name for kernel in model.program.kernels}


@pytest.fixture(scope="module")
def decoder():
    source = grouped_decoder()
    return source, compiled(source)


def test_grouped_attention_through_prompts_tokens_and_growth(decoder):
    source, model = decoder
    assert [port.name for port in model.inputs] == ["x", "attention_mask"]
    assert [port.name for port in model.outputs] == ["y"]
    follow(source, model.stream(), [5, 1, 1, 2, 3, 250, 1, 40, 1])
    follow(source, model.stream(), [3, 1, 1], batch=3)


def test_no_call_copies_a_cache(decoder):
    for model in (decoder[1], compiled(concatenating_decoder())):
        assert {"append_in_place", "cached_attention"} <= routines(model)
        assert not any("cache" in k.name or "broadcast" in k.name for k in model.kernels)
        assert len(model.program.outputs) == 1


@pytest.mark.parametrize(
    "options",
    [
        {"heads": 7, "shared": 1, "attributes": ", softcap = 2.0, local_window_size = 6"},
        pytest.param({"heads": 2, "shared": 2, "depth": 80}, marks=pytest.mark.slow),
        pytest.param({"heads": 8, "shared": 2, "depth": 128}, marks=pytest.mark.slow),
        {"attributes": ", smooth_softmax = 1"},
    ],
)
def test_other_forms_of_grouped_attention(options):
    source = grouped_decoder(layers=1, **options)
    model = compiled(source)
    assert "cached_attention" in routines(model)
    follow(source, model.stream(), [9, 1, 3, 140, 1, 4])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("call", "pasts"),
    [
        ('ms.MultiHeadAttention<num_heads = 3, unidirectional = 1>(x, x, x, "", "", "", {})', "kv"),
        ('ms.Attention<num_heads = 3, unidirectional = 1>(x, w, b, "", {})', "s"),
    ],
)
def test_other_operators_append_in_place(call, pasts):
    names, outputs = ([f"{kind}_{part}" for part in pasts] for kind in ("past", "present"))
    types = [f"float[{'2, ' * (pasts == 's')}batch, 3, past, 8] {name}" for name in names]
    source = extended(
        f"y, {', '.join(outputs)} = {call.format(', '.join(names))}",
        ", ".join(["float[batch, new, 24] x", *types]),
        " ".join(["y", *outputs]),
        w=values((24, 72)) / 4,
        b=values((72,)),
    )
    model, peer = compiled(source), ByHand(source, dict(zip(names, outputs, strict=True)))
    assert len(model.program.outputs) == 1
    stream = model.stream()
    for count in (5, 1, 2):
        feeds = {"x": values((2, count, 24), seed=count)}
        assert_close(stream.run(feeds), peer.run(feeds))


@pytest.mark.slow
def test_a_cache_of_float16():
    source = grouped_decoder(layers=1)
    halved = onnx.ModelProto.FromString(source.SerializeToString())
    for port in halved.graph.input:
        if port.name != "attention_mask":
            port.type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
    for tensor in halved.graph.initializer:
        if (array := onnx.numpy_helper.to_array(tensor)).dtype == "float32":
            tensor.CopyFrom(onnx.numpy_helper.from_array(array.astype("float16"), tensor.name))
    model, peer = compiled(halved), ByHand(source)
    assert "cached_attention" in routines(model)
    stream = model.stream()
    for count in (5, 1, 2):
        feeds = tokens(1, stream.length, count)
        (got,) = stream.run(feeds | {"x": feeds["x"].astype("float16")})
        np.testing.assert_allclose(got, peer.run(feeds)[0], atol=2e-2)


@pytest.mark.slow
def test_attention_over_caches_with_narrow_vectors():
    source = grouped_decoder(layers=1, depth=48)
    target = "cpu:x86-64-v2" if platform.machine() == "x86_64" else "cpu:armv8-a"
    follow(source, compiled(source, target=target).stream(), [9, 1, 70, 1])


@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"opt_level": 0}, marks=pytest.mark.slow),
        pytest.param({"executor": "debug"}, marks=pytest.mark.slow),
    ],
)
def test_a_past_that_is_concatenated(options):
    source = concatenating_decoder()
    follow(source, compiled(source, **options).stream(), [7, 1, 2, 130, 1], batch=2)


def test_padding_is_masked_and_rows_of_padding_are_as_in_the_file():
    source = concatenating_decoder()
    stream, peer = compiled(source).stream(), ByHand(source)
    for count in (6, 1, 1):
        feeds = tokens(2, stream.length, count)
        feeds["attention_mask"][0, :3] = 0
        assert_close(stream.run(feeds), peer.run(feeds))


def test_sequences_of_different_lengths_in_one_stream(decoder):
    source, model = decoder
    stream, peer = model.stream(), ByHand(source)
    for count in (6, 1, 1):
        feeds = tokens(2, stream.length, count)
        feeds["attention_mask"][1, 4:6] = 0
        assert_close(*([y[:, :4]] for (y,) in (stream.run(feeds), peer.run(feeds))))


def test_truncate_copy_reset_and_initial(decoder):
    _, model = decoder
    prompt, token, other = (tokens(1, *call) for call in ((0, 5), (5, 1, 1), (5, 1, 2)))
    stream = model.stream()
    (first,) = stream.run(prompt)
    twin, resumed = stream.copy(), model.stream(stream.state)
    (wanted,) = stream.run(token)
    twin.run(other)
    assert np.array_equal(resumed.run(token)[0], wanted)
    assert not np.array_equal(*(s.state["past_key_values.0.key"] for s in (stream, twin)))
    twin.truncate(5)
    assert twin.length == 5
    assert np.array_equal(twin.run(token)[0], wanted)
    resumed.reset()
    assert np.array_equal(resumed.run(token)[0], wanted)
    stream.reset()
    assert stream.length == 0
    assert np.array_equal(stream.run(prompt)[0], first)
    assert np.array_equal(model.run(prompt)[0], first)
    assert any(timing.calls for timing in model.profile(prompt, 1))
    for length in (-1, 6, 1.5, None):
        with pytest.raises(lw.InputError, match="length 5 cannot be truncated"):
            stream.truncate(length)


def test_a_call_that_fails_leaves_the_stream_as_it_was(decoder):
    _, model = decoder
    limited = lw.load(model.to_bytes(), memory_limit=2_000_000)
    stream, clean = limited.stream(), model.stream()
    with pytest.raises(lw.ShapeError):
        stream.run(tokens(2, 1, 3))
    for each in (stream, clean):
        each.run(tokens(1, 0, 5))
    for feeds, error, message in [
        (tokens(1, 0, 1), lw.ShapeError, "holds 5 positions and 1 are new"),
        (tokens(1, 6, 1), lw.ShapeError, "total"),
        (tokens(2, 5, 1), lw.ShapeError, "batch"),
        (tokens(1, 5, 400), lw.ShapeError, "the model has 320 positions.*of length 5"),
        (tokens(1, 5, 9000), lw.ResourceError, "memory_limit"),
        ({"x": np.zeros((1, 1, 3), "float32")}, lw.InputError, "attention_mask"),
    ]:
        with pytest.raises(error, match=message):
            stream.run(feeds)
        assert stream.length == 5
    token = tokens(1, 5, 1)
    assert np.array_equal(stream.run(token)[0], clean.run(token)[0])


def test_streams_run_at_the_same_time(decoder):
    _, model = decoder

    def talk(seed):
        stream = model.stream()
        return [stream.run(tokens(1, step, 1, seed))[0] for step in range(40)]

    with ThreadPoolExecutor(4) as pool:
        assert np.array_equal(list(pool.map(talk, range(4))), list(map(talk, range(4))))


def test_a_saved_model_has_streams_and_stores_no_state(decoder):
    source, model = decoder
    again = pickle.loads(pickle.dumps(model))
    follow(source, again.stream(), [2, 1])
    assert not again.program.states


def test_recurrent_state_starts_as_zeros():
    source, pairs = recurrent_model(), {"state": "stateN"}
    with pytest.raises(lw.InputError, match=r"carry=\{'state': 'stateN'\}"):
        compiled(source)
    model = compiled(source, pairs)
    stream, peer = model.stream(), ByHand(source, pairs)
    steps = [{"x": np.full((3, 4), step, "float32")} for step in (1, -2, 0.5)]
    for feeds in steps:
        twin = stream.copy()
        assert_close(stream.run(feeds), wanted := peer.run(feeds))
        assert_close(twin.run(feeds), wanted)
    assert_close(model.stream(peer.state).run(steps[0]), stream.run(steps[0]))
    assert stream.length == 4
    with pytest.raises(lw.InputError, match="no axis of positions"):
        stream.truncate(2)
    with pytest.raises(lw.ShapeError, match="must have shape"):
        model.stream({"state": np.zeros((3, 5), "float32")})
    with pytest.raises(lw.InputError, match="did you mean 'state'"):
        model.stream({"stat": np.zeros((3, 4), "float32")})


@pytest.mark.parametrize(
    ("body", "window"),
    [
        ("present = Concat<axis = 0>(past, x)\n all = Identity(present)", 99),
        ("present = Concat<axis = 0>(past, x)\n all = Concat<axis = 0>(past, x, present)", 99),
        ("all = Concat<axis = 0>(past, x)\n present = Slice(all, first, end)", 4),
    ],
)
def test_state_that_grows_without_attention(body, window):
    source = parse(
        "g (float[p, 3] past, float[n, 3] x) => (float[m, 3] present, float[k, 3] y)"
        f"<int64[1] first = {{-4}}, int64[1] end = {{999}}> {{ {body}\n y = Identity(all) }}"
    )
    stream, peer = compiled(source).stream(), ByHand(source, {"past": "present"})
    for count in (2, 1, 3):
        feeds = {"x": np.random.default_rng(count).random((count, 3), "float32")}
        assert_close(stream.run(feeds), peer.run(feeds))
    assert stream.length == min(6, window)
    stream.truncate(2)
    assert np.array_equal(stream.state["past"], peer.state["past"][:2])


@pytest.mark.parametrize(
    ("carry", "message"),
    [
        ({"stat": "stateN"}, "no input 'stat'"),
        ({"state": "statN"}, "no output 'statN'"),
        ({"state": "y"}, "cannot be carried"),
        ("yes", "carry must be True"),
        ({}, "carry must be True"),
    ],
)
def test_pairs_that_do_not_fit_are_refused(carry, message):
    with pytest.raises(lw.InputError, match=message):
        compiled(recurrent_model(), carry)


def test_a_model_without_carry_has_no_streams():
    with pytest.raises(lw.InputError, match="compile with carry="):
        compiled(recurrent_model(), False).stream()


def test_tuning_sees_the_kernels_that_compiling_makes(decoder):
    from loopwright.api.tuning import work_of
    from loopwright.options import Options

    source, model = decoder
    keys = {kernel.workload_key for kernel in model.kernels}
    for inputs in (None, tokens(1, 0, 3)):
        work = work_of(source, None, inputs, Options(carry=True))
        assert {task.dag.workload_key for task in work.tasks} == keys

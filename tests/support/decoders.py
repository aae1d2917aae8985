"""Small models with state, and onnxruntime as the oracle of a stream."""

import numpy as np

from tests.support.onnx.models import extended, ints, parse
from tests.support.peer import session_of, values

WIDTH = 24
POSITIONS = 320


def _names(kind, layers):
    return [f"{kind}.{layer}.{part}" for layer in range(layers) for part in ("key", "value")]


def _with_usual_names(model, layers):
    """ONNX's text syntax has no dots in names."""
    usual = _names("past_key_values", layers) + _names("present", layers)
    renamed = {name.replace(".", "_"): name for name in usual}
    for value in (*model.graph.input, *model.graph.output):
        value.name = renamed.get(value.name, value.name)
    for node in model.graph.node:
        for names in (node.input, node.output):
            names[:] = [renamed.get(name, name) for name in names]
    return model


def _decoder(body, layers, shared, depth, **constants):
    pasts = [
        f"float[batch, {shared}, past, {depth}] {n}" for n in _names("past_key_values", layers)
    ]
    inputs = [f"float[batch, new, {WIDTH}] x", "int64[batch, total] attention_mask", *pasts]
    texts = ", ".join(inputs), " ".join(["y", *_names("present", layers)])
    model = extended(body, *(text.replace(".", "_") for text in texts), **constants)
    return _with_usual_names(model, layers)


def grouped_decoder(layers=2, heads=6, shared=2, depth=16, attributes=""):
    """As onnxruntime-genai's builder writes a decoder."""
    body = """
        seen = ReduceSum<keepdims = 0>(attention_mask, one)
        before = Sub(seen, one)
        last = Cast<to = 6>(before)
        size = Shape<start = 1>(attention_mask)
        length = Cast<to = 6>(size)
        h0 = Identity(x)
    """
    for i in range(layers):
        body += f"""
            packed{i} = MatMul(h{i}, into)
            heads{i}, present_{i}_key, present_{i}_value = ms.GroupQueryAttention
                <num_heads = {heads}, kv_num_heads = {shared}, do_rotary = 1{attributes}>
                (packed{i}, "", "", past_key_values_{i}_key, past_key_values_{i}_value,
                 last, length, cos, sin)
            h{i + 1} = MatMul(heads{i}, back)
        """
    angles = values((POSITIONS, depth // 2), seed=3) * 3
    return _decoder(
        f"{body} y = Identity(h{layers})",
        layers,
        shared,
        depth,
        one=ints([1]),
        into=values((WIDTH, (heads + 2 * shared) * depth), seed=1) / 4,
        back=values((heads * depth, WIDTH), seed=2) / 8,
        cos=np.cos(angles),
        sin=np.sin(angles),
    )


def concatenating_decoder(shared=2, group=2, depth=10):
    """As PyTorch exports a decoder: it joins the past, repeats its heads and adds a mask."""
    heads = shared * group
    body = """
        held = Shape<start = 2, end = 3>(past_key_values_0_key)
        count = Shape<start = 1, end = 2>(x)
        both = Add(held, count)
        begin = Squeeze(held)
        end = Squeeze(both)
        rows = Range(begin, end, one)
        columns = Range(zero, end, one)
        down = Unsqueeze(rows, second)
        causal = LessOrEqual(columns, down)
        given = Cast<to = 9>(attention_mask)
        real = Unsqueeze(given, middle)
        kept = And(causal, real)
        bias = Where(kept, nothing, lowest)
        size = Shape<end = 1>(x)
        wide = Concat<axis = 0>(size, groups, both, deep)
        flat = Concat<axis = 0>(size, heads, both, deep)
    """
    for name in "qkv":
        body += f"""
            {name}0 = MatMul(x, w{name})
            {name}1 = Reshape({name}0, by_{"head" if name == "q" else "shared"})
            {name} = Transpose<perm = [0, 2, 1, 3]>({name}1)
        """
    for name, part in (("k", "key"), ("v", "value")):
        body += f"""
            present_0_{part} = Concat<axis = -2>(past_key_values_0_{part}, {name})
            {name}2 = Unsqueeze(present_0_{part}, third)
            {name}3 = Expand({name}2, wide)
            {name}4 = Reshape({name}3, flat)
        """
    body += """
        kt = Transpose<perm = [0, 1, 3, 2]>(k4)
        products = MatMul(q, kt)
        scaled = Mul(products, scale)
        scores = Add(scaled, bias)
        weights = Softmax<axis = -1>(scores)
        mixed = MatMul(weights, v4)
        y = Transpose<perm = [0, 2, 1, 3]>(mixed)
    """
    integers = {"zero": 0, "one": 1, "second": [1], "third": [2], "middle": [1, 2]}
    integers |= {"groups": [shared, group], "heads": [heads], "deep": [depth]}
    integers |= {"by_head": [0, 0, heads, depth], "by_shared": [0, 0, shared, depth]}
    floats = {"nothing": 0, "lowest": np.finfo("float32").min, "scale": 0.3}
    return _decoder(
        body,
        1,
        shared,
        depth,
        **{name: ints(value) for name, value in integers.items()},
        **{name: np.array(value, "float32") for name, value in floats.items()},
        wq=values((WIDTH, heads * depth), seed=1) / 4,
        wk=values((WIDTH, shared * depth), seed=2) / 4,
        wv=values((WIDTH, shared * depth), seed=3) / 4,
    )


def recurrent_model():
    return parse(
        """g (float[batch, 4] x, float[?, 4] state) => (float[batch, 1] y, float[?, 4] stateN)
        <int64[1] last = {1}> {
            both = Add(x, state)
            stateN = Tanh(both)
            y = ReduceSum(stateN, last)
        }"""
    )


def tokens(batch, held, count, seed=0):
    """The feeds of a decoder that has seen `held` tokens."""
    mask = np.ones((batch, held + count), "int64")
    return {"x": values((batch, count, WIDTH), seed=seed), "attention_mask": mask}


class ByHand:
    """Runs a model in onnxruntime, and feeds its outputs back."""

    def __init__(self, model, pairs=None):
        self.session, self.state = session_of(model), {}
        self.inputs = {port.name: port.shape for port in self.session.get_inputs()}
        usual = [name for name in self.inputs if name.startswith("past")]
        self.pairs = pairs or {name: name.replace("past_key_values", "present") for name in usual}

    def run(self, feeds):
        sizes = {"past": 0, "p": 0, "batch": len(feeds["x"]), None: len(feeds["x"])}
        for name in self.pairs.keys() - self.state.keys():
            shape = [sizes.get(size, size) for size in self.inputs[name]]
            self.state[name] = np.zeros(shape, feeds["x"].dtype)
        names = [port.name for port in self.session.get_outputs()]
        results = dict(zip(names, self.session.run(None, feeds | self.state), strict=True))
        self.state = {name: results.pop(output) for name, output in self.pairs.items()}
        return list(results.values())

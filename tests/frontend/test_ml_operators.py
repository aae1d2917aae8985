"""The operators of ai.onnx.ml, in the forms that exporters seldom write, and malformed."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import loopwright as lw
from tests.support.onnx.classical import assert_agrees, ml_model, model_of

EDGES = np.float32([-np.inf, -3e38, -1.5, -1e-45, -0.0, 0, 1e-45, 1, 2, 3e38, np.inf, np.nan])
MODES = ["LEQ", "LT", "GTE", "GT", "EQ", "NEQ"]
X = np.float32([[1, -2, 3], [0, 0, 0], [-4, -1, -2], [0.5, 7, 2]])
WORDS = np.array([["b", "a"], ["?", "é"]], object)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def random_trees(random, count, targets, prefix="target", dense=False):
    """Every mode, with thresholds at the edges of float32, and ids in no order."""
    nodes, weights = [], []

    def grow(tree, ids, depth):
        own = ids.pop()
        nodes.append(node := [tree * 3, own, random.integers(3), "LEAF", 0.0, 0, 0, 0])
        if depth and random.random() < 0.85:
            node[3:6] = f"BRANCH_{random.choice(MODES)}", random.choice(EDGES), random.integers(2)
            node[6:] = grow(tree, ids, depth - 1), grow(tree, ids, depth - 1)
        else:
            chosen = (
                random.permutation(targets)[: random.integers(3)] if dense else [tree % targets]
            )
            weights.extend([tree * 3, own, target, random.normal()] for target in chosen)
        return own

    for tree in range(count):
        grow(tree, random.permutation(200).tolist(), 4)
    names = "treeids nodeids featureids modes values missing_value_tracks_true truenodeids"
    keys = [f"nodes_{name}" for name in [*names.split(), "falsenodeids"]]
    keys += [f"{prefix}_{name}" for name in ("treeids", "nodeids", "ids", "weights")]
    columns = [*zip(*nodes, strict=True), *zip(*weights, strict=True)]
    return {key: np.array(column).tolist() for key, column in zip(keys, columns, strict=True)}


def walked(trees, row, targets):
    """The weights that the row reaches, for each target, straight from the standard's text."""
    tests = dict(zip(MODES, (np.less_equal, np.less, np.greater_equal, np.greater), strict=False))
    tests |= {"EQ": np.equal, "NEQ": np.not_equal}
    columns = list(trees.values())
    nodes = {(tree, own): rest for tree, own, *rest in zip(*columns[:8], strict=True)}
    reached = set()
    for tree, own in dict(reversed(nodes)).items():  # the first node of each tree
        while (node := nodes[tree, own])[1] != "LEAF":
            feature, mode, value, missing, true, false = node
            x = row[feature]
            own = true if tests[mode[7:]](x, value) or (missing and np.isnan(x)) else false
        reached.add((tree, own))
    found = [(t, w) for *leaf, t, w in zip(*columns[8:], strict=True) if tuple(leaf) in reached]
    return [[weight for t, weight in found if t == target] for target in range(targets)]


@pytest.mark.parametrize(
    ("aggregate", "targets", "dense", "dtype"),
    [
        ("SUM", 3, False, "float32"),
        ("MIN", 3, True, "float32"),
        slow("AVERAGE", 1, False, "float64"),
        slow("SUM", 4, True, "float64"),
        slow("MAX", 2, True, "float32"),
    ],
)
def test_every_comparison_at_every_edge(aggregate, targets, dense, dtype):
    random = np.random.default_rng(targets)
    trees, x = random_trees(random, 21, targets, dense=dense), random.choice(EDGES, (333, 3))
    x, base = x.astype(dtype), [0.25, -1.0, 2.0, 3.0][:targets]
    options = {"aggregate_function": aggregate, "n_targets": targets, "base_values": base}
    model = lw.compile(ml_model("TreeEnsembleRegressor", x, **trees, **options), records=False)
    combine = {"SUM": sum, "AVERAGE": lambda w: sum(w) / 21, "MIN": min, "MAX": max}[aggregate]
    want = [[combine(w or [0]) for w in walked(trees, row, targets)] for row in x]
    for count in (0, 1, 65, 333):
        (got,) = model.run({"x": x[:count]})
        np.testing.assert_allclose(got, np.add(want, base)[:count], 1e-6, 1e-6)


def test_sets_of_members():
    sets = [[1.0], [2.0, -1.5, 0.0, np.inf, -np.inf], [1e-45, 1.0, 1.0, 3e38]] * 2
    members = np.float32([value for values in sets for value in [*values, np.nan]])
    count, x = len(sets), EDGES[:, None]
    proto = ml_model(
        "TreeEnsemble", x, ml=5, n_targets=count, tree_roots=range(count),
        nodes_modes=numpy_helper.from_array(np.full(count, 6, "uint8")),
        nodes_splits=numpy_helper.from_array(np.zeros(count, "float32")),
        nodes_featureids=[0] * count, nodes_missing_value_tracks_true=[0, 0, 0, 1, 1, 1],
        nodes_trueleafs=[1] * count, nodes_truenodeids=range(count),
        nodes_falseleafs=[1] * count, nodes_falsenodeids=[count] * count,
        leaf_targetids=[*range(count), 0], membership_values=numpy_helper.from_array(members),
        leaf_weights=numpy_helper.from_array(np.float32([1] * count + [0])),
    )  # fmt: skip
    want = [np.isin(EDGES, np.float32(s)) | np.isnan(EDGES) & (i > 2) for i, s in enumerate(sets)]
    np.testing.assert_array_equal(lw.compile(proto, records=False).run({"x": x})[0].T, want)


def stump(prefix="class", **changes):
    nodes = {"treeids": [0, 0, 0], "nodeids": [0, 1, 2], "featureids": [1, 0, 0]}
    nodes |= {"modes": ["BRANCH_LEQ", "LEAF", "LEAF"], "values": [0.0, 0.0, 0.0]}
    nodes |= {"truenodeids": [1, 0, 0], "falsenodeids": [2, 0, 0]}
    leaves = {"treeids": [0, 0], "nodeids": [1, 2], "ids": [0, 0], "weights": [0.2, 0.7]}
    attributes = {f"nodes_{key}": value for key, value in nodes.items()}
    return attributes | {f"{prefix}_{key}": value for key, value in leaves.items()} | changes


def test_the_code_does_not_grow_with_the_trees():
    def code_bytes(count):
        trees = random_trees(np.random.default_rng(0), count, 1)
        proto = ml_model("TreeEnsembleRegressor", X, n_targets=1, **trees)
        return sum(len(k.native.code) for k in lw.compile(proto, records=False).program.kernels)

    assert code_bytes(600) < 1.1 * code_bytes(30)


def test_two_classes_with_a_score_each_get_the_label_of_the_greater():
    leaves = {"class_treeids": [0] * 4, "class_nodeids": [1, 1, 2, 2], "class_ids": [0, 1, 0, 1]}
    trees = stump(**leaves, class_weights=[0.75, 0.25, 0.125, 0.875], classlabels_int64s=[5, 7])
    model = lw.compile(ml_model("TreeEnsembleClassifier", X, **trees), records=False)
    labels, scores = model.run({"x": X[2:]})
    assert (labels.tolist(), scores.tolist()) == ([5, 7], [[0.75, 0.25], [0.125, 0.875]])


def test_a_single_target_is_transformed_too():
    trees = stump("target", n_targets=1, post_transform="LOGISTIC")
    model = lw.compile(ml_model("TreeEnsembleRegressor", X, **trees), records=False)
    np.testing.assert_allclose(model.run({"x": X[2:]})[0], 1 / (1 + np.exp([[-0.2], [-0.7]])), 1e-6)


def tensor(values, dtype):
    return numpy_helper.from_array(np.array(values, dtype))


LINEAR = {"coefficients": [0.1, 0.02, 0.0, 0.0, 0.0, 0.0, 0.03, -0.01, 0.05], "targets": 3}
ONE = {"coefficients": [0.1, 0.02, 0.03], "intercepts": [0.05]}
SVM = {"support_vectors": X[:2].ravel(), "coefficients": [0.5, -1.0], "rho": [0.25]}
RBF = {**SVM, "kernel_type": "RBF", "kernel_params": [0.1, 0.0, 3.0]}
WIDE = {"nodes_values_as_tensor": tensor([1e-60, 0, 0], "float64"), "nodes_values": None}
FORMS = [
    ("LabelEncoder", WORDS, {"ml": 1, "classes_strings": ["a", "é", "b"]}),
    ("LabelEncoder", np.int64([2, 0, 9]), {"ml": 1, "classes_strings": ["a", "é", "b"]}),
    ("LabelEncoder", EDGES, {"ml": 4, "keys_floats": [np.nan, 0.0], "values_strings": [*"xy"]}),
    ("LabelEncoder", WORDS, {"keys_strings": ["a", "b"], "values_strings": ["b", "c"]}),
    ("LabelEncoder", np.int64([5, 6]), {"keys_int64s": [6], "values_floats": [0.5]}),
    ("CategoryMapper", WORDS, {"cats_strings": ["a", "b"], "cats_int64s": [2**60, -4]}),
    ("CategoryMapper", np.int64([3, 1]), {"cats_strings": ["a", "b"], "cats_int64s": [3, 4]}),
    ("OneHotEncoder", np.float32([[1.5, np.nan], [0, 7]]), {"cats_int64s": [1, 0]}),
    ("Imputer", X.astype("int64"), {"imputed_value_int64s": [7, 8, 9]}),
    ("Imputer", X, {"imputed_value_floats": [9.0], "replaced_value_float": -2.0}),
    ("Scaler", X.astype("int32"), {"offset": [1.5], "scale": [2.0]}),
    ("Scaler", X.astype("float64") + 1e9, {"offset": [1e9] * 3, "scale": [1.0, 2.0, 3.0]}),
    *(("Normalizer", X, {"norm": norm}) for norm in ("MAX", "L1", "L2")),
    ("Normalizer", X[0].astype("int64"), {"norm": "L1"}),
    *(("FeatureVectorizer", X, {"inputdimensions": [width]}) for width in (2, 5)),
    ("ZipMap", X, {"classlabels_int64s": [9, 2, 4]}),
    *(
        ("LinearRegressor", X[[0, 3]], {**LINEAR, "post_transform": transform})
        for transform in ("SOFTMAX", "SOFTMAX_ZERO", "LOGISTIC", "PROBIT")
    ),
    ("LinearClassifier", X, {**ONE, "classlabels_strings": ["no", "yes"]}),
    ("LinearClassifier", X, {**ONE, "classlabels_ints": [0, 1], "post_transform": "LOGISTIC"}),
    ("SVMRegressor", X, {**RBF, "n_supports": 2, "one_class": 1}),
    ("SVMRegressor", X, {**RBF, "support_vectors": None, "coefficients": [1.0, 2.0, 3.0]}),
    ("SVMClassifier", X, {**RBF, "vectors_per_class": [1, 1], "classlabels_ints": [3, 4]}),
    ("TreeEnsembleRegressor", X, stump("target", n_targets=1, post_transform="PROBIT", ml=1)),
    ("TreeEnsembleRegressor", X.astype("float64") * 1e-60, stump("target", n_targets=1, **WIDE)),
    ("TreeEnsembleClassifier", X, stump(classlabels_int64s=[5, 7], base_values=[0.05])),
    ("TreeEnsembleClassifier", X, stump(classlabels_strings=[*"ab"], class_weights=[-0.2, 0.3])),
]


@pytest.mark.parametrize(
    ("op_type", "x", "attributes"), [slow(*f) if i % 8 else f for i, f in enumerate(FORMS)]
)
def test_a_form_agrees_with_onnxruntime(op_type, x, attributes):
    assert_agrees(ml_model(op_type, x, **attributes), {"x": x})


@pytest.mark.parametrize(
    ("op_type", "attributes"),
    [
        ("DictVectorizer", {"int64_vocabulary": [4, 9, 1, 4]}),
        slow("CastMap", {"cast_to": "TO_INT64"}),
        slow("CastMap", {"map_form": "SPARSE", "max_map": 6}),
    ],
)
def test_maps_as_inputs(op_type, attributes):
    values = helper.make_tensor_type_proto(TensorProto.FLOAT, [])
    kind = helper.make_map_type_proto(TensorProto.INT64, values)
    model = assert_agrees(ml_model(op_type, kind, **attributes), {"x": {4: 2.5, 7: -1.5, 1: 3.0}})
    assert not model.run({"x": {}})[0].any()
    for wrong, message in (([1.0], "must be a dict"), ({"a": 1.0}, "each key .* must be int64")):
        with pytest.raises(lw.InputError, match=message):
            model.run({"x": wrong})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"nodes_truenodeids": [0, 0, 0]}, "has a cycle"),
        ({"nodes_truenodeids": [8, 0, 0]}, "tree 0 has no node 8"),
        ({"class_treeids": [0, 5]}, "tree 5 has no node 2"),
        ({"nodes_nodeids": [0, 1, 1]}, "the same id"),
        ({"nodes_featureids": [3, 0, 0]}, "read 4 features, but got 3"),
        ({"nodes_featureids": [-1, 0, 0]}, "reads feature -1"),
        ({"nodes_modes": ["BRANCH", "LEAF", "LEAF"]}, "'BRANCH' is not a mode"),
        ({"nodes_values": [0.0]}, "needs 3 entries, not 1"),
        ({"class_ids": [0, 2]}, "class 2 is out of range"),
        ({"base_values": [0.0] * 3}, "3 base values"),
        ({"post_transform": "TANH"}, "not one of NONE"),
        ({"classlabels_int64s": None}, "needs class labels"),
    ],
)
def test_malformed_trees_are_refused(changes, message):
    attributes = stump(classlabels_int64s=[0, 1]) | changes
    with pytest.raises(lw.InputError, match=message):
        lw.compile(ml_model("TreeEnsembleClassifier", X, **attributes), records=False)


def test_too_few_features_are_refused_at_the_call():
    kind = helper.make_tensor_type_proto(TensorProto.FLOAT, [None, None])
    proto = ml_model("TreeEnsembleRegressor", kind, **stump("target", n_targets=1))
    with pytest.raises(lw.ShapeError, match="read 2 features, but got 1"):
        lw.compile(proto, records=False).run({"x": X[:, :1]})


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (helper.make_node("Add", ["s", "s"], ["y"]), "Add is not supported for strings"),
        (helper.make_node("Cast", ["s"], ["y"], to=7), "Cast is not supported for strings"),
        (helper.make_node("Cast", ["i"], ["y"], to=8), "string is not supported"),
        (helper.make_node("Equal", ["s", "i"], ["y"]), "input 1 must hold strings"),
        (helper.make_node("Gather", ["i", "s"], ["y"]), "input 0 must hold strings"),
    ],
)
def test_the_codes_of_strings_never_pass_for_numbers(node, message):
    with pytest.raises(lw.LoopwrightError, match=message):
        lw.compile(model_of([node], {"s": WORDS, "i": np.int64([[1, 2]])}, ["y"]), records=False)

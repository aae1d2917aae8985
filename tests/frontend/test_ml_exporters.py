"""What skl2onnx and onnxmltools write for scikit-learn, XGBoost and LightGBM."""

import warnings

import numpy as np
import pytest
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn import ensemble, impute, linear_model, naive_bayes, preprocessing, svm, tree
from sklearn.calibration import CalibratedClassifierCV
from sklearn.cluster import KMeans
from sklearn.compose import ColumnTransformer
from sklearn.decomposition import PCA
from sklearn.feature_extraction import DictVectorizer
from sklearn.multiclass import OneVsRestClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from xgboost import XGBClassifier, XGBRegressor

import loopwright as lw
from tests.support.onnx.classical import assert_agrees, assert_equal_values, exported

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((400, 6)).astype("float32")
X[:, 5] = RANDOM.integers(0, 12, len(X))
SIGNAL = X[:, 0] + X[:, 1] * X[:, 2] + np.isin(X[:, 5], (1, 4, 5, 9)) * 2 - 0.7
HOLED = np.where(RANDOM.random(X.shape) < 0.15, np.nan, X)
TARGETS = {
    "real": SIGNAL,
    "reals": np.stack([SIGNAL, X[:, 3]], 1),
    "positive": np.exp(SIGNAL / 3),
    "two": (SIGNAL > 0).astype("int64"),
    "three": np.digitize(SIGNAL, [-0.7, 0.7]),
    "numbers": np.array([7, -2, 30, 4])[np.digitize(SIGNAL, [-1, 0, 1])],
    "yes": np.where(SIGNAL > 0, "yes", "no"),
    "words": np.array(["low", "mid", "höch"])[np.digitize(SIGNAL, [-0.7, 0.7])],
}
FEW = {"n_estimators": 11, "random_state": 0}
XGB, LGBM = {**FEW, "n_jobs": 1}, {**FEW, "n_jobs": 1, "verbose": -1}


def case(estimator, target, x=X, quick=False, **fitting):
    marks = () if quick else pytest.mark.slow
    name = f"{type(estimator).__name__}-{target}"
    return pytest.param(estimator, target, x, fitting, marks=marks, id=name)


CASES = [
    case(XGBClassifier(**XGB), "two", HOLED, quick=True),
    case(XGBClassifier(**XGB), "three", HOLED),
    case(XGBRegressor(**XGB), "real", HOLED),
    case(XGBRegressor(**XGB, objective="count:poisson"), "positive", HOLED),
    case(XGBRegressor(**XGB, objective="reg:logistic"), "two", HOLED),
    case(LGBMClassifier(**LGBM), "words", HOLED, quick=True, categorical_feature=[5]),
    case(LGBMClassifier(**LGBM), "two", HOLED),
    case(LGBMClassifier(**LGBM, boosting_type="rf", subsample=0.7, subsample_freq=1), "two"),
    case(LGBMRegressor(**LGBM), "real", HOLED, categorical_feature=[5]),
    case(LGBMRegressor(**LGBM, objective="gamma"), "positive"),
    case(ensemble.RandomForestClassifier(**FEW), "numbers", HOLED, quick=True),
    case(ensemble.RandomForestClassifier(**FEW), "yes"),
    case(ensemble.RandomForestRegressor(**FEW), "reals", HOLED),
    case(ensemble.ExtraTreesRegressor(**FEW), "real"),
    case(ensemble.GradientBoostingClassifier(**FEW), "two"),
    case(ensemble.GradientBoostingClassifier(**FEW), "words"),
    case(ensemble.HistGradientBoostingClassifier(max_iter=5), "three", HOLED),
    case(ensemble.HistGradientBoostingClassifier(max_iter=5), "two", HOLED),
    case(ensemble.AdaBoostClassifier(n_estimators=3, random_state=0), "words"),
    case(ensemble.BaggingClassifier(n_estimators=3, random_state=0), "three"),
    case(ensemble.IsolationForest(n_estimators=2, random_state=0), "real"),
    case(tree.DecisionTreeClassifier(random_state=0), "three", (X * 9).astype("int64")),
    case(linear_model.LogisticRegression(), "two"),
    case(linear_model.LogisticRegression(), "words"),
    case(linear_model.RidgeClassifier(), "yes"),
    case(linear_model.SGDClassifier(loss="log_loss", random_state=0), "three"),
    case(linear_model.LinearRegression(), "reals"),
    case(svm.SVC(probability=True, random_state=0), "numbers", quick=True),
    case(svm.SVC(kernel="poly", probability=True, random_state=0), "yes"),
    case(svm.SVC(kernel="sigmoid"), "two"),
    case(svm.SVC(kernel="linear"), "words"),
    case(svm.LinearSVC(), "three"),
    case(svm.SVR(), "real"),
    case(svm.OneClassSVM(), "real"),
    case(naive_bayes.GaussianNB(), "words"),
    case(KNeighborsClassifier(), "three"),
    case(MLPClassifier(8, max_iter=20, random_state=0), "yes"),
    case(OneVsRestClassifier(linear_model.LogisticRegression()), "words"),
    case(CalibratedClassifierCV(linear_model.LogisticRegression(), cv=2), "two"),
    case(KMeans(3, random_state=0), "real"),
    case(make_pipeline(preprocessing.Normalizer("max"), PCA(3)), "real"),
    case(make_pipeline(preprocessing.RobustScaler(), preprocessing.Binarizer()), "real"),
    case(preprocessing.KBinsDiscretizer(3, encode="onehot-dense"), "real", X[:, :2]),
]


@pytest.mark.parametrize(("estimator", "target", "x", "fitting"), CASES)
def test_an_estimator_agrees_with_onnxruntime(estimator, target, x, fitting):
    with warnings.catch_warnings(action="ignore"):
        estimator.fit(x[:300], TARGETS[target][:300], **fitting)
    is_sklearn = type(estimator).__module__.startswith("sklearn")
    options = {"target_opset": {"": 20, "ai.onnx.ml": 3}} if is_sklearn else {}
    assert_agrees(exported(estimator, {"x": x}, **options), {"x": x}, {"x": x[-1:]})


@pytest.mark.parametrize(
    "last",
    [
        linear_model.LogisticRegression(),
        pytest.param(ensemble.RandomForestClassifier(**FEW), marks=pytest.mark.slow),
    ],
)
def test_a_pipeline_on_columns_of_strings_and_numbers(last):
    import pandas as pd

    towns = np.array(["Oslo", "Köln", "東京", "", "Lima"], object)[X[:, 5].astype(int) % 5]
    columns = {"a": HOLED[:, 0], "b": HOLED[:, 1], "town": towns, "size": X[:, 5].astype("int64")}
    frame = pd.DataFrame(columns | {"grade": TARGETS["yes"].astype(object)})
    unknown = {"handle_unknown": "use_encoded_value", "unknown_value": -1}
    steps = [
        ("n", make_pipeline(impute.SimpleImputer(), preprocessing.StandardScaler()), ["a", "b"]),
        ("s", preprocessing.OneHotEncoder(handle_unknown="ignore"), ["town", "grade"]),
        ("i", preprocessing.OneHotEncoder(drop="first"), ["size"]),
        ("o", preprocessing.OrdinalEncoder(**unknown), ["town"]),
    ]
    pipeline = make_pipeline(ColumnTransformer(steps), last).fit(frame, TARGETS["words"])
    feeds = {name: frame[[name]].to_numpy() for name in frame}
    strange = {name: x[:3].copy() for name, x in feeds.items()}
    strange["town"][:, 0] = "Rome", np.nan, "low"
    model = assert_agrees(exported(pipeline, feeds), feeds, strange)
    assert model.run(feeds, ["output_label"])[0].tolist() == pipeline.predict(frame).tolist()
    assert_equal_values(lw.load(model.to_bytes()).run(strange), model.run(strange), 0)
    labels, maps = model.run({name: x[:0] for name, x in feeds.items()})
    assert (labels.shape, maps) == ((0,), [])
    with pytest.raises(lw.InputError, match="in none of the categories"):
        model.run(strange | {"size": np.array([[1], [2], [99]])})


@pytest.mark.slow
def test_a_pipeline_that_takes_a_dict():
    from skl2onnx import convert_sklearn
    from skl2onnx.common.data_types import DictionaryType, FloatTensorType, StringTensorType

    rows = [{"a": float(a), "b": float(b)} for a, b in X[:, :2]]
    pipeline = make_pipeline(DictVectorizer(sparse=False), linear_model.Ridge()).fit(rows, SIGNAL)
    types = [("x", DictionaryType(StringTensorType([1]), FloatTensorType([])))]
    proto = convert_sklearn(pipeline, initial_types=types)
    assert_agrees(proto, {"x": rows[0]}, {"x": {"b": 2.0, "other": 3.0}})

"""Sample inputs: keeping them, refusing them, and who may see them."""

import io

import numpy as np
import pytest

from tests.support.decoders import grouped_decoder, tokens
from tests.support.peer import model_of
from tests.support.service.harness import Server
from tests.support.service.samples import npz, perceptron, refusal, rows, zipped

READ = {"Authorization": "Bearer read-it"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    settings = {
        "LOOPWRIGHT_TOKEN": "write-it",
        "LOOPWRIGHT_READ_TOKEN": "read-it",
        "LOOPWRIGHT_MAX_SAMPLE_BYTES": "20000",
        "LOOPWRIGHT_MAX_MODEL_SAMPLES": "3",
    }
    with Server(tmp_path_factory.mktemp("samples") / "records.db", **settings) as running:
        running.http.headers["Authorization"] = "Bearer write-it"
        yield running


@pytest.fixture
def model(server):
    made = server.upload(perceptron())["id"]
    yield made
    server.http.delete(f"/v1/models/{made}")


def test_samples_are_kept_listed_and_deleted(server, model):
    path, files = f"/v1/models/{model}/samples", [npz(x=rows(n)) for n in (2, 5, 7, 9)]
    added = [server.add_sample(model, file) for file in (*files[:3], files[0])]
    assert server.get(path)["items"] == added[:3]
    assert [sample["dims"]["batch"] for sample in added] == [2, 5, 7, 2]
    assert "MAX_MODEL_SAMPLES" in refusal(server.http.post(path, content=files[3]), 413)
    one = f"{path}/{added[1]['id']}"
    assert server.http.get(one).content == files[1]
    assert server.http.delete(one).status_code == 204
    refusal(server.http.get(one), 404), refusal(server.http.delete(one), 404)
    assert server.get(path)["items"] == [added[0], added[2]]
    assert server.http.delete(path).status_code == 204
    assert server.get(path)["items"] == []


def test_they_go_with_their_model(server, model):
    sample = server.add_sample(model, npz(x=rows(1)))["id"]
    server.http.delete(f"/v1/models/{model}")
    refusal(server.http.get(f"/v1/models/{model}/samples/{sample}"), 404)
    refusal(server.http.post(f"/v1/models/{model}/samples", content=npz(x=rows(1))), 404)
    assert server.get(f"/v1/models/{server.upload(perceptron())['id']}/samples")["items"] == []


def test_the_read_only_token_cannot_see_them(server, model):
    sample = server.add_sample(model, npz(x=rows(1)))["id"]
    for path in ("samples", f"samples/{sample}", f"%73amples/{sample}"):
        response = server.http.get(f"/v1/models/{model}/{path}", headers=READ)
        assert "read-only" in refusal(response, 403)


def test_a_job_takes_its_sizes_from_them(server, model):
    def sizes(**request):
        job = server.job(server.submit(model=model, **request))
        return [each["batch"] for each in job["dims"]], job["defaulted_dims"]

    assert sizes() == ([1], {"batch": 1})
    large, _ = (server.add_sample(model, npz(x=rows(n)))["id"] for n in (9, 4))
    assert sizes() == ([4, 9], {})
    assert sizes(samples=[large]) == ([9], {})
    assert sizes(dims={"batch": 2}) == ([2], {})
    unknown = server.http.post("/v1/jobs", json={"model": model, "samples": ["abc"]})
    assert "no sample 'abc'" in refusal(unknown, 422)


def test_a_bad_sample_is_refused_with_its_cause(server, model):
    path, bare = f"/v1/models/{model}/samples", io.BytesIO()
    np.save(bare, rows(1))
    for content, status, told in [
        (npz(x=rows(300)), 413, "LOOPWRIGHT_MAX_SAMPLE_BYTES"),
        ([bytes(15000)] * 2, 413, "LOOPWRIGHT_MAX_SAMPLE_BYTES"),
        (npz(compress=True, x=rows(3000) * 0), 413, "unpacks to"),
        (b"", 422, "not an .npz"),
        (bare.getvalue(), 422, "not an .npz"),
        (zipped({"notes.txt": b"x"}), 422, "not an .npz"),
        (zipped({"x.npy": bare.getvalue()[:-9]}), 422, "cannot read the arrays"),
        (npz(x=np.array([{}])), 422, "Object arrays"),
        (npz(), 422, "lacks the input 'x'"),
        (npz(x=rows(1), y=rows(1)), 422, "no input 'y'"),
        (npz(x=rows(1, 25)), 422, "shape [batch, 24], not [1, 25]"),
        (npz(x=rows(1)[0]), 422, "shape [batch, 24], not [24]"),
        (npz(x=rows(1).astype("float64")), 422, "must be float32"),
        (npz(x=np.array([["a"] * 24])), 422, "numbers"),
    ]:
        assert told in refusal(server.http.post(path, content=content), status)
    assert server.get(path)["items"] == []


def test_one_name_may_have_two_sizes_only_where_the_graph_allows(server):
    sample, inputs = npz(a=rows(2, 3), b=rows(2, 5)), "float[2, n] a, float[2, n] b"
    joining = server.upload(model_of("y = Concat<axis=1>(a, b)", inputs))["id"]
    assert server.add_sample(joining, sample)["dims"] == {"n": 3}
    adding = server.upload(model_of("y = Add(a, b)", inputs))["id"]
    detail = refusal(server.http.post(f"/v1/models/{adding}/samples", content=sample), 422)
    assert "Add" in detail


def test_a_tolerance_is_refused_where_it_cannot_work(server, model):
    def refused(**request):
        return refusal(server.http.post("/v1/jobs", json=request), 422)

    server.add_sample(model, npz(x=rows(1)))
    assert "at least two" in refused(model=model, tolerance=0.01)
    assert "tolerance: input should be greater" in refused(model=model, tolerance=-1)
    assert "tolerance: input should be a valid number" in refused(model=model, tolerance="a")
    assert "for CPUs" in refused(model=model, tolerance=0.01, target="cuda:sm_90")
    assert "goes with a model" in refused(workload={"op": "softmax"}, tolerance=0.01)
    assert "usual names" in refused(model=model, carry=True)
    response = server.http.post(f"/v1/models/{model}/compile", json={"tolerance": 0.01})
    assert "no plan" in refusal(response, 422)
    assert server.get(f"/v1/models/{model}/plans", tolerance=0.01) == {"items": [], "chosen": None}


def test_a_sample_may_leave_out_what_its_job_carries(server):
    model = server.upload(grouped_decoder(layers=1))["id"]
    server.add_sample(model, npz(**tokens(batch=1, held=0, count=3)))
    detail = refusal(server.http.post("/v1/jobs", json={"model": model}), 422)
    assert "lacks the input 'past_key_values.0.key'" in detail
    job = server.job(server.submit(model=model, carry=True))
    assert (job["carry"], job["preparing"], job["dims"][0]["new"]) == (True, True, 3)

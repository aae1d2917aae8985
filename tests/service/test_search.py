"""Searching and sorting workloads, on both databases."""

import loopwright as lw
from loopwright.records import open_store
from loopwright.tools.workloads import conv2d, matmul
from tests.support.service.harness import Server
from tests.support.service.samples import doubling, perceptron, record, refusal


def test_workloads_are_found_by_any_of_their_names_and_paged_in_any_order(database):
    proto = perceptron()
    proto.graph.node[2].name = "/Head/Größe_100%"
    conv, product, plain = conv2d(2, 3, 5, 5), matmul(lw.dim("m"), 7, 9), doubling(3, "Alpha")
    with Server(database) as server:

        def found(search="", **query):
            page = server.get("/v1/workloads", search=search, **query)
            return [item["workload_key"] for item in page["items"]]

        def paged(sort):
            keys, cursor = [], {}
            while True:
                page = server.get("/v1/workloads", sort=sort, limit=2, **cursor)
                keys += [item["workload_key"] for item in page["items"]]
                if page["next"] is None:
                    return keys
                cursor = {"cursor": page["next"]}

        model = server.upload(proto, name="Speech.onnx")
        first, head, softmax = model["workload_keys"]
        with open_store(database) as store:  # as a tuner does, behind the service's back
            store.add([record(conv, 5), record(product, 1, m=1), record(product, 9, m=8)])
            store.add([record(plain, 3, m=1)])
        conv, product, plain = (dag.workload_key for dag in (conv, product, plain))

        for search, keys in {
            "speech": [first, head, softmax],
            "MATMUL": [first, head, product],
            "conv2d": [conv],
            "speech  softmax": [softmax],
            "head/GRÖSSE": [head],
            "_100%": [head],
            "40x10": [head],
            "alpha": [plain],
            plain[:10]: [plain],
            "sp_ech": [],
            "sp%ch": [],
            "' or 1=1 \\ \0": [],
        }.items():
            assert found(search) == sorted(keys), search

        assert paged("key") == sorted([first, head, softmax, conv, product, plain])
        assert paged("name") == [plain, product, *sorted([first, head]), softmax, conv]
        assert paged("-name") == paged("name")[::-1]
        assert set(paged("-added")[:3]) == {conv, product, plain}
        assert paged("time") == [plain, conv, product, *sorted([first, head, softmax])]
        assert paged("-time")[:3] == [product, conv, plain]
        assert found("matmul", sort="-time", limit=1) == [product]
        assert "sort" in refusal(server.http.get("/v1/workloads?sort=size"), 422)
        assert "cursor" in refusal(server.http.get("/v1/workloads?sort=name&cursor=x"), 422)

        server.upload(proto, name="vision.onnx")
        assert (len(found("vision")), found("speech")) == (3, [])
        server.submit(workload={"op": "matmul", "m": "m", "n": 7, "k": 9})
        assert found("k=9") == [product]
        server.http.delete(f"/v1/models/{model['id']}")
        assert found("vision") == found("head") == []

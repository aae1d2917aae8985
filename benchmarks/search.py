"""How fast one API process answers a search among many workloads.

Each workload is a distinct DAG that some model uses in a few named layers. PostgreSQL is a private
server, started from the binaries that are installed.
"""

import hashlib
import json
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from report import Report, milliseconds, note, parser_for, verdict

from loopwright.records import schema
from loopwright.records.database import writing
from loopwright.service import tables
from loopwright.service.database import Database
from loopwright.tools.workloads import dense, layer_norm, softmax

sys.path.append(str(Path(__file__).resolve().parent.parent))
from tests.support.postgres import Postgres
from tests.support.service.harness import Server

BAR_SECONDS = 0.1
KERNELS_A_MODEL = 50
WIDTH = 987_654_321  # stands for each workload's own width in the templates
TEMPLATES = {
    "matmul_add_gelu": dense(128, WIDTH, 384, "gelu").to_json(),
    "softmax": softmax(128, WIDTH).to_json(),
    "normalize_multiply_add": layer_norm(128, WIDTH).to_json(),
}


def key_of(number: int) -> str:
    return hashlib.sha256(b"%d" % number).hexdigest()[:32]


def fill(location: str, count: int) -> None:
    """Rows are written directly, and with made-up keys, since building the DAGs takes minutes."""
    rows = {t: [] for t in (schema.dags, schema.workloads, tables.models, tables.model_kernels)}
    for number in range(count):
        name = list(TEMPLATES)[number % len(TEMPLATES)]
        text = TEMPLATES[name].replace(str(WIDTH), str(number + 1))
        key, model = key_of(number), f"{number // KERNELS_A_MODEL:064}"
        rows[schema.dags].append({"id": key, "json": text})
        rows[schema.workloads].append({"workload_key": key, "dag_id": key})
        labels = {"layers": [f"/encoder/layer.{i}/block.{number % 97}/{name}" for i in range(3)]}
        use = {"model": model, "workload_key": key, "name": name, "labels": labels}
        rows[tables.model_kernels].append(use)
        if number % KERNELS_A_MODEL == 0:
            summary = {"name": f"model-{number // KERNELS_A_MODEL}.onnx"}
            rows[tables.models].append({"id": model, "bytes": 0, "summary": summary, "created": 0})
    with Database(location) as database, writing(database.engine) as connection:
        for table, values in rows.items():
            connection.execute(table.insert(), values)


def main() -> None:
    parser = parser_for(__doc__)
    add = parser.add_argument
    kinds = ["sqlite", "postgresql"]
    add("--databases", nargs="+", choices=kinds, default=kinds)
    add("--count", type=int, default=100_000)
    add("--repeat", type=int, default=9)
    args = parser.parse_args()
    searches = {
        "a key": {"search": key_of(args.count // 2)[:12]},
        "an operator": {"search": "softmax"},
        "a model": {"search": "model-1.onnx"},
        "a layer and an operator": {"search": "layer.2/block.96 matmul"},
        "nothing that exists": {"search": "transmogrify"},
        "all of them, by name": {"search": "encoder", "sort": "name"},
        "an operator, newest first": {"search": "gelu", "sort": "-added"},
        "a model, slowest first": {"search": "model-1.onnx", "sort": "-time"},
    }
    report = Report(args)
    report.table(f"Milliseconds for a page of a search among {args.count:,} workloads")
    for kind in args.databases:
        with ExitStack() as stack:
            location = f"{stack.enter_context(tempfile.TemporaryDirectory())}/records.db"
            if kind == "postgresql":
                location = stack.enter_context(Postgres()).new_database()
            fill(location, args.count)
            start = time.perf_counter()
            server = stack.enter_context(Server(location))
            note(f"{kind}: started and indexed in {time.perf_counter() - start:.0f} s")
            for title, query in searches.items():
                times = []
                for _ in range(args.repeat):
                    start = time.perf_counter()
                    page = json.loads(server.http.get("/v1/workloads", params=query).content)
                    times.append(time.perf_counter() - start)
                median = statistics.median(times)
                cells = {"database": kind, "search for": title, "found": len(page["items"])}
                cells["median"] = f"{milliseconds(median)} {verdict(median < BAR_SECONDS)}"
                # The first answer also decodes the DAGs on its page, which later ones remember.
                report.row(
                    cells | {"first": f"{milliseconds(times[0])} {verdict(times[0] < BAR_SECONDS)}"}
                )


if __name__ == "__main__":
    main()

"""The service's own tables, which share a database with the records and with DBOS.

Times are seconds since 1970 by the database's clock, which all machines then agree on.
"""

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Double,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    String,
    Table,
    Text,
)

REVISION = "0002"  # the last of migrations/versions
VERSION_TABLE = "service_version"

metadata = MetaData()

jobs = Table(
    "service_jobs",
    metadata,
    Column("number", Integer, primary_key=True),
    Column("id", String(32), nullable=False, unique=True),
    Column("idempotency_key", String(255), unique=True),
    Column("request_hash", String(64), nullable=False),
    Column("revision", Integer, nullable=False),  # raising it is also how a job is locked
    Column("title", Text, nullable=False),
    Column("model", String(64), index=True),
    Column("target", String(64), nullable=False),
    Column("threads", Integer),  # the first worker sets it, if the request did not
    Column("priority", Integer, nullable=False),
    Column("dims", JSON, nullable=False),
    Column("seconds_limit", Double),
    Column("trials_limit", Integer),
    Column("state", String(16), nullable=False),
    Column("error", Text),
    Column("seconds", Double, nullable=False),
    Column("trials", Integer, nullable=False),
    Column("created", Double, nullable=False),
    Column("started", Double),
    Column("finished", Double),
    Column("defaulted_dims", JSON),
    Column("options", JSON),  # those that a compile must repeat to get what was tuned
    Column("preparation", JSON),  # what preparing.py is still to do, before anything is tuned
    Column("plan", String(32)),  # the one that was made for its tolerance
    Index("service_jobs_by_state", "state", "number"),
)

# What a tuner needs: large, and read once by each worker.
specs = Table(
    "service_specs",
    metadata,
    Column("job", String(32), primary_key=True),
    Column("spec", JSON, nullable=False),
)

kernels = Table(
    "service_kernels",
    metadata,
    Column("job", String(32), primary_key=True),
    Column("place", Integer, primary_key=True),
    Column("workload_key", String(64), nullable=False, index=True),
    Column("name", Text, nullable=False),
    Column("timings", JSON, nullable=False),  # one entry for each combination of its sizes
    Column("trials", Integer, nullable=False),
    Column("rounds", Integer, nullable=False),
    Column("deaths", Integer, nullable=False),  # since its last whole round
    Column("settled", Boolean, nullable=False),  # more tuning would gain nothing
    Column("lane", String(40)),  # the one that is tuning it now
    Column("error", Text),
    Column("labels", JSON),  # `schemas.KernelLabels`
)

# A lane is one DBOS workflow, and lets one worker join a job.
lanes = Table(
    "service_lanes",
    metadata,
    Column("id", String(40), primary_key=True),
    Column("job", String(32), nullable=False, index=True),
    Column("closed", Boolean, nullable=False),
    Column("worker", String(128), index=True),
    Column("round", String(32)),  # names the round in progress, so that a stale one is ignored
    Column("seconds_granted", Double, nullable=False),
    Column("seconds_used", Double, nullable=False),
    Column("trials_granted", Integer, nullable=False),
    Column("trials_used", Integer, nullable=False),
)

points = Table(
    "service_points",
    metadata,
    Column("job", String(32), primary_key=True),
    Column("revision", Integer, primary_key=True),
    Column("seconds", Double, nullable=False),
    Column("trials", Integer, nullable=False),
    Column("speedup", Double, nullable=False),
)

workers = Table(
    "service_workers",
    metadata,
    Column("id", String(128), primary_key=True),
    Column("machine", String(255), nullable=False),
    Column("pid", Integer, nullable=False),
    Column("target", String(64), nullable=False),
    Column("threads", Integer, nullable=False),
    Column("version", String(32), nullable=False),
    Column("started", Double, nullable=False),
    Column("heartbeat", Double, nullable=False),
)

peaks = Table(
    "service_peaks",
    metadata,
    Column("target", String(64), primary_key=True),
    Column("core_flops", Double, nullable=False),  # float32 operations a second on one core
)

models = Table(
    "service_models",
    metadata,
    Column("id", String(64), primary_key=True),
    Column("bytes", BigInteger, nullable=False),
    Column("summary", JSON, nullable=False),
    Column("created", Double, nullable=False),
)

# Models live in the database so that every API process has them, and one backup covers all.
model_chunks = Table(
    "service_model_chunks",
    metadata,
    Column("model", String(64), primary_key=True),
    Column("place", Integer, primary_key=True),
    Column("data", LargeBinary, nullable=False),
)

model_kernels = Table(
    "service_model_kernels",
    metadata,
    Column("model", String(64), primary_key=True),
    Column("workload_key", String(64), primary_key=True, index=True),
    Column("name", Text),
    Column("labels", JSON, nullable=False),  # `schemas.KernelLabels`
)

samples = Table(
    "service_samples",
    metadata,
    Column("model", String(64), primary_key=True),
    Column("id", String(64), primary_key=True),
    Column("bytes", BigInteger, nullable=False),
    Column("summary", JSON, nullable=False),
    Column("created", Double, nullable=False),
)

sample_chunks = Table(
    "service_sample_chunks",
    metadata,
    Column("model", String(64), primary_key=True),
    Column("sample", String(64), primary_key=True),
    Column("place", Integer, primary_key=True),
    Column("data", LargeBinary, nullable=False),
)

# What catalog.py searches. All of it is derived from other tables.
catalog = Table(
    "service_catalog",
    metadata,
    Column("number", Integer, primary_key=True),
    Column("workload_key", String(64), nullable=False, unique=True),
    Column("sort_name", Text, nullable=False),
    Column("words", Text, nullable=False),  # in lower case, with spaces between
)

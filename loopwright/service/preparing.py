"""A job's first round, if it has samples: run the model on them, and plan for its tolerance.

This runs in a worker's child process, under limits on time and memory.
"""

import re
from typing import Any

from loopwright.api.accuracy import typical_sizes
from loopwright.api.planning import make_plan
from loopwright.api.tuning import work_of
from loopwright.errors import InputError, ResourceError
from loopwright.scheduler.search.budget import Budget
from loopwright.service import uploads
from loopwright.service.handlers import store_at
from loopwright.service.job_kernels import describe_work, options_for
from loopwright.service.models import read_model
from loopwright.service.sample_files import read_sample
from loopwright.service.scratch import scratch_folder
from loopwright.service.settings import LimitError, Limits
from loopwright.target import resolve_target

Json = dict[str, Any]


def prepare_job(
    database: str, limits: Json, job: str, threads: int, seconds: float, preparation: Json
) -> Json:
    """The kernels that the job is to tune, as `Rounds.adopt` takes them."""
    store, bounds, budget = store_at(database), Limits(**limits), Budget(seconds, None)
    target, dims = resolve_target(preparation["target"]), preparation["dims"]
    options = options_for(preparation["options"], target)
    if (model := read_model(store.engine, preparation["model"])) is None:
        raise InputError("the model was deleted before the job could run it on its samples")
    with scratch_folder() as folder:
        samples, plan = [], None
        for sample in preparation["samples"]:
            uploads.fetch_sample(store, model.id, sample, folder / "sample")
            samples.append(read_sample(folder / "sample", bounds))
        with uploads.stored_model(store, model.model_dump(), folder, bounds) as path:
            try:
                if options.tolerance:
                    plan = make_plan(
                        path, samples, options, target=target, threads=threads, budget=budget
                    )
                work = work_of(path, dims, None if dims else typical_sizes(samples), options, plan)
            except ResourceError as error:  # no database is used here, so a retry would not help
                memory = bounds.describe("memory_bytes")
                raise LimitError(
                    f"running the model on its samples failed: {error}; its memory has {memory}"
                ) from None
            except InputError as error:
                raise type(error)(_without_numbers(str(error))) from None
    if plan is not None:
        store.add_plans([plan], f"job:{job}")
    described = describe_work(work, target, store, bounds)
    return described | {"plan": plan and plan.id, "seconds": budget.elapsed}


def _without_numbers(message: str) -> str:
    """An index or a size in an error may be a value of a sample, and any token can read a job's
    error. Names are in quotes, and keep their digits."""
    return re.sub(r"('[^']*')|(?<!\w)-?\d+(?!\w)", lambda found: found[1] or "#", message)

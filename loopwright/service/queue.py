"""Everything that the API and the takeover ask of DBOS. There is one queue for each target."""

from collections.abc import Sequence

from dbos import DBOS, DBOSClient, DBOSConfig, DBOSPortableJSONSerializer, EnqueueOptions
from dbos import error as dbos_error
from sqlalchemy import Connection

from loopwright.errors import ResourceError

APPLICATION = "loopwright"
WORKFLOW = "lane"
# DBOS only gives a workflow to a process of its version. This names the workflow's steps, not
# the release, so that an upgrade strands no job.
WORKFLOW_VERSION = "1"
MAX_PRIORITY = 100
POLL_SECONDS = 0.25


class Queue:
    def __init__(self, url: str) -> None:
        self._url = url
        DBOS.migrate(self._url)
        self._client = DBOSClient(
            system_database_url=self._url,
            application_name=APPLICATION,
            serializer=DBOSPortableJSONSerializer(),
            retry_connection_errors=False,
        )

    def enqueue(self, connection: Connection, lane: str, target: str, priority: int) -> None:
        """The lane is queued if and only if the caller's transaction commits."""
        options: EnqueueOptions = {
            "workflow_name": WORKFLOW,
            "workflow_id": lane,
            "queue_name": target,
            "app_version": WORKFLOW_VERSION,
            "priority": MAX_PRIORITY + 1 - priority,  # DBOS takes the lowest number first
        }
        self._client.enqueue_in_transaction(connection, options, lane)

    def taken(self) -> list[tuple[str, str]]:
        """Each lane that a worker has taken and not finished, with that worker."""
        running = self._client.list_workflows(
            status="PENDING", name=WORKFLOW, load_input=False, load_output=False
        )
        return [(status.workflow_id, status.executor_id or "") for status in running]

    def is_with(self, lane: str, worker: str) -> bool:
        found = self._client.list_workflows(
            workflow_ids=[lane], load_input=False, load_output=False
        )
        return any(each.status == "PENDING" and each.executor_id == worker for each in found)

    def requeue(self, lane: str) -> None:
        self._client.resume_workflow(lane)

    def drop(self, lanes: Sequence[str]) -> None:
        if lanes:
            self._client.cancel_workflows(list(lanes))

    def listen(self, worker: str, target: str) -> None:
        """Start running this target's lanes in this process, one at a time."""
        config: DBOSConfig = {
            "name": APPLICATION,
            "system_database_url": self._url,
            "executor_id": worker,
            "application_version": WORKFLOW_VERSION,
            "serializer": DBOSPortableJSONSerializer(),
            "sys_db_pool_size": 4,
            "log_level": "ERROR",
        }
        self._client.register_queue(target, worker_concurrency=1, polling_interval_sec=POLL_SECONDS)
        DBOS(config=config)
        DBOS.listen_queues([target])
        try:
            DBOS.launch()
        except dbos_error.DBOSInitializationError as error:
            raise ResourceError(f"cannot open the queue of jobs: {error}") from error

    def close(self) -> None:
        self._client.destroy()

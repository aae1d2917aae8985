"""Records kept by a service, reached over HTTP."""

from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO
from urllib.parse import quote

from loopwright.compute_dag import ComputeDAG
from loopwright.errors import InputError
from loopwright.plan import Plan
from loopwright.records.client import NotFoundError, ServiceClient
from loopwright.records.record import Record
from loopwright.records.store import (
    Imported,
    Sizes,
    Store,
    check_keep,
    check_origin,
    check_some_filter,
)

PAGE = 100


class RemoteStore(Store):
    def __init__(self, url: str) -> None:
        self.client = ServiceClient(url)
        self.location = self.client.url
        try:
            self.workload_keys(limit=1)  # a wrong URL or token fails now, not after an hour
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self.client.close()

    def add(self, records: Iterable[Record], origin: str = "local") -> int:
        body = "".join(record.to_line() + "\n" for record in records).encode()
        return self._upload(body, origin).added

    def add_plans(self, plans: Iterable[Plan], origin: str = "local") -> int:
        return self._upload("".join(plan.to_line() + "\n" for plan in plans).encode(), origin).added

    def plans(
        self, model: str | None = None, *, target: str | None = None, origin: str | None = None
    ) -> list[Plan]:
        params = _given(model=model, target=target, origin=origin)
        try:
            (items,) = self.client.json("GET", "/v1/plans", "items", params=params)
        except NotFoundError:  # a service from before there were plans
            return []
        return list(map(Plan.from_json, items))

    def import_lines(self, file: BinaryIO, origin: str | None = None) -> Imported:
        return self._upload(iter(lambda: file.read(2**16), b""), origin)

    def _upload(self, body: bytes | Iterable[bytes], origin: str | None) -> Imported:
        answer = self.client.json(
            "POST",
            "/v1/records",
            *("added", "duplicates", "origin"),
            params={} if origin is None else {"origin": check_origin(origin)},
            headers={"Content-Type": "application/x-ndjson"},
            content=body,
        )
        return Imported(*answer)

    def _download(self, **filters: Any) -> Iterator[Record]:
        params = _given(**filters, plans=False)
        with self.client.stream("GET", "/v1/records", params=params) as response:
            for line in filter(None, response.iter_lines()):
                try:
                    yield Record.from_line(line)
                except InputError as error:
                    raise self.client.foreign_answer(response) from error

    def find(
        self,
        key: str | None = None,
        *,
        target: str | None = None,
        threads: int | None = None,
        sizes: Sizes | None = None,
        origin: str | None = None,
        limit: int | None = None,
    ) -> Iterator[Record]:
        text = None if sizes is None else ",".join(map(str, sizes))
        return self._download(
            workload_key=key, target=target, threads=threads, sizes=text, origin=origin, limit=limit
        )

    def bests(
        self,
        keys: Iterable[str] | None = None,
        *,
        target: str | None = None,
        threads: int | None = None,
    ) -> list[Record]:
        groups: list[list[str] | None] = [None]
        if keys is not None:
            wanted = sorted(set(keys))
            groups = [wanted[start : start + PAGE] for start in range(0, len(wanted), PAGE)]
        return [
            record
            for group in groups
            for record in self._download(
                best=True, workload_key=group, target=target, threads=threads
            )
        ]

    def workload(self, key: str) -> ComputeDAG | None:
        if not key.strip("."):  # such a path would name another resource
            return None
        try:
            (dag,) = self.client.json("GET", f"/v1/workloads/{quote(key, safe='')}", "dag")
        except NotFoundError:
            return None
        return ComputeDAG.from_json(dag)

    def workload_keys(self, *, after: str | None = None, limit: int | None = None) -> list[str]:
        keys: list[str] = []
        while size := PAGE if limit is None else min(PAGE, limit - len(keys)):
            params = _given(cursor=after, limit=size)
            items, after = self.client.json("GET", "/v1/workloads", "items", "next", params=params)
            keys += [item["workload_key"] for item in items]
            if after is None:
                break
        return keys

    def origins(self) -> dict[str, int]:
        return dict(self.client.json("GET", "/v1/records/origins", "origins")[0])

    def delete(
        self,
        *,
        origin: str | None = None,
        machine: str | None = None,
        key: str | None = None,
        target: str | None = None,
    ) -> int:
        check_some_filter(origin, machine, key, target)
        params = _given(origin=origin, machine=machine, workload_key=key, target=target)
        return int(self.client.json("DELETE", "/v1/records", "deleted", params=params)[0])

    def prune(self, keep: int = 1) -> int:
        check_keep(keep)
        return int(self.client.json("POST", "/v1/records/prune", "deleted", json={"keep": keep})[0])


def _given(**filters: Any) -> dict[str, Any]:
    return {name: value for name, value in filters.items() if value is not None}

"""Requests to a Loopwright service, with its refusals raised as the errors that caused them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import httpx
from socksio import SOCKSError

from loopwright import errors
from loopwright.errors import InputError, LoopwrightError, ResourceError
from loopwright.records.proxies import proxy_for


class NotFoundError(InputError):
    """A Loopwright service answered that it has no such thing."""


class ServiceClient:
    def __init__(self, url: str) -> None:
        token = os.environ.get("LOOPWRIGHT_TOKEN", "").strip()
        if not (token.isascii() and token.isprintable()):
            raise InputError("LOOPWRIGHT_TOKEN must be printable ASCII")
        try:
            base = httpx.URL(url)
            host = base.host
        except (httpx.InvalidURL, ValueError):
            host = ""
        if not host or not 0 <= (base.port or 0) <= 65535:
            # The text is left out, since it may hold a password.
            raise InputError("the service's URL is malformed; one example is http://host:8642")
        self.url = str(base.copy_with(userinfo=b"")).rstrip("/")
        variable, proxy = proxy_for(base) or ("", None)
        self._route = f" through the proxy {proxy.url} of {variable}" if proxy else ""
        try:
            # Plain HTTP needs no certificates, and must work where they are missing.
            transport = httpx.HTTPTransport(proxy=proxy, verify=base.scheme == "https")
        except OSError as error:
            raise ResourceError(
                f"cannot load the trusted certificates: {error}; check SSL_CERT_FILE"
            ) from None
        self._http = httpx.Client(
            base_url=base,
            transport=transport,
            headers={"Authorization": f"Bearer {token}"} if token else {},
            timeout=httpx.Timeout(900, connect=10),  # an import or a compile answers at its end
        )

    def close(self) -> None:
        self._http.close()

    @contextmanager
    def stream(self, method: str, path: str, **options: Any) -> Iterator[httpx.Response]:
        """A successful response whose body has not been read yet."""
        try:
            with self._http.stream(method, path, **options) as response:
                if not response.is_success:
                    response.read()
                    raise self._refusal(response)
                yield response
        except (httpx.RequestError, SOCKSError, UnicodeError) as error:
            cause = str(error) or type(error).__name__
            raise ResourceError(
                f"cannot reach the service at {self.url}{self._route}: {cause}"
            ) from error

    def request(self, method: str, path: str, **options: Any) -> httpx.Response:
        with self.stream(method, path, **options) as response:
            response.read()
            return response

    def json(self, method: str, path: str, *fields: str, **options: Any) -> list[Any]:
        """The named fields of a JSON answer."""
        response = self.request(method, path, **options)
        try:
            answer = response.json()
            return [answer[field] for field in fields]
        except (ValueError, KeyError, TypeError):
            raise self.foreign_answer(response) from None

    def foreign_answer(self, response: httpx.Response) -> ResourceError:
        return ResourceError(
            f"{self.url}{self._route} does not answer like a Loopwright service: "
            f"{response.request.method} {response.url.path} gave {response.status_code} "
            f"with {response.headers.get('content-type', 'no content type')}"
        )

    def _refusal(self, response: httpx.Response) -> Exception:
        try:
            problem = response.json()
            detail, name = str(problem["detail"]), str(problem.get("error"))
        except (ValueError, KeyError, TypeError):
            return self.foreign_answer(response)
        status = response.status_code
        if "problem+json" not in response.headers.get("content-type", ""):
            return self.foreign_answer(response)
        if status in (401, 403):
            return ResourceError(f"{self.url} refused: {detail} (is LOOPWRIGHT_TOKEN right?)")
        if status == 404:
            return NotFoundError(f"{self.url}: {detail}")
        if status == 500:
            return errors.InternalError(f"the service at {self.url} failed: {detail}")
        kind = getattr(errors, name, None)
        if isinstance(kind, type) and issubclass(kind, LoopwrightError):
            return kind(detail)
        return (ResourceError if status >= 500 or status == 429 else InputError)(detail)

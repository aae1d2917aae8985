"""What every request passes first: who may ask, from where, and how much they may send.

This is plain ASGI, since it is on the path of every lookup.
"""

import hmac
import ipaddress
import json
import re
import time
from typing import Any

from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from loopwright.errors import InputError, LoopwrightError
from loopwright.service.metrics import Metrics
from loopwright.service.problems import from_error, problem
from loopwright.service.settings import LimitError, Limits, Tokens

UPLOADS = ("/v1/models", "/v1/records")  # their routes stream the body to a file
SAMPLES = re.compile(r"/v1/models/[^/]+/samples(/.*)?", re.DOTALL)  # so do these
PUBLIC = re.compile(r"/(healthz|docs|openapi\.json|static/.*)?")  # these hold no user's data
COMPILE = re.compile(r"/v1/models/[^/]+/compile")  # a POST that changes nothing
HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([^:]+))(?::\d+)?")

SAFETY_HEADERS = [
    (b"x-content-type-options", b"nosniff"),
    (b"content-security-policy", b"default-src 'self'; frame-ancestors 'none'; base-uri 'none'"),
]

Headers = dict[bytes, bytes]


class Guard:
    def __init__(self, app: ASGIApp, tokens: Tokens, limits: Limits, metrics: Metrics) -> None:
        self._app = app
        self._tokens = tokens
        self._limits = limits
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started = time.perf_counter()
        status = 500

        async def send_safely(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message["headers"], *SAFETY_HEADERS]
            await send(message)

        try:
            headers = dict(scope["headers"])
            refusal = self._check_site(scope, headers) or self._check_token(scope, headers)
            if refusal is None and scope["method"] == "POST":
                try:
                    receive = await self._check_body(scope, headers, receive)
                except LoopwrightError as error:
                    refusal = from_error(error)
            await (refusal or self._app)(scope, receive, send_safely)
        finally:
            route = getattr(scope.get("route"), "path", "other")
            self._metrics.observe(route, status, time.perf_counter() - started)

    def _check_site(self, scope: Scope, headers: Headers) -> Response | None:
        """Keep other web pages out: they can name a loopback address, or rebind a name to it."""
        host = headers.get(b"host", b"").decode("latin-1").lower()
        if not self._tokens.required:
            name = HOST.fullmatch(host)
            if name is None or not is_loopback(name[1] or name[2]):
                return problem(403, f"without a token, the Host must be localhost, not {host!r}")
        if b"origin" in headers:
            origin = headers[b"origin"].decode("latin-1").lower()
            if origin not in (f"http://{host}", f"https://{host}"):
                return problem(403, f"requests from the Origin {origin!r} are refused")
        foreign = headers.get(b"sec-fetch-site") in (b"cross-site", b"same-site")
        if foreign and not PUBLIC.fullmatch(scope["path"]):
            return problem(403, "requests from another site's page are refused")
        return None

    def _check_token(self, scope: Scope, headers: Headers) -> Response | None:
        if not self._tokens.required or PUBLIC.fullmatch(scope["path"]):
            return None
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        token = token.strip() if scheme.lower() == b"bearer" else b""
        if token and hmac.compare_digest(token, self._tokens.write.encode()):
            return None
        if token and hmac.compare_digest(token, self._tokens.read.encode()):
            is_reading = scope["method"] in ("GET", "HEAD") or COMPILE.fullmatch(scope["path"])
            if is_reading and not SAMPLES.fullmatch(scope["path"]):
                return None
            return problem(403, "this token is read-only; the request needs the read-write one")
        cause = "the token is wrong" if token else "this service needs a token"
        detail = f"{cause}; set LOOPWRIGHT_TOKEN, or send it as `Authorization: Bearer TOKEN`"
        return problem(401, detail, headers={"WWW-Authenticate": "Bearer"})

    async def _check_body(self, scope: Scope, headers: Headers, receive: Receive) -> Receive:
        limit = "upload_bytes" if scope["path"] in UPLOADS else "json_bytes"
        if SAMPLES.fullmatch(scope["path"]):
            limit = "sample_bytes"
        if (length := headers.get(b"content-length", b"")).isdigit():
            self._limits.check(limit, int(length), "the body has {} bytes")
        if limit != "json_bytes":
            return receive
        body = bytearray()
        while (message := await receive())["type"] == "http.request":
            body += message.get("body", b"")
            self._limits.check(limit, len(body), "the body has at least {} bytes")
            if not message.get("more_body"):
                break
        if body:
            check_json(bytes(body), self._limits)
        # `curl -d` calls its JSON a form. The checks above, not this header, keep forms out.
        kept = [(name, value) for name, value in scope["headers"] if name != b"content-type"]
        scope["headers"] = [*kept, (b"content-type", b"application/json")]
        pending: list[Message] = [{"type": "http.request", "body": bytes(body)}]

        async def replay() -> Message:
            return pending.pop() if pending else await receive()

        return replay


def check_json(body: bytes, limits: Limits) -> None:
    too_deep = LimitError(f"the JSON is nested deeper than {limits.describe('json_depth')}")
    try:
        level: list[Any] = [json.loads(body)]
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise InputError(f"the body is not valid JSON: {error}") from None
    for _ in range(limits.json_depth):
        containers = [item for item in level if isinstance(item, dict | list)]
        level = [x for c in containers for x in (c.values() if isinstance(c, dict) else c)]
    if any(isinstance(item, dict | list) for item in level):
        raise too_deep


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False

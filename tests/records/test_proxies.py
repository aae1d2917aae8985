"""Reaching a service under the proxy settings that people have. Every server is on loopback."""

import os
import socketserver
import threading
from contextlib import contextmanager

import httpx
import pytest

import loopwright as lw
from loopwright.records import open_store
from loopwright.records.proxies import proxy_for
from tests.support.postgres import free_port

EMPTY_PAGE = b'{"items": [], "next": null}'


@pytest.fixture(autouse=True)
def no_settings(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


class Service(socketserver.StreamRequestHandler):
    """Answers any request with an empty page, so it also plays a proxy that has forwarded it."""

    def handle(self):
        self.server.seen.append(self.rfile.readline().split()[1].decode())
        while self.rfile.readline().strip():
            pass
        self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + EMPTY_PAGE)


class Socks(Service):
    def handle(self):
        self.rfile.read(self.rfile.read(2)[1])
        self.wfile.write(b"\5\0")  # no password is needed
        self.server.seen.append(int.from_bytes(self.rfile.read(10)[-2:]))  # the port asked for
        self.wfile.write(b"\5\0\0\1" + bytes(6))
        super().handle()


class Babbler(socketserver.StreamRequestHandler):
    def handle(self):
        self.request.recv(100)
        self.wfile.write(b"not what was asked for\r\n\r\n")


@contextmanager
def serving(handler):
    with socketserver.TCPServer(("127.0.0.1", 0), handler) as server:
        server.seen = []
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"127.0.0.1:{server.server_address[1]}", server.seen
        finally:
            server.shutdown()


@pytest.mark.parametrize(
    "settings",
    [
        {"NO_PROXY": "localhost,fd00::/8"},
        {"NO_PROXY": "[::1], fd00::/8 ,127.0.0.0/8", "HTTP_PROXY": "http://127.0.0.1:{closed}"},
        {"no_proxy": "127.0.0.1", "ALL_PROXY": "socks4://127.0.0.1:{closed}"},
        {"HTTPS_PROXY": "not a URL ://"},
        {"SSL_CERT_FILE": "/no/such/file"},
    ],
)
def test_settings_that_do_not_apply_are_harmless(monkeypatch, settings):
    for name, value in settings.items():
        monkeypatch.setenv(name, value.format(closed=free_port()))
    with serving(Service) as (address, seen):
        open_store(f"http://{address}").close()
    assert seen == ["/v1/workloads?limit=1"]


@pytest.mark.parametrize("scheme", ["socks5", "socks5h", "socks"])
def test_a_socks_proxy_carries_the_requests(monkeypatch, scheme):
    with serving(Socks) as (address, seen):
        monkeypatch.setenv("ALL_PROXY", f"{scheme}://{address}")
        open_store(f"http://127.0.0.1:{(port := free_port())}").close()
    assert seen == [port, "/v1/workloads?limit=1"]


def test_an_http_proxy_carries_the_requests(monkeypatch):
    with serving(Service) as (address, seen):
        monkeypatch.setenv("http_proxy", address)
        monkeypatch.setenv("NO_PROXY", "localhost,fd00::/8")
        open_store(url := f"http://127.0.0.1:{free_port()}").close()
    assert seen == [f"{url}/v1/workloads?limit=1"]


@pytest.mark.parametrize(
    "proxy",
    [
        *("socks5://me:secret@{babbler}", "http://me:secret@{babbler}"),
        *("socks5://me:secret@{closed}", "socks4://me:secret@{closed}"),
        *("http://me:secret@127.0.0.1:port", "http://me:secret@127.0.0.1:99999"),
    ],
)
def test_a_proxy_that_fails_is_named_without_its_password(monkeypatch, proxy):
    closed = f"127.0.0.1:{free_port()}"
    with serving(Babbler) as (babbler, _):
        monkeypatch.setenv("ALL_PROXY", proxy.format(babbler=babbler, closed=closed))
        with pytest.raises(lw.LoopwrightError, match="ALL_PROXY") as raised:
            open_store(f"http://{closed}")
    assert "secret" not in str(raised.value)


def test_missing_certificates_are_named(monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", "/no/such/file")
    with pytest.raises(lw.ResourceError, match="SSL_CERT_FILE"):
        open_store(f"https://127.0.0.1:{free_port()}")


@pytest.mark.parametrize(
    ("entry", "covered", "other"),
    [
        ("fd00::/8", "[fd12::1]", "[fe80::1]"),
        ("[::1]:80", "[::1]", "[::1]:81"),
        ("10.0.0.0/8", "10.1.2.3:8642", "11.1.2.3"),
        ("*.Corp.example", "a.corp.example", "acorp.example"),
        ("corp.example", "corp.example:8642", "corp.example.test"),
        ("http://tuner:8642", "tuner:8642", "tuner"),
    ],
)
def test_what_no_proxy_covers(monkeypatch, entry, covered, other):
    """Nothing is contacted."""
    monkeypatch.setenv("HTTP_PROXY", "127.0.0.1:3128")
    monkeypatch.setenv("NO_PROXY", f"localhost,{entry}")
    assert proxy_for(httpx.URL(f"http://{covered}")) is None
    assert proxy_for(httpx.URL(f"http://{other}"))[0] == "HTTP_PROXY"

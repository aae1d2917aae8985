"""The proxy that the environment names for a URL.

httpx would read the variables itself, but it fails on address ranges in NO_PROXY, and on a proxy
that it does not support even when that one would not be used.
"""

import ipaddress
import urllib.request

import httpx

from loopwright.errors import InputError, UnsupportedError

_SCHEMES = ("http", "https", "socks5", "socks5h")


def proxy_for(url: httpx.URL) -> tuple[str, httpx.Proxy] | None:
    """The variable that applies, and its proxy. An error never quotes a proxy's password."""
    settings = urllib.request.getproxies()
    kind = next((kind for kind in (url.scheme, "all") if settings.get(kind, "").strip()), None)
    exceptions = settings.get("no", "").lower().replace(",", " ").split()
    if kind is None or any(_covers(entry, url) for entry in exceptions):
        return None
    variable, text = f"{kind.upper()}_PROXY", settings[kind].strip()
    try:
        proxy = httpx.URL(text if "://" in text else f"http://{text}")
    except (httpx.InvalidURL, ValueError):
        proxy = httpx.URL()
    if not proxy.host or not 0 <= (proxy.port or 0) <= 65535:
        raise InputError(f"{variable} is malformed; one example is http://proxy.example:3128")
    if proxy.scheme == "socks":  # as desktops write it
        proxy = proxy.copy_with(scheme="socks5")
    if proxy.scheme not in _SCHEMES:
        raise UnsupportedError(
            f"{variable} names a {proxy.scheme}:// proxy, which is none of {', '.join(_SCHEMES)}; "
            f"change it, or add {url.host} to NO_PROXY"
        )
    return variable, httpx.Proxy(proxy)


def _covers(entry: str, url: httpx.URL) -> bool:
    """An entry of NO_PROXY is `*`, a range of addresses, or a host or domain with any port."""
    entry = entry.removeprefix(f"{url.scheme}://").removeprefix("all://").rstrip("/")
    try:
        network = ipaddress.ip_network(entry.replace("[", "").replace("]", ""), strict=False)
        if ipaddress.ip_address(url.host) in network:
            return True
    except ValueError:  # one of the two is a name
        pass
    host = f"[{url.host}]" if ":" in url.host else url.host
    port = url.port or (443 if url.scheme == "https" else 80)
    name = entry.lstrip("*.")
    return entry == "*" or any(f".{own}".endswith(f".{name}") for own in (host, f"{host}:{port}"))

"""What the clients of a user's model servers share: the address, the key, and one request."""

import os
import re
import ssl
from functools import cache
from typing import Any
from urllib.parse import SplitResult, urlsplit

import httpx

from vl_lightning.errors import UserError, require


def checked_address(url: str, subject: str, example: str) -> SplitResult:
    try:
        address = urlsplit(url)
        httpx.URL(url)
    except (ValueError, httpx.InvalidURL):  # their messages quote the url, which may hold a password
        raise UserError(f"{subject} is no valid address. Write it as in {example}.") from None
    require(
        address.scheme in ("http", "https") and address.hostname,
        f"{subject} must begin with http:// or https://, as in {example}.",
    )
    require(
        "@" not in address.netloc and not re.search(r"(?i)(?:key|token|secret|sig\w*)=", address.query),
        f"{subject} holds a password or key, which would be stored. Give api_key_env in its place.",
    )
    return address


def key_in(variable: str | None, given: str | None = None) -> str:
    key = (given or os.environ.get(variable or "", "")).strip()
    require(key or not variable, "The environment variable that api_key_env names is not set.")
    require(key.isascii() and key.isprintable(), "The server's key has characters that no key has.")
    return key


async def ask(url: str, request: dict[str, Any] | None, key: str) -> httpx.Response:
    """Posts the request, or without one gets the url. The caller bounds the time."""
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    is_local = urlsplit(url).hostname in ("127.0.0.1", "localhost", "::1")  # no proxy could reach it
    try:
        async with httpx.AsyncClient(timeout=None, verify=_certificates(), trust_env=not is_local) as client:
            return await client.request("GET" if request is None else "POST", url, json=request, headers=headers)
    except httpx.HTTPError as error:
        raise ConnectionError(f"cannot reach {url} ({type(error).__name__}: {error})") from None


def excerpt(response: httpx.Response, key: str) -> str:
    """Fit to be shown: a server may quote a wrong key."""
    return (response.text.replace(key, "[key]") if key else response.text)[:300]


@cache
def _certificates() -> ssl.SSLContext:
    """Reading them takes longer than a request."""
    return httpx.create_ssl_context()

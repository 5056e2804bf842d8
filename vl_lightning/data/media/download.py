"""Fetching a media URL, with bounded retries. No message holds the URL's signature."""

import functools
import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager

import httpx

from vl_lightning.data import limits
from vl_lightning.data.urls import public_url, without_signatures
from vl_lightning.errors import RowError

FAILED = "download failed"
RETRY_WAITS = (0.5, 1.0, 2.0, 4.0)  # seconds
_LONGEST_WAIT = 30.0
_PASSING_STATUSES = (408, 425, 429, 500, 502, 503, 504)
_PASSING_ERRORS = (httpx.TimeoutException, httpx.NetworkError, httpx.RemoteProtocolError, httpx.ProxyError)
_MOST_FAILURES_IN_A_ROW = 3  # then a host gets one try for each URL, or a dead one would take days to report

_failures: dict[str, int] = {}
_latest: dict[str, "Download"] = {}  # rows about one video often follow each other


class Download(bytes):
    """What a URL gave."""

    url: str
    etag: str
    """Empty unless the server promises that it changes with the bytes."""


def download(url: str) -> Download:
    latest = _latest.get(url)
    content = download_if_changed(url, latest.etag if latest else "")
    if content is None:
        assert latest is not None
        return latest
    _latest.clear()
    _latest[url] = content
    return content


def download_if_changed(url: str, etag: str) -> Download | None:
    """None if the server still gives `etag`; the body is then not read."""
    host = public_url(url).split("/")[2]
    waits = list(RETRY_WAITS) if _failures.get(host, 0) < _MOST_FAILURES_IN_A_ROW else []
    while True:
        try:
            content = _get(url, etag)
        except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
            may_pass = _may_pass(error)
            if may_pass and waits:
                time.sleep(max(waits.pop(0), _asked_wait(error)))
                continue
            _failures[host] = _failures.get(host, 0) + 1 if may_pass else 0
            remedy = "Run again once the server gives it, or download it and give its path."
            raise RowError(FAILED, f"{public_url(url)[:500]} ({_cause(error)})", remedy) from None
        _failures.pop(host, None)
        return content


def _get(url: str, known_etag: str) -> Download | None:
    deadline = time.monotonic() + limits.MAX_DOWNLOAD_SECONDS
    body = bytearray()
    with _quietly(), _client(os.getpid()).stream("GET", url, timeout=limits.MAX_SILENT_SECONDS) as response:
        etag = response.raise_for_status().headers.get("etag", "")
        if known_etag and etag == known_etag:
            return None
        _check_size(int(response.headers.get("content-length", 0)))
        for block in response.iter_bytes():
            body += block
            _check_size(len(body))
            if time.monotonic() > deadline:
                raise _OverLimit(f"not done after {limits.MAX_DOWNLOAD_SECONDS:g} seconds")
    content = Download(body)
    content.url = url
    content.etag = "" if etag.startswith("W/") else etag
    return content


@functools.cache
def _client(process: int) -> httpx.Client:
    """One for each process, since a forked worker must not share its parent's connections."""
    return httpx.Client(follow_redirects=True)


class _OverLimit(ValueError):
    pass


def _check_size(size: int) -> None:
    if size > limits.MAX_DOWNLOAD_BYTES:
        raise _OverLimit(f"over the limit of {limits.MAX_DOWNLOAD_BYTES:,} bytes")


def _may_pass(error: Exception) -> bool:
    if isinstance(error, httpx.HTTPStatusError):
        return error.response.status_code in _PASSING_STATUSES
    return isinstance(error, _PASSING_ERRORS)


def _asked_wait(error: Exception) -> float:
    asked = error.response.headers.get("retry-after", "") if isinstance(error, httpx.HTTPStatusError) else ""
    return min(float(asked), _LONGEST_WAIT) if asked.isdecimal() else 0


def _cause(error: Exception) -> str:
    if isinstance(error, httpx.HTTPStatusError):
        return f"{error.response.status_code} {httpx.codes.get_reason_phrase(error.response.status_code)}"
    if isinstance(error, httpx.HTTPError | _OverLimit):
        return without_signatures(str(error).partition("\n")[0])
    return "not a valid URL"  # the parser's own words quote a piece of it, which may be the password


@contextmanager
def _quietly() -> Iterator[None]:
    """httpx logs each request's whole URL."""
    logger = logging.getLogger("httpx")
    was_disabled = logger.disabled
    logger.disabled = True
    try:
        yield
    finally:
        logger.disabled = was_disabled

"""URLs as they may be shown. A signed one gives access to whoever reads its query, user or password."""

import re

_URL = re.compile(r"""(?<![a-zA-Z0-9+])([a-zA-Z][a-zA-Z0-9+]{1,20}:\\?/\\?/)(?:[^\s/"]*@)?([^\s?#"]*)([?#][^\s"]*)?""")


def is_url(source: object) -> bool:
    return isinstance(source, str) and source[:8].lower().startswith(("http://", "https://"))


def public_url(url: str) -> str:
    """Its scheme, host and path."""
    scheme, _, rest = url.partition("://")
    has_password = re.match(r"[^/:\[]*:\d*[^\d/?#]", rest)  # what follows the colon is no port, and may hold a slash
    rest = re.sub("^[^?]*@" if has_password else "^[^/]*@", "", rest)
    return f"{scheme}://{re.split('[?#]', rest, maxsplit=1)[0]}"


def without_signatures(text: str) -> str:
    """The text, with every URL in it cut down to its scheme, host and path."""
    return _URL.sub(r"\1\2", text) if ":" in text else text

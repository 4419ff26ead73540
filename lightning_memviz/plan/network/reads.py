"""Tells the HTTP requests that only read from those that may change something."""

import re
from collections.abc import Iterable
from urllib.parse import urlsplit

_READING_POSTS = re.compile(
    r"""
    .*/api/(models|datasets|spaces)/.+/paths-info/.+    # the sizes of files on Hugging Face's hub
    | (.*/oauth2?(/v[\d.]+)?|/v1)?/token                # signing in with OAuth, as to Google Cloud and Azure
    | /v1/projects/-/serviceAccounts/.+:generateAccessToken
    """,
    re.VERBOSE,
)
_AWS_SIGN_IN = re.compile(r"sts(\.(?!s3)[\w-]+)?\.amazonaws\.com")
_AWS_INSTANCE_TOKEN = "/latest/api/token"


def is_a_read(method: str, host: str, url: str, header_names: Iterable[str] = ()) -> bool:
    """``url`` may be only a path. A request to upgrade the connection is no read, since anything can follow it."""
    method, path = method.upper(), urlsplit(url).path
    if method in ("GET", "HEAD"):
        return not any(name.lower() == "upgrade" for name in header_names)
    if method == "POST":
        return bool(_READING_POSTS.fullmatch(path) or _AWS_SIGN_IN.fullmatch(host))
    return method == "PUT" and path == _AWS_INSTANCE_TOKEN

"""An fsspec HTTP file system that holds a URL's credentials, so that its paths contain none."""

import base64
import logging
from collections.abc import Mapping
from urllib.parse import unquote

import yarl
from fsspec.implementations.http import HTTPFileSystem

from chunkpca._storage.location import USERINFO_PATTERN, strip_credentials


class _QueryFileSystem(HTTPFileSystem):  # type: ignore[misc]
    """Appends `query` to every request without encoding it again, since it may be a signature."""

    def __init__(self, query: str, **options: object) -> None:
        super().__init__(**options)
        self._query = query

    def encode_url(self, url: str) -> yarl.URL:
        encoded: yarl.URL = super().encode_url(url)
        return yarl.URL(f"{encoded}?{self._query}", encoded=True) if self._query else encoded


def create_http_filesystem(url: str, options: Mapping[str, object]) -> HTTPFileSystem:
    """Return a file system that sends the user, password and query of `url` with each request."""
    # With a content encoding, byte ranges would refer to the compressed response.
    headers = {"Accept-Encoding": "identity"}
    if userinfo := USERINFO_PATTERN.search(url):
        user, _, password = userinfo[1].partition(":")
        token = base64.b64encode(f"{unquote(user)}:{unquote(password)}".encode()).decode()
        headers["Authorization"] = f"Basic {token}"
    if isinstance(user_headers := options.get("headers"), Mapping):
        headers.update(user_headers)
    query = USERINFO_PATTERN.sub("://", url).partition("?")[2]
    return _QueryFileSystem(query, **{**options, "headers": headers})


def _redact_log_record(record: logging.LogRecord) -> bool:
    record.msg, record.args = strip_credentials(record.getMessage()), ()
    return True


# fsspec logs the URL of each request with its query.
logging.getLogger("fsspec.http").addFilter(_redact_log_record)

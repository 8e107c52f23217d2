"""A source on a web server.

urllib reads it. obstore would follow a redirect with the whole earlier URL as its Referer, and so
tell another server a signed query.
"""

import base64
import contextlib
import re
import ssl
import string
import urllib.request
from collections.abc import Iterator
from email.utils import parsedate_to_datetime
from http.client import HTTPResponse
from typing import Self
from urllib.parse import SplitResult, quote, unquote, unquote_to_bytes, urljoin, urlsplit

from weighthost._source.files import failure
from weighthost._source.storage import clients
from weighthost._source.storage.failures import NO_RANGES, RefusedError, explained
from weighthost._source.storage.stores import CHUNK_BYTES, Answer, Choose, Object, Store
from weighthost.errors import SourceError

_REDIRECTS = 301, 302, 303, 307, 308
_MOST_REDIRECTS = 10

# As obstore dates an object that has no date.
_NO_DATE = "1 Jan 1970 00:00 GMT"

# Object stores send one of these. Other servers' tags may look like theirs, and be a hash of the
# size and the date, which `cp -p` of other weights leaves as they were.
_OBJECT_STORES = "x-amz-request-id", "x-goog-generation", "x-ms-request-id"


class Web(Store):
    has_folders = False

    def __init__(self, source: str, choose: Choose) -> None:
        super().__init__(source, choose)
        self.path = self.path if self.has_folders else unquote(self.path)
        with explained(self.shown(self.path)):
            url = urlsplit(source.strip())
            self._user, _, host = url.netloc.rpartition("@")
            self._url = url._replace(netloc=host, fragment="")
        # Where each object was found, after any redirects.
        self._places: dict[str, SplitResult] = {}
        # Without the handlers that follow redirects, and that raise for a status.
        self._opener = urllib.request.OpenerDirector()
        self._opener.add_handler(urllib.request.ProxyHandler())
        self._opener.add_handler(urllib.request.HTTPHandler())
        self._opener.add_handler(urllib.request.HTTPSHandler(context=ssl.create_default_context()))

    def _login_for(self, url: SplitResult) -> dict[str, str]:
        """The header with the source's password, which only the source's own server gets."""
        if not self._user or url[:2] != self._url[:2]:
            return {}
        pair = unquote_to_bytes(self._user if ":" in self._user else f"{self._user}:")
        return {"Authorization": f"Basic {base64.b64encode(pair).decode()}"}

    def _get(self, key: str, start: int, end: int, tag: str | None = None) -> Answer:
        if key in self._places:
            # A redirect often leads to a signed URL, which soon expires and is then found again.
            with contextlib.suppress(RefusedError):
                return self._get_from(self._places[key], key, start, end)
        return self._get_from(self._url_of(key), key, start, end)

    def _get_from(self, url: SplitResult, key: str, start: int, end: int) -> Answer:
        with explained(self.shown(key)):  # A server may send any nonsense as a Location.
            url, answer = self._follow(url, {"Range": f"bytes={start}-{end - 1}"}, self.shown(key))
        headers = answer.headers
        sent = re.fullmatch(rf"bytes {start}-\d+/(\d+)", headers.get("Content-Range", ""))
        if not sent:
            raise RefusedError(400, failure(self.shown(key), NO_RANGES))
        self._places[key] = url
        is_object_store = any(name in headers for name in _OBJECT_STORES)
        modified = parsedate_to_datetime(headers.get("Last-Modified", _NO_DATE))
        found = Object(int(sent[1]), headers["ETag"], modified, is_object_store)
        return Answer(found, _body(answer, end - start), resumes=False)

    def _afresh(self) -> Self:
        fresh = super()._afresh()
        fresh._places = {}  # A redirect may lead elsewhere by now.
        return fresh

    def _url_of(self, key: str) -> SplitResult:
        # A signature covers the path as it is spelled.
        return self._url if key == self.path else self._url._replace(path=f"/{quote(key)}")

    def _follow(
        self, url: SplitResult, headers: dict[str, str], shown: str
    ) -> tuple[SplitResult, HTTPResponse]:
        """Where an object is, and the answer from there."""
        for _ in range(_MOST_REDIRECTS):
            answer = self._ask(url, headers | self._login_for(url), shown)
            if answer.status not in _REDIRECTS:
                return url, answer
            answer.close()
            earlier, url = url, urlsplit(urljoin(url.geturl(), answer.headers["Location"]))
            url = url._replace(netloc=url.netloc.rpartition("@")[2])  # Or an error would show it.
            if url.scheme not in ("https", earlier.scheme):
                raise failure(shown, f"it redirects to {url.scheme}://; use that address")
        raise failure(shown, "it redirects again and again; check the address")

    def _ask(self, url: SplitResult, headers: dict[str, str], shown: str) -> HTTPResponse:
        path, query = (quote(each, string.punctuation) for each in (url.path, url.query))
        target = url._replace(path=path, query=query).geturl()
        request = urllib.request.Request(target, headers={"User-Agent": "weighthost", **headers})
        answer: HTTPResponse
        for is_last in clients.attempts():
            try:
                with explained(shown, refusals=True):
                    answer = self._opener.open(request, timeout=clients.SILENCE.total_seconds())
                    if answer.status >= 400:
                        said = f"{answer.status} {answer.reason}: {answer.read(4096)!r}"
                        raise OSError(f"non-2xx status code: {said}")  # In obstore's words.
                break
            except SourceError:
                if is_last:
                    raise
        return answer


def _body(answer: HTTPResponse, size: int) -> Iterator[bytes]:
    with answer:
        while size:
            chunk = answer.read(min(size, CHUNK_BYTES))
            if not chunk:
                raise ConnectionResetError
            size -= len(chunk)
            yield chunk

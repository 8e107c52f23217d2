"""A source on a web server.

obstore would follow a redirect with the whole first URL as its Referer, and so tell another server
a signed query. So urllib first asks where each object is, and obstore is sent straight there.
"""

import base64
import contextlib
import ssl
import string
import urllib.request
from email.message import Message
from typing import TYPE_CHECKING
from urllib.parse import SplitResult, quote, unquote, unquote_to_bytes, urljoin, urlsplit

import obstore

from weighthost._source.files import Depth, failure
from weighthost._source.storage import clients
from weighthost._source.storage.failures import RefusedError, explained
from weighthost._source.storage.stores import Object, Store
from weighthost.errors import SourceError

if TYPE_CHECKING:
    from obstore import GetOptions, GetResult
    from obstore.store import HTTPStore

_REDIRECTS = 301, 302, 303, 307, 308
_MOST_REDIRECTS = 10

# Object stores send one of these, and give each write a tag of its own. Other servers may make
# a tag of the size and the date, as nginx does, which `cp -p` of other weights leaves as it was.
_OBJECT_STORES = "x-amz-request-id", "x-goog-generation", "x-ms-request-id"


class Web(Store):
    has_folders = False

    def __init__(self, source: str) -> None:
        super().__init__(source)
        self.path = unquote(self.path)
        with explained(self.shown(self.path)):
            url = urlsplit(source.strip())
            self._user, _, host = url.netloc.rpartition("@")
            self._url = url._replace(netloc=host, fragment="")
            self._beside = self._client(self._url._replace(path="/"))
        # By key: a client for the very URL of an object that is not simply beside the source.
        self._own: dict[str, HTTPStore] = {}
        self._redirected: set[str] = set()
        # Without the handlers that follow redirects, and that raise for a status.
        self._opener = urllib.request.OpenerDirector()
        self._opener.add_handler(urllib.request.ProxyHandler())
        self._opener.add_handler(urllib.request.HTTPHandler())
        self._opener.add_handler(urllib.request.HTTPSHandler(context=ssl.create_default_context()))

    def _password_for(self, url: SplitResult) -> dict[str, str]:
        """The header with the source's password, which only the source's own server gets."""
        if not self._user or url[:2] != self._url[:2]:
            return {}
        pair = unquote_to_bytes(self._user if ":" in self._user else f"{self._user}:")
        return {"Authorization": f"Basic {base64.b64encode(pair).decode()}"}

    def _client(self, url: SplitResult) -> "HTTPStore":
        return clients.for_web(url.geturl(), self._password_for(url))

    def listing(self, folder: str, depth: Depth) -> None:
        return None

    def _find(self, key: str) -> Object:
        headers = self._locate(key)
        found = super()._find(key)
        is_object_store = any(name in headers for name in _OBJECT_STORES)
        return found._replace(is_proof=found.is_proof and is_object_store)

    def _get(self, key: str, options: "GetOptions") -> "GetResult":
        if key in self._redirected:
            with contextlib.suppress(RefusedError), explained(self.shown(key), refusals=True):
                return obstore.get(self._own[key], "", options=options)
            self._locate(key)  # A redirect often leads to a signed URL, which soon expires.
        if key in self._own:
            return obstore.get(self._own[key], "", options=options)
        return obstore.get(self._beside, key, options=options)

    def _locate(self, key: str) -> Message:
        """Note where an object is, and return the headers of the answer from there."""
        # A signature covers the path as it is spelled.
        first = self._url if key == self.path else self._url._replace(path=f"/{quote(key)}")
        url = first
        for _ in range(_MOST_REDIRECTS):
            status, headers = self._ask(url, self.shown(key))
            if status not in _REDIRECTS or "Location" not in headers:
                break
            with explained(self.shown(key)):
                earlier, url = url, urlsplit(urljoin(url.geturl(), headers["Location"]))
            if url.scheme not in ("https", earlier.scheme):
                raise failure(self.shown(key), f"it redirects to {url.scheme}://; use that address")
        else:
            raise failure(self.shown(key), "it redirects again and again; check the address")
        if url != first:
            self._redirected.add(key)
        if key in self._redirected or key == self.path:
            with explained(self.shown(key)):
                self._own[key] = self._client(url)
        return headers

    def _ask(self, url: SplitResult, shown: str) -> tuple[int, Message]:
        """A refusal is returned too. obstore then meets it, and gives the cause."""
        path, query = (quote(each, string.punctuation) for each in (url.path, url.query))
        headers = {"Range": "bytes=0-0", "User-Agent": "weighthost", **self._password_for(url)}
        for is_last in clients.attempts():
            try:
                with explained(shown):
                    target = url._replace(path=path, query=query).geturl()
                    request = urllib.request.Request(target, headers=headers)
                    answer = self._opener.open(request, timeout=clients.SILENCE.total_seconds())
                answer.close()
                if answer.status >= 500 or answer.status in (408, 429):
                    raise failure(shown, f"its server answered {answer.status}; try later")
                break
            except SourceError:
                if is_last:
                    raise
        return answer.status, answer.headers

"""A container at an Azure endpoint of the caller's choice, read with a SAS token.

The token is a query, which obstore would pass on if that endpoint redirected. So `Web` reads it.
"""

from collections.abc import Iterator
from email.utils import parsedate_to_datetime
from urllib.parse import SplitResult, quote, urlencode, urlsplit
from xml.etree import ElementTree

from weighthost._source.storage.stores import Choose, Object
from weighthost._source.storage.web import Web


class Container(Web):
    has_folders = True

    def __init__(self, source: str, choose: Choose, endpoint: str, token: str) -> None:
        super().__init__(source, choose)
        self._container = f"{endpoint.rstrip('/')}/{self.root}"
        self._token = token.strip().lstrip("?")

    def _url_of(self, key: str) -> SplitResult:
        return urlsplit(f"{self._container}/{quote(key)}?{self._token}")

    def _list(self, folder: str, *, deep: bool) -> Iterator[tuple[str, Object | None]]:
        query = {"restype": "container", "comp": "list", "prefix": folder and f"{folder}/"}
        query |= {} if deep else {"delimiter": "/"}
        while True:
            url = f"{self._container}?{urlencode(query, quote_via=quote)}&{self._token}"
            with self._follow(urlsplit(url), {}, self.shown(folder))[1] as answer:
                page = ElementTree.parse(answer)
            for each in page.iterfind("Blobs/BlobPrefix"):
                yield each.findtext("Name", "").rstrip("/"), None
            for each in page.iterfind("Blobs/Blob"):
                size, tag, date = (
                    each.findtext(f"Properties/{name}", "")
                    for name in ("Content-Length", "Etag", "Last-Modified")
                )
                yield (
                    each.findtext("Name", "").rstrip("/"),
                    Object(int(size), tag, parsedate_to_datetime(date)),
                )
            if not (marker := page.findtext("NextMarker")):
                return
            query["marker"] = marker

"""A source in a bucket of S3, Google Cloud Storage or Azure."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

import obstore

from weighthost._source.files import Depth
from weighthost._source.folders import DATA_SET_ENTRIES
from weighthost._source.storage import clients
from weighthost._source.storage.failures import RefusedError, explained
from weighthost._source.storage.stores import REQUESTS_AT_ONCE, Object, Store

if TYPE_CHECKING:
    from obstore import GetOptions, GetResult, ObjectMeta


class Bucket(Store):
    def __init__(self, source: str) -> None:
        super().__init__(source)
        with explained(self.shown(self.path)):
            self._client = clients.for_bucket(self._scheme, self.root)

    def _get(self, key: str, options: "GetOptions") -> "GetResult":
        return obstore.get(self._client, key, options=options)

    def listing(self, folder: str, depth: Depth) -> list[str] | None:
        start = len(folder) + 1 if folder else 0
        try:
            with explained(self.shown(folder), refusals=True):
                top = obstore.list_with_delimiter(self._client, folder or None)
            levels = depth([each["path"][start:] for each in top["objects"]])
            subfolders = [each for each in top["common_prefixes"] if each[start:][:1] != "."]
            with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
                inner = pool.map(self._below, subfolders[:DATA_SET_ENTRIES] if levels else ())
                metas = {each["path"]: each for each in itertools.chain(top["objects"], *inner)}
        except RefusedError as refusal:
            self._refusal = self._refusal or refusal.error
            return None
        # Consoles and file systems on buckets stand an empty object in for each folder.
        marks = {key.rpartition("/")[0] for key in metas} | {folder, *top["common_prefixes"]}
        found = {
            key: Object.of(key, meta)
            for key, meta in metas.items()
            if (meta["size"] or key not in marks) and key[start:].count("/") <= levels
        }
        self._objects = found | self._objects  # What has been read from stays at its version.
        return [key[start:] for key in found]

    def _below(self, subfolder: str) -> list["ObjectMeta"]:
        with explained(self.shown(subfolder), refusals=True):
            pages = obstore.list(self._client, subfolder)
            found = [*itertools.islice(itertools.chain.from_iterable(pages), DATA_SET_ENTRIES)]
        return found if len(found) < DATA_SET_ENTRIES else []

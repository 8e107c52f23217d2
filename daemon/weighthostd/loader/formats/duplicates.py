"""Finding the storages that one source holds more than once."""

import hashlib
from collections import defaultdict

from weighthost._segments.spans import equal, read
from weighthostd.loader.contents import Storage

# Enough to tell almost any two storages apart without reading them.
_SAMPLE_BYTES = 4096


class Duplicates:
    """Within a model, equal tensors are left apart unless they were one storage."""

    def __init__(self) -> None:
        # By a sample: each storage, and how each model that has it uses it.
        self._seen: dict[object, dict[Storage, dict[str, bool]]] = defaultdict(dict)

    def first_like(self, storage: Storage, model: str, *, partial: bool = False) -> Storage:
        """An earlier storage with the same bytes or, failing that, this one.

        `partial` says that the tensor is a view of a part of it.
        """
        sample = read(storage.span.part(0, min(storage.size, _SAMPLE_BYTES)))
        likely = self._seen[storage.on_host, storage.size, hashlib.blake2b(sample).digest()]
        for earlier, users in likely.items():
            free = model not in users or (partial and users[model])
            if free and (earlier == storage or equal(earlier.span, storage.span)):
                users[model] = partial
                return earlier
        likely.setdefault(storage, {model: partial})
        return storage

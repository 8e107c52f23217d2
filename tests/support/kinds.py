"""The kinds of segment that tests run on."""

from dataclasses import dataclass


@dataclass
class Kind:
    name: str

    @property
    def device(self):
        return "cpu" if self.name == "memfd" else "cuda"

    @property
    def handles(self):
        return None if self.name == "memfd" else self.name

    @property
    def flags(self):
        return ("--handles", self.handles) if self.handles else ()

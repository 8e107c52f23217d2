"""What the daemon's flags and its configuration file come to."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction

from weighthost._transport.address import Address
from weighthost.errors import UsageError
from weighthostd.config.access import Access
from weighthostd.core.jobs import Preload

_SIZE = re.compile(r"([0-9]+(?:\.[0-9]+)?)\s*(?:(%)|(?:([kmgt])(i?))?b?)", re.IGNORECASE | re.ASCII)


@dataclass(frozen=True)
class Size:
    """A number of bytes, or a share of the device."""

    count: int = 0
    share: Fraction | None = None

    def of(self, total: int) -> int:
        return self.count if self.share is None else int(self.share * total)


def parse_size(written: object) -> Size:
    """From what people write: 20GiB, 20Gi, 20 GB, 80%."""
    text = " ".join(str(written).split()) if type(written) in (str, int) else ""
    if match := _SIZE.fullmatch(text):
        number, (percent, prefix, binary) = Fraction(match[1]), match.groups()[1:]
        if percent and number <= 100:
            return Size(share=number / 100)
        if prefix:
            scale = (1024 if binary else 1000) ** ("kmgt".index(prefix.lower()) + 1)
            return Size(int(number * scale))
        if not percent and number.denominator == 1:
            return Size(int(number))
    raise UsageError(f"{written!r:.60} is not a size: write 20GiB, 20Gi, 20 GB, or up to 100%")


@dataclass(frozen=True)
class Limits:
    # A client costs the daemon two descriptors, and a few KiB.
    clients: int = 4096
    leases_per_user: int = 2048
    loads: int = 4


@dataclass(frozen=True, kw_only=True)
class Settings:
    address: Address
    access: Access
    limits: Limits
    budgets: Mapping[str, Size]
    preloads: Mapping[str, Preload]
    # What is allowed, but probably not meant.
    warnings: tuple[str, ...]
    device: str = "auto"
    build_share: Size = Size(share=Fraction(1, 2))
    # The folder that is to outlast a reboot. None for the one beside the socket.
    state: str | None = None
    state_limit: Size = Size(share=Fraction(1, 2))
    linger: float = 60.0
    loader_idle: float = 60.0
    log_format: str = "text"
    metrics: tuple[str, int] | None = None

"""How sizes, names and lists are written in messages, logs and tables."""

from collections.abc import Sequence


def size(count: int) -> str:
    if count < 1024:
        return f"{count} B"
    for unit, scale in (("KiB", 1 << 10), ("MiB", 1 << 20)):
        if count < 1024 * scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count / (1 << 30):.2f} GiB"


def plain(text: str) -> str:
    """Escape what would move a terminal's cursor, forge a log line or fail to encode."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def one_line(text: str) -> str:
    """For another library's message, which may have several lines, within one of ours."""
    return " ".join(text.split())


def some(items: Sequence[str], limit: int = 8) -> str:
    rest = len(items) - limit
    return ", ".join(items[:limit]) + (f" and {rest} more" if rest > 0 else "")


def digest(whole: str | None) -> str:
    return (whole or "-").removeprefix("sha256:")[:12]

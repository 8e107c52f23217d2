"""Which compiled models a package holds, and where their files lie."""

import json
import re
from collections import defaultdict
from dataclasses import dataclass

from weighthost._common import render
from weighthost._protocol.manifest import Target
from weighthost._segments.spans import Span
from weighthost.errors import SourceError
from weighthostd.loader.formats.zips import Archive

_MEMBER = re.compile(r"(?:[^/]*/)?data/aotinductor/([^/]+)/(?:.*/)?([^/]+)")

# Text is read whole. A wrapper's source takes about 2 KiB for each constant.
MAX_TEXT_BYTES = 512 << 20


@dataclass(frozen=True)
class Members:
    """One compiled model's files."""

    model_name: str
    library_name: str
    library: Span
    source: str | None
    operators: str | None
    files: tuple[tuple[str, Span], ...]
    target: Target
    # For weights that are not in the library: their blob, or the member that lists their pickles.
    blob: Span | None
    pickles: str | None
    # The source of the CPU kernels, which the wrapper's lacks.
    kernels: Span | None


def read_members(archive: Archive) -> list[Members]:
    models: dict[str, dict[str, str]] = defaultdict(dict)
    for member in archive:
        if match := _MEMBER.fullmatch(member):
            models[match[1]][match[2]] = member
    return [_sort(render.plain(name), archive, members) for name, members in models.items()]


def _sort(model_name: str, archive: Archive, members: dict[str, str]) -> Members:
    files = {name: archive.span(member) for name, member in members.items()}
    libraries = [name for name in files if name.endswith(".wrapper.so")] or [
        name for name in files if name.endswith(".so")
    ]
    if len(libraries) != 1:
        raise SourceError(
            f"{model_name!r} has {len(libraries)} compiled libraries instead of one; compile it "
            "again, without aot_inductor.package_cpp_only"
        )
    stem = libraries[0].removesuffix(".so")

    def text(name: str) -> str | None:
        if name in files and files[name].size > MAX_TEXT_BYTES:
            raise SourceError(f"{name!r} is over the limit of {render.size(MAX_TEXT_BYTES)}")
        return files[name].read().decode(errors="replace") if name in files else None

    needed = tuple(
        (name, span)
        for name, span in files.items()
        if name == f"{stem}.json" or name.endswith((".cubin", ".fatbin", ".ptx"))
    )
    has_cubins = any(name.endswith(".cubin") for name in files)
    return Members(
        model_name,
        libraries[0],
        files[libraries[0]],
        text(f"{stem}.cpp"),
        text(f"{stem}.json"),
        needed,
        _target(text(f"{stem}_metadata.json"), has_cubins),
        files.get(f"{stem}_weights.blob"),
        members.get("weights_config.json"),
        next((span for name, span in files.items() if name.endswith(".kernel.cpp")), None),
    )


def _target(metadata: str | None, has_cubins: bool) -> Target:
    try:
        facts = {key: render.plain(value) for key, value in json.loads(metadata or "").items()}
        capability = facts.get("AOTI_COMPUTE_CAPABILITY", "")
        return Target(
            facts["AOTI_DEVICE_KEY"],
            facts.get("AOTI_MACHINE", ""),
            tuple(facts.get("AOTI_CPU_ISA", "").split()),
            divmod(int(capability), 10) if capability.isdecimal() else None,
            has_cubins,
        )
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise SourceError(
            "its metadata does not say which device it was compiled for; compile it again"
        ) from None

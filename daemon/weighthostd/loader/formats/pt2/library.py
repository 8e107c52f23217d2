"""A package's shared library: where its weights are, and a copy that leaves them alone."""

import struct
from collections.abc import Iterator
from typing import Any

from weighthost._protocol.manifest import Route
from weighthost._segments.spans import Span
from weighthost.errors import SourceError
from weighthostd.loader.contents import Image

_START, _END = "_binary_constants_bin_start", "_binary_constants_bin_end"
_LOAD_CONSTANTS = "14load_constantsE"
_EXTERNAL_CONSTANTS = "AOTInductorModelContainerCreateWithExternalConstants"

_X86_ENDBR64, _X86_RET = b"\xf3\x0f\x1e\xfa", b"\xc3"
_PF_X = 1

# Where weights are appended, these are their size and a number that also ends the file.
_APPENDED = struct.Struct("<Qq")


class Library:
    def __init__(self, file: Span) -> None:
        # Here, since it takes a tenth of a second that a checkpoint's load has no need of.
        from elftools.common.exceptions import ELFError
        from elftools.construct.core import ConstructError
        from elftools.elf.elffile import ELFFile

        self._file = file
        self._edits: list[tuple[int, bytes]] = []
        # By name: the offset in the file, of the symbols that matter here.
        self._symbols: dict[str, int] = {}
        try:
            with file.open() as stream:
                self._parse(ELFFile(stream))
        except (ELFError, ConstructError, ValueError, OverflowError, OSError) as error:
            raise SourceError(f"its library is damaged ({error}); copy it again") from None

    def _parse(self, elf: Any) -> None:
        self._is_x86 = elf["e_machine"] == "EM_X86_64"
        loaded = []
        for index, segment in enumerate(elf.iter_segments()):
            if segment["p_type"] == "PT_LOAD":
                self._file.part(segment["p_offset"], segment["p_filesz"])
                loaded.append(segment)
            elif segment["p_type"] == "PT_GNU_STACK" and elf.elfclass == 64:
                # Asked for only because the weights' object file has no note to the contrary.
                # glibc 2.41 and later refuse to open such a library.
                flags = struct.pack("=I", segment["p_flags"] & ~_PF_X)
                self._edits.append((elf["e_phoff"] + index * elf["e_phentsize"] + 4, flags))
        for section in elf.iter_sections("SHT_DYNSYM"):
            for name, symbol in self._wanted_symbols(section, little=elf.little_endian):
                for segment in loaded:
                    within = symbol["st_value"] - segment["p_vaddr"]
                    if symbol["st_shndx"] != "SHN_UNDEF" and 0 <= within <= segment["p_filesz"]:
                        self._symbols[name] = segment["p_offset"] + within

    def _wanted_symbols(self, section: Any, *, little: bool) -> Iterator[tuple[str, Any]]:
        """Chosen by name, since parsing every symbol takes longer than copying 2 GB to a GPU."""
        table, names = (
            self._file.part(each["sh_offset"], each["sh_size"]).read()
            for each in (section, section.stringtable)
        )
        for index, at in enumerate(range(0, len(table), section["sh_entsize"])):
            # An entry begins with its name's offset.
            start = int.from_bytes(table[at : at + 4], "little" if little else "big")
            name = names[start : names.find(b"\0", start)].decode(errors="replace")
            if name in (_START, _END, _EXTERNAL_CONSTANTS) or _LOAD_CONSTANTS in name:
                yield name, section.get_symbol(index)

    def weights(self) -> Span | None:
        """The constants' bytes, one after another, if they can be found."""
        if _START not in self._symbols or _END not in self._symbols:
            return None
        start = self._symbols[_START]
        embedded = self._file.part(start, self._symbols[_END] - start)
        if embedded.size == _APPENDED.size:
            header = embedded.read()
            size, _ = _APPENDED.unpack(header)
            if self._file.part(self._file.size - 8, 8).read() == header[8:]:
                return self._file.part(self._file.size - size, size - 8)
        return embedded

    def route(self, weights: Span | None) -> tuple[Route, Image]:
        """How a client gives the model shared constants in place of `weights`, and on what copy."""
        if weights is None:
            return "weightless", self.image()
        file = self._file
        start = weights.offset - file.offset
        end = start + weights.size
        without = (0, file.part(0, start)), (end, file.part(end, file.size - end))
        # Make `load_constants` return at once. That is better than torch 2.14's constructor that
        # takes the constants, which has no run_single_threaded and prints a warning.
        found = [offset for name, offset in self._symbols.items() if _LOAD_CONSTANTS in name]
        if len(found) == 1 and self._is_x86:
            marked = file.part(found[0], len(_X86_ENDBR64)).read() == _X86_ENDBR64
            edit = found[0], _X86_ENDBR64 + _X86_RET if marked else _X86_RET
            return "patched", Image(file.size, (*without, *self._edits, edit))
        if _EXTERNAL_CONSTANTS in self._symbols:
            return "constructor", Image(file.size, (*without, *self._edits))
        return "swapped", self.image()

    def image(self) -> Image:
        """A copy of the whole library."""
        return Image(self._file.size, ((0, self._file), *self._edits))

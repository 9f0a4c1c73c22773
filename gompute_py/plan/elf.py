"""Turns an ELF object file for x86-64 or aarch64 into the bytes that run at a given address.

LLVM's own linkers do not serve every platform. llvmlite has no JITLink on Windows, and RuntimeDyld ends the
process if it happens to place two sections over 2 GiB apart. Here all sections share one block of memory.
"""

import struct
from collections.abc import Callable, Iterator
from typing import NamedTuple

_HEADER = struct.Struct("<6s12xH20xQ12xH2x")  # the magic, the processor, and where the sections are listed
_SECTION, _SYMBOL, _RELOCATION = (
    struct.Struct("<IIQQQQIIQQ"),
    struct.Struct("<IBBHQQ"),
    struct.Struct("<QIIq"),
)
_MAGIC = b"\x7fELF\x02\x01"  # 64 bits, little-endian
_X86_64, _AARCH64 = 62, 183
_SYMBOLS, _RELOCATIONS, _ZEROS = 2, 4, 8  # the kinds of section that are not plain bytes
_IN_MEMORY = 2  # a section's flag

# An outside function may be too far away for a call to reach. So each symbol that other objects can see has
# a stub: eight bytes of code that jump to the address in the next eight, which also serve as its GOT entry.
_STUB = struct.Struct("<8sQ")
_JUMPS = {
    _X86_64: bytes.fromhex("ff25 02000000 cccc"),  # jmp [rip + 2]
    _AARCH64: bytes.fromhex("50000058 00021fd6"),  # ldr x16, 8; br x16
}


class _Section(NamedTuple):
    name: int
    kind: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int


class _Symbol(NamedTuple):
    name: str
    is_visible: bool
    section: int  # 0 for a symbol that the object needs from outside
    value: int


class _Rule(NamedTuple):
    """How a kind of relocation changes the word at its place."""

    format: str
    compute: Callable[[int, int, int], int]  # takes the target's address, the place's, and the word there
    via_stub: int | None = None  # the offset in the symbol's stub that stands for its address


def _set_page(target: int, place: int, instruction: int) -> int:
    pages = (target >> 12) - (place >> 12)
    return instruction | (pages & 3) << 29 | (pages >> 2 & 0x7FFFF) << 5


def _low_bits(shift: int, via_stub: int | None = None) -> _Rule:
    return _Rule("<I", lambda target, _, word: word | (target & 0xFFF) >> shift << 10, via_stub)


_ABSOLUTE = _Rule("<Q", lambda target, *_: target)
_RELATIVE = _Rule("<i", lambda target, place, _: target - place)
_BRANCH = _Rule("<I", lambda target, place, word: word | (target - place) >> 2 & 0x3FFFFFF, via_stub=0)
_RULES = {
    _X86_64: {
        1: _ABSOLUTE,  # R_X86_64_64
        2: _RELATIVE,  # PC32
        4: _RELATIVE._replace(via_stub=0),  # PLT32
        **dict.fromkeys((9, 41, 42), _RELATIVE._replace(via_stub=8)),  # GOTPCREL, and its relaxable forms
    },
    _AARCH64: {
        257: _ABSOLUTE,  # R_AARCH64_ABS64
        261: _RELATIVE,  # PREL32
        275: _Rule("<I", _set_page),  # ADR_PREL_PG_HI21
        277: _low_bits(0),  # ADD_ABS_LO12_NC
        **{kind: _low_bits(shift) for shift, kind in enumerate((278, 284, 285, 286, 299))},  # LDST*_LO12_NC
        **dict.fromkeys((282, 283), _BRANCH),  # JUMP26 and CALL26
        311: _Rule("<I", _set_page, via_stub=8),  # ADR_GOT_PAGE
        312: _low_bits(3, via_stub=8),  # LD64_GOT_LO12_NC
    },
}


class ObjectFile:
    """A position-independent object with no variables, laid out in `size` bytes.

    A damaged file raises ValueError, LookupError or `struct.error`, here or in `relocate`.
    """

    def __init__(self, code: bytes) -> None:
        magic, self._processor, table, count = _HEADER.unpack_from(code)
        if magic != _MAGIC or self._processor not in _RULES:
            raise ValueError("it is not an ELF object for x86-64 or aarch64")
        self._code = code
        self._sections = [
            _Section(*_SECTION.unpack_from(code, table + k * _SECTION.size)) for k in range(count)
        ]
        self._symbols = list(self._read_symbols())
        visible = [number for number, symbol in enumerate(self._symbols) if symbol.is_visible]
        self._stubs = {number: k * _STUB.size for k, number in enumerate(visible)}
        self.size = len(visible) * _STUB.size
        self._starts: dict[int, int] = {}
        for number, section in enumerate(self._sections):
            if section.flags & _IN_MEMORY:
                self._starts[number] = self.size + -self.size % max(1, section.alignment)
                self.size = self._starts[number] + section.size

    def _contents(self, section: _Section) -> bytes:
        end = section.offset + section.size
        return bytes(section.size) if section.kind == _ZEROS else self._code[section.offset : end]

    def _read_symbols(self) -> Iterator[_Symbol]:
        (table,) = (section for section in self._sections if section.kind == _SYMBOLS)
        names = self._contents(self._sections[table.link])
        for name, info, _, section, value, _ in _SYMBOL.iter_unpack(self._contents(table)):
            yield _Symbol(names[name : names.index(0, name)].decode(), info >> 4 != 0, section, value)

    @property
    def imports(self) -> list[str]:
        """The names of the symbols that the object needs from outside."""
        return [symbol.name for symbol in self._symbols if symbol.is_visible and not symbol.section]

    @property
    def exports(self) -> dict[str, int]:
        """The offset of each symbol that the object defines for others."""
        defined = (symbol for symbol in self._symbols if symbol.is_visible and symbol.section)
        return {symbol.name: self._starts[symbol.section] + symbol.value for symbol in defined}

    def relocate(self, base: int, imports: dict[str, int]) -> bytearray:
        """Return the bytes to put at `base`, which is the start of a page. `imports` holds addresses."""
        image = bytearray(self.size)
        for number, start in self._starts.items():
            section = self._sections[number]
            memoryview(image)[start : start + section.size] = self._contents(section)

        def address_of(number: int) -> int:
            name, _, section, value = self._symbols[number]
            return base + self._starts[section] + value if section else imports[name]

        for number, offset in self._stubs.items():
            _STUB.pack_into(image, offset, _JUMPS[self._processor], address_of(number))
        for section in self._sections:
            if section.kind != _RELOCATIONS or section.info not in self._starts:
                continue
            for offset, kind, number, addend in _RELOCATION.iter_unpack(self._contents(section)):
                if (rule := _RULES[self._processor].get(kind)) is None:
                    raise ValueError(f"it has a relocation of the unknown kind {kind}")
                if rule.via_stub is None or (rule.via_stub == 0 and self._symbols[number].section):
                    target = address_of(number)
                else:
                    target = base + self._stubs[number] + rule.via_stub
                place = self._starts[section.info] + offset
                (word,) = struct.unpack_from(rule.format, image, place)
                struct.pack_into(rule.format, image, place, rule.compute(target + addend, base + place, word))
        return image

"""The file layout that bundles and cache entries share: a header, a JSON index, and the code.

docs/bundle-format.md describes it.
"""

import hashlib
import json
import os
import stat
import struct
from contextlib import suppress
from typing import IO, Any

FORMAT = 4
MAX_BYTES = 256 << 20
# A transfer in text mode would change these line endings, and so is detected.
_MAGIC = b"\x89GOMPUTE\r\n\x1a\n"
_FIELDS = struct.Struct("<12sIQQ")  # the magic, the format, and the lengths of the index and the code
HEADER_BYTES = _FIELDS.size + hashlib.sha256().digest_size


class Unreadable(Exception):
    """A file is damaged or unusable. The message completes a sentence about it, as "is truncated" does."""


def pack(index: Any, code: bytes) -> bytes:
    """Return the bytes of a file that holds this index and this code."""
    text = json.dumps(index, sort_keys=True, separators=(",", ":")).encode()
    fields = _FIELDS.pack(_MAGIC, FORMAT, len(text), len(code))
    return fields + hashlib.sha256(fields + text + code).digest() + text + code


def unpack(data: bytes) -> tuple[Any, bytes]:
    """Return the index and the code in a file's bytes. Raise Unreadable if they are damaged."""
    code_start = _check_header(data[:HEADER_BYTES], len(data))
    checksum = hashlib.sha256(data[: _FIELDS.size])
    checksum.update(memoryview(data)[HEADER_BYTES:])
    if checksum.digest() != data[_FIELDS.size : HEADER_BYTES]:
        raise Unreadable("is corrupt: its checksum does not match")
    try:
        return json.loads(data[HEADER_BYTES:code_start]), data[code_start:]
    except (ValueError, RecursionError):
        raise Unreadable("is corrupt: its index is not JSON") from None


def _check_header(header: bytes, size: int) -> int:
    """Check a header against the file's size, and return the offset at which the code starts."""
    if not _MAGIC.startswith(header[: len(_MAGIC)]):
        raise Unreadable("is corrupt: it does not start as a bundle does")
    if len(header) < HEADER_BYTES:
        raise Unreadable(f"is truncated: it has only {size} bytes")
    _, version, index_bytes, code_bytes = _FIELDS.unpack_from(header)
    if version > FORMAT:
        raise Unreadable(
            f"has format {version}, and this gompute-py reads up to {FORMAT}. Upgrade gompute-py"
        )
    if version < 1:
        raise Unreadable("is corrupt: it has no format number")
    if size > MAX_BYTES:
        raise Unreadable(f"is oversized: it has {size} bytes, and the limit is {MAX_BYTES}")
    if size != (expected := HEADER_BYTES + index_bytes + code_bytes):
        fault = "truncated" if size < expected else "oversized"
        raise Unreadable(f"is {fault}: it has {size} bytes, and its header says {expected}")
    return int(HEADER_BYTES + index_bytes)


def read(path: str, private: bool = False) -> tuple[Any, bytes]:
    """Return a file's index and code. Raise OSError or Unreadable if it cannot be used.

    With `private`, refuse a file that another user could have written.
    """
    # Opening a named pipe would otherwise wait for a writer.
    with open(path, "rb", opener=lambda p, flags: os.open(p, flags | getattr(os, "O_NONBLOCK", 0))) as file:
        status = os.fstat(file.fileno())
        if not stat.S_ISREG(status.st_mode):
            raise Unreadable("is not a regular file")
        if private and hasattr(os, "geteuid") and (status.st_uid != os.geteuid() or status.st_mode & 0o022):
            raise Unreadable("can be written by another user")
        return read_file_object(file, status.st_size)


def read_file_object(file: IO[bytes], size: int) -> tuple[Any, bytes]:
    """Return an open file's index and code. If its size is wrong, read no more than its header."""
    header = file.read(HEADER_BYTES)
    _check_header(header, size)
    return unpack(header + file.read(size - HEADER_BYTES))


def write(path: str, data: bytes, mode: int, durable: bool = False) -> None:
    """Replace a file atomically, so that a reader sees the old one or the new one even if the writer dies."""
    draft = f"{path}.{os.urandom(8).hex()}.tmp"
    try:
        with open(draft, "xb", opener=lambda p, flags: os.open(p, flags, mode)) as file:
            file.write(data)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        os.replace(draft, path)
    except BaseException:
        with suppress(OSError):
            os.unlink(draft)
        raise

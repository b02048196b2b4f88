"""The cache's file format: magic, format version, SHA-256 of the rest, metadata length, JSON metadata, image."""

import hashlib
import json
import struct
from dataclasses import dataclass
from typing import Any

VERSION = 1
_MAGIC = b"NVRTCKRN"
_HEADER = struct.Struct("<8sI32s")
_LENGTH = struct.Struct("<I")


@dataclass(frozen=True)
class Entry:
    metadata: dict[str, Any]
    image: bytes


def encode(entry: Entry) -> bytes:
    metadata = json.dumps(entry.metadata, sort_keys=True).encode()
    body = _LENGTH.pack(len(metadata)) + metadata + entry.image
    return _HEADER.pack(_MAGIC, VERSION, hashlib.sha256(body).digest()) + body


def decode(data: bytes) -> Entry:
    """Raises ValueError, naming the damage, unless `data` is a whole entry."""
    start = _HEADER.size + _LENGTH.size
    if len(data) < start or not data.startswith(_MAGIC):
        raise ValueError("not a cache entry")
    _, version, checksum = _HEADER.unpack_from(data)
    if version != VERSION:
        raise ValueError(f"entry format {version}; this release reads format {VERSION}")
    if hashlib.sha256(data[_HEADER.size :]).digest() != checksum:
        raise ValueError("checksum mismatch")
    end = start + _LENGTH.unpack_from(data, _HEADER.size)[0]
    return Entry(json.loads(data[start:end]), data[end:])

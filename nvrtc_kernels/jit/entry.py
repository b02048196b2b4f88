"""The cache's file format: magic, format version, SHA-256 of the rest, metadata length, JSON metadata, image."""

import hashlib
import json
import re
import struct
from dataclasses import asdict, dataclass

VERSION = 1
MAX_BYTES = 64 << 20
# <arch>/<kernel>/<readable shape>-<key>.cubin. No name that matches can leave a cache's folder.
NAME = re.compile(
    r"(?P<arch>(?:sm|compute)_\d+a?)/(?P<kernel>\w{1,64})/(?P<label>[\w-]{1,128})-(?P<key>[0-9a-f]{32})\.cubin",
    re.ASCII,
)
_MAGIC = b"NVRTCKRN"
_HEADER = struct.Struct("<8sI32s")
_LENGTH = struct.Struct("<I")


@dataclass(frozen=True)
class Metadata:
    key: str
    source: str
    options: list[str]
    nvrtc: str  # the full version
    log: str
    threads: int
    shared_bytes: int  # dynamic


@dataclass(frozen=True)
class Entry:
    metadata: Metadata
    image: bytes


_FIELDS = {"key": str, "source": str, "options": list, "nvrtc": str, "log": str, "threads": int, "shared_bytes": int}


def encode(entry: Entry) -> bytes:
    metadata = json.dumps(asdict(entry.metadata)).encode()
    body = _LENGTH.pack(len(metadata)) + metadata + entry.image
    return _HEADER.pack(_MAGIC, VERSION, hashlib.sha256(body).digest()) + body


def decode(data: bytes, name: str) -> Entry:
    """Raises ValueError, naming the damage, unless `data` is the whole entry that belongs at `name`."""
    start = _HEADER.size + _LENGTH.size
    if len(data) < start or not data.startswith(_MAGIC):
        raise ValueError("empty, cut short or not a cache entry")
    _, version, checksum = _HEADER.unpack_from(data)
    if version != VERSION:
        raise ValueError(f"entry format {version}; this release reads format {VERSION}")
    if hashlib.sha256(data[_HEADER.size :]).digest() != checksum:
        raise ValueError("checksum mismatch")
    end = start + _LENGTH.unpack_from(data, _HEADER.size)[0]
    try:
        fields = json.loads(data[start:end])
    except RecursionError:
        fields = None
    if not isinstance(fields, dict) or not all(isinstance(fields.get(field), kind) for field, kind in _FIELDS.items()):
        raise ValueError("malformed metadata")
    if not name.endswith(f"-{fields['key']}.cubin"):
        raise ValueError("holds another kernel than its name says")
    if end >= len(data):
        raise ValueError("holds no image")
    return Entry(Metadata(**{field: fields[field] for field in _FIELDS}), data[end:])

import contextlib
import hashlib
import io
import os
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

import nvrtc_kernels as nk
from nvrtc_kernels.jit import bundle, entry
from tests.support.processes import entries, get

KEY = "a" * 32
NAME = f"sm_80/tiny/any-{KEY}.cubin"
DATA = entry.encode(entry.Entry(entry.Metadata(KEY, "source", [], "13.0", "", 32, 0), b"image"))


def forge(*records, version=1):
    """A bundle with a valid checksum, written from the format's description."""
    body = b"NVRTCBDL" + struct.pack("<II", version, len(records))
    for name, data in records:
        body += struct.pack("<HI", len(name), len(data)) + name.encode() + data
    return body + hashlib.sha256(body).digest()


def test_export_and_import_move_a_cache(empty_cache, tmp_path, monkeypatch):
    get(0), get(1)
    assert bundle.export_bundle(tmp_path / "kernels") == 2
    monkeypatch.setenv("NVRTC_KERNELS_CACHE_DIR", str(tmp_path / "other"))
    assert bundle.import_bundle(tmp_path / "kernels") == 2
    assert not get(0) and not get(1)


def test_a_damaged_or_empty_cache_is_not_exported(empty_cache, tmp_path):
    with pytest.raises(nk.KernelError, match="empty"):
        bundle.export_bundle(tmp_path / "kernels")
    get()
    entries(empty_cache)[0].write_bytes(b"")
    with pytest.raises(nk.KernelError, match="verify --fix"):
        bundle.export_bundle(tmp_path / "kernels")
    assert not (tmp_path / "kernels").exists()


BAD = {
    "parent folder": (forge((NAME, DATA), (f"sm_80/../../x-{KEY}.cubin", DATA)), "not the name of a cache entry"),
    "absolute": (forge((f"/tmp/{NAME}", DATA)), "not the name of a cache entry"),
    "bad entry": (forge((NAME, DATA), (NAME.replace("any", "two"), DATA[:-1])), "damaged: checksum"),
    "misnamed entry": (forge((NAME.replace(KEY, "b" * 32), DATA)), "another kernel"),
    "cut short": (forge((NAME, DATA))[:-40], "cut short"),
    "trailing bytes": (forge((NAME, DATA)) + b"\0", "checksum"),
    "huge claim": (forge((NAME, b"")).replace(b"\0\0\0\0sm_80", b"\xff\xff\xff\xffsm_80"), "larger than the limit"),
    "newer format": (forge((NAME, DATA), version=3), "bundle format 3"),
    "something else": (b"PK\3\4" + bytes(100), "not a kernel bundle"),
}


@pytest.mark.parametrize(("data", "cause"), BAD.values(), ids=BAD)
def test_a_bad_bundle_is_refused_whole(data, cause, empty_cache, tmp_path):
    (tmp_path / "kernels").write_bytes(data)
    with pytest.raises(nk.KernelError, match=cause):
        bundle.import_bundle(tmp_path / "kernels")
    assert list(tmp_path.iterdir()) == [tmp_path / "kernels"]


def test_an_oversized_bundle_is_refused_unread(empty_cache, tmp_path):
    (tmp_path / "kernels").write_bytes(forge((NAME, DATA)))
    os.truncate(tmp_path / "kernels", bundle.MAX_BYTES + 1)
    with pytest.raises(nk.KernelError, match="larger than the limit of 4096 MiB"):
        bundle.import_bundle(tmp_path / "kernels")


def test_import_follows_no_link_out_of_the_cache(empty_cache, tmp_path):
    (tmp_path / "outside").mkdir(), empty_cache.mkdir()
    (empty_cache / "sm_80").symlink_to(tmp_path / "outside")
    (tmp_path / "kernels").write_bytes(forge((NAME.replace("sm_80", "sm_75"), DATA), (NAME, DATA)))
    with pytest.raises(nk.KernelError, match="out of the cache"):
        bundle.import_bundle(tmp_path / "kernels")
    assert not list((tmp_path / "outside").iterdir()) and not [
        path for path in empty_cache.rglob("*") if path.is_file()
    ]


GOOD = forge((NAME, DATA), (NAME.replace("any", "two"), DATA))


@given(st.integers(0, len(GOOD)), st.integers(0, 600), st.binary(max_size=8))
def test_any_change_to_a_bundle_is_refused(at, removed, inserted):
    changed = GOOD[:at] + inserted + GOOD[at + removed :]
    with pytest.raises(ValueError) if changed != GOOD else contextlib.nullcontext():
        assert len(list(bundle.read_records(io.BytesIO(changed)))) == 2

"""The tuning table's format, and its place in the caches."""

import contextlib
import json
import os
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import nvrtc_kernels as nk
from nvrtc_kernels.jit import bundle, table, tables
from nvrtc_kernels.jit.table import Table, Timing, TunedLayer
from nvrtc_kernels.jit.target import GPUS, gpu_target
from tests.jit.test_bundle import DATA, NAME, forge
from tests.support.processes import finish, get, start

pytestmark = pytest.mark.usefixtures("empty_cache")
times = st.floats(1e-3, 1e9)
timings = st.builds(Timing, st.text(), st.text(), st.integers(1, 2**30), times, times, times)
layers = st.builds(
    TunedLayer,
    st.sampled_from(["linear", "moe"]),
    st.dictionaries(st.sampled_from("nk"), st.integers(1, 3) | st.none()),
    st.text(),
    st.dictionaries(st.text(), st.text(), max_size=2),
    st.lists(timings, min_size=1, max_size=2),
)
names = st.text(min_size=1, max_size=200).filter(str.isprintable)
any_table = st.builds(Table, names, st.sampled_from(list(GPUS)).map(gpu_target), st.lists(layers, max_size=4))
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(), inner, max_size=2),
    max_leaves=3,
)


def sample(*sizes, gpu="NVIDIA H200", choice="a tiling"):
    timed = [Timing("a band", "a call", 1, 3.0, 2.0, 1.0)]
    return Table(
        gpu, gpu_target("h200"), [TunedLayer("linear", {"n": n}, "", {"a band": choice}, timed) for n in sizes]
    )


def contents(found):
    return {layer.problem["n"]: layer.choices["a band"] for layer in found.layers}


def places(value):
    """Every container in a JSON value, with each of its keys."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


@given(any_table)
def test_a_table_survives_its_file_under_a_name_that_stays_in_the_cache(original):
    assert table.decode(table.encode(original)).to_object() == original.to_object()
    assert table.NAME.fullmatch(original.name)


@given(any_table, any_table)
def test_an_update_keeps_every_layer_and_prefers_the_newer(old, new):
    merged = {layer.key: layer for layer in old.updated(new).layers}
    assert merged == {layer.key: layer for layer in (*old.layers, *new.layers)}
    bare = replace(new, layers=[replace(merged[layer.key], timings=[]) for layer in new.layers])
    assert {layer.key: layer for layer in old.updated(new).updated(bare).layers} == merged


@given(values)
def test_any_value_in_any_place_gives_a_table_or_names_the_damage(value):
    for index in range(len(list(places(sample(1).to_object())))):
        damaged = sample(1).to_object()
        holder, key = list(places(damaged))[index]
        holder[key] = value
        with contextlib.suppress(ValueError):
            found = table.decode(json.dumps(damaged).encode())
            assert table.decode(table.encode(found)).name == found.name


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_table_that_an_editor_saved_reads_the_same(encoding):
    text = table.encode(sample(1, 2)).decode().replace("\n", "\r\n")
    assert table.decode(text.encode(encoding)).to_object() == sample(1, 2).to_object()


DAMAGED = {
    "cut short": (table.encode(sample(1))[:-30], "not valid JSON"),
    "nested": (b"[" * 100_000, "not valid JSON"),
    "another file": (b'{"model_type": "llama"}', "not a tuning table"),
    "newer": (json.dumps(sample(1).to_object() | {"version": 2}).encode(), "tuning table format 2"),
    "no choices": (table.encode(sample(1)).replace(b"choices", b"chosen"), "layer 1 has no valid choices"),
    "no time": (table.encode(sample(1)).replace(b"2.0", b"0"), "timings of layer 1"),
}


@pytest.mark.parametrize(("data", "cause"), DAMAGED.values(), ids=DAMAGED)
def test_a_damaged_table_is_reported_ignored_and_never_overwritten(data, cause):
    path = tables.store(sample(1))
    path.write_bytes(data)
    with pytest.warns(RuntimeWarning, match=f"{cause}.*ignored"):
        assert tables.in_use("h200", gpu_target("h200")) is None
    with pytest.warns(RuntimeWarning, match="moved to"):
        tables.store(sample(2))
    (found,), faults = tables.scan()
    assert contents(found) == {2: "a tiling"} and not faults
    assert [aside.read_bytes() for aside in path.parent.glob("*.unreadable")] == [data]


def test_an_oversized_table_is_refused_unread():
    os.truncate(path := tables.store(sample(1)), 2**40)
    assert "larger than the limit of 16 MiB" in tables.scan()[1][0]
    path.unlink()


def test_the_writable_cache_overrules_a_read_only_one_layer_by_layer(tmp_path, empty_cache, monkeypatch):
    tables.store(sample(1, 2, choice="image"))
    monkeypatch.setenv("NVRTC_KERNELS_CACHE_PATH", str(empty_cache.rename(tmp_path / "image")))
    tables.store(sample(2, 3, choice="mine"))
    assert contents(tables.in_use("h200", gpu_target("h200"))) == {1: "image", 2: "mine", 3: "mine"}


def test_a_copy_under_another_name_serves_but_never_hides_a_later_tuning():
    path = tables.store(sample(1, 2, choice="copied"))
    path.rename(path.with_name("zurich.json"))
    tables.store(sample(2, choice="mine"))
    assert contents(tables.scan()[0][0]) == {1: "copied", 2: "mine"}


def test_a_table_serves_only_its_own_model_and_a_process_reads_it_once(monkeypatch):
    tables.store(sample(1))
    target = gpu_target("h200")
    assert tables.in_use("h100", target) is None and tables.in_use("h200", replace(target, sms=66)) is None
    monkeypatch.setattr(tables.driver, "device_name", ["NVIDIA H200 NVL", "NVIDIA H200"].__getitem__)
    tables.store(sample(2))
    assert tables.in_use(0, target) is None and list(contents(tables.in_use(1, target))) == [1]
    monkeypatch.setenv("NVRTC_KERNELS_TUNED", "0")
    assert tables.in_use(1, target) is None


def test_processes_that_store_at_once_lose_no_layer():
    script = """
from nvrtc_kernels.jit import table, tables
print("ready"), sys.stdin.readline()
for n in range({}, 40, 2):
    tables.store(table.Table("H200", gpu_target("h200"), [table.TunedLayer("linear", dict(n=n), "", dict(), [])]))
"""
    writers = [start(script.format(first)) for first in (0, 1)]
    assert [writer.stdout.readline() for writer in writers] == ["ready\n"] * 2
    for writer in writers:
        print(file=writer.stdin, flush=True)
    list(map(finish, writers))
    assert len(tables.scan()[0][0].layers) == 40


def test_a_bundle_adds_its_layers_to_those_of_the_cache(tmp_path, monkeypatch):
    get()
    bundle.export_bundle(tmp_path / "plain")
    tables.store(sample(1, 2, choice="theirs"))
    assert bundle.export_bundle(tmp_path / "tuned") == 1
    assert [(tmp_path / name).read_bytes()[8] for name in ("plain", "tuned")] == [1, 2]  # older releases read the first
    monkeypatch.setenv("NVRTC_KERNELS_CACHE_DIR", str(tmp_path / "other"))
    tables.store(sample(2, 3, choice="mine"))
    assert bundle.import_bundle(tmp_path / "tuned") == 1
    assert contents(tables.scan()[0][0]) == {1: "theirs", 2: "theirs", 3: "mine"}


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [("tuned/a.json", b"{", "damaged: not valid JSON"), ("tuned/../a.json", table.encode(sample(1)), "not the name")],
)
def test_a_bundle_with_a_bad_table_is_refused_whole(name, data, cause, tmp_path, empty_cache):
    (tmp_path / "kernels").write_bytes(forge((NAME, DATA), (name, data), version=2))
    with pytest.raises(nk.KernelError, match=cause):
        bundle.import_bundle(tmp_path / "kernels")
    assert not empty_cache.exists()

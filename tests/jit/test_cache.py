"""The cache under races, kills, damage and bad disks. No fault may give a wrong kernel, a hang or a crash."""

import contextlib
import errno
import fcntl
import os
import shutil
import signal
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import nvrtc_kernels as nk
from nvrtc_kernels.jit import compiler, entry, upkeep
from nvrtc_kernels.jit.cache import Slot
from nvrtc_kernels.jit.target import gpu_target
from tests.support.processes import entries, finish, get, program, run, start

pytestmark = pytest.mark.usefixtures("empty_cache")
# Stops the child inside its compile, with the lock held.
STALL = "compiler.compile_source = lambda *_: (print('compiling'), time.sleep(600))\nget()"


def test_the_next_process_takes_it_from_disk_without_nvrtc_or_a_lock(empty_cache):
    assert run("get(); print(stats().compiles, stats().disk_hits, stats().compile_seconds > 0)") == "1 0 True"
    (lock,) = empty_cache.glob("*/*/*.lock")
    lock.unlink()
    script = "get(); print(stats().compiles, stats().disk_hits, 'libnvrtc' in open('/proc/self/maps').read())"
    assert run(script) == "0 1 False"
    assert not lock.exists()


def test_sixteen_racing_processes_compile_each_kernel_once(empty_cache):
    racers = [start("print(); input(); print(sum(get(n) for n in range(3)))") for _ in range(16)]
    for racer in racers:
        racer.stdout.readline()
    for racer in racers:
        racer.stdin.write("\n")
        racer.stdin.flush()
    assert sum(int(finish(racer)[0]) for racer in racers) == 3
    assert len(entries(empty_cache)) == len(list(empty_cache.glob("*/*/*.lock"))) == 3


def test_a_race_is_correct_where_locks_do_nothing(empty_cache):
    script = "files.fcntl.flock = lambda *_: None\nfor _ in range(8): cache.Slot(program()).obtain(force=True); get()"
    for racer in [start(script) for _ in range(4)]:
        finish(racer)
    assert not get() and not list(empty_cache.rglob("*.tmp"))


@pytest.mark.parametrize("code", [errno.ESTALE, errno.ENOLCK, errno.ENOSYS])
def test_lock_errors_are_not_fatal(code, monkeypatch):
    def refuse(*_):
        raise OSError(code, "no locks here")

    monkeypatch.setattr(fcntl, "flock", refuse)
    assert get() and not get()


def test_the_compiled_bytes_are_used_even_if_the_entry_is_not_visible(monkeypatch):
    monkeypatch.setattr(Path, "replace", lambda *_: None)
    assert get() and get()


def test_a_kill_during_compile_frees_the_lock():
    victim = start(STALL)
    victim.stdout.readline()
    waiter = start("cache.LOCK_SECONDS = 600; print(get())")
    victim.kill()
    victim.wait()
    assert finish(waiter)[0] == "True"


def test_a_stuck_lock_holder_is_outwaited():
    holder = start(STALL)
    try:
        holder.stdout.readline()
        assert run("cache.LOCK_SECONDS = 0.2; print(get())") == "True"
    finally:
        holder.kill()
        holder.wait()


def test_a_kill_during_write_leaves_no_entry_and_prune_sweeps_up(empty_cache):
    victim = start("os.fsync = lambda fd: (os.ftruncate(fd, 100), os.kill(os.getpid(), signal.SIGKILL))\nget()")
    assert victim.wait() == -signal.SIGKILL and not entries(empty_cache)
    assert get()
    (litter,) = empty_cache.glob("*/*/.*.tmp")
    upkeep.remove([])
    assert litter.exists()  # it could still be a live write
    os.utime(litter, (0, 0))
    upkeep.remove([])
    assert not litter.exists()


DAMAGE = {
    "emptied": lambda path: path.write_bytes(b""),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-1]),
    "bit flipped": lambda path: path.write_bytes((data := path.read_bytes())[:-9] + bytes([data[-9] ^ 4]) + data[-8:]),
    "another kernel": lambda path: shutil.copy(next(path.parent.glob("n1-*.cubin")), path),
    "a pipe": lambda path: (path.unlink(), os.mkfifo(path)),
    "enormous": lambda path: os.truncate(path, 2**36),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_bad_entry_is_a_miss_and_is_replaced(damage, empty_cache):
    get(0), get(1)
    damage(entries(empty_cache)[0])
    assert run("print(get(), get())") == "True False"


def test_a_full_disk_warns_once_and_goes_on(empty_cache):
    full = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (512, 512))\n"
    out, err = finish(start(full + "print(get(0), get(1))", PYTHONWARNINGS="always", PYTHONDONTWRITEBYTECODE="1"))
    assert out == "True True" and err.count("cannot write to the kernel cache") == 1
    assert not entries(empty_cache) and not list(empty_cache.rglob("*.tmp"))


def test_a_cache_that_cannot_be_made_warns_but_fails_a_prewarm(empty_cache):
    empty_cache.write_text("a file in the way")
    with pytest.warns(RuntimeWarning, match="NVRTC_KERNELS_CACHE_DIR"):
        assert get()
    with pytest.raises(nk.KernelError, match="cannot write"):
        Slot(program()).obtain(must_store=True)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
@pytest.mark.parametrize("mode", [0o755, 0o1777])
def test_a_second_user(mode):
    """Reads the first user's entries; adds its own where the root allows it, and keeps them in memory otherwise."""
    with tempfile.TemporaryDirectory() as root:
        os.chmod(root, mode)
        script = "get(0); os.setgid(65534); os.setuid(65534); print(get(0), get(1), get(1))"
        out, err = finish(start(script, NVRTC_KERNELS_CACHE_DIR=root))
    assert (out, "cannot write" in err) == (("False True True", True) if mode == 0o755 else ("False True False", False))


def test_prune_during_use(empty_cache):
    user = start("print(sum(get(n % 2) for n in range(400)))")
    while user.poll() is None:
        upkeep.remove(upkeep.choose_to_prune(0, None))
        time.sleep(0.1)
    out, err = finish(user)
    assert int(out) >= 2 and not err
    assert len(list(empty_cache.glob("*/*/*.lock"))) == 2


def test_fork_after_compile():
    script = """
get(0)
if not os.fork():
    print(get(0), get(1), stats().compiles)
    os._exit(0)
assert os.wait()[1] == 0
print(get(1))
"""
    assert run(script).split() == ["False", "True", "1", "False"]


def test_a_moved_read_only_cache_serves_with_jit_off(empty_cache, tmp_path):
    get()
    moved = empty_cache.rename(tmp_path / "elsewhere")
    before = {path: path.stat().st_mtime_ns for path in moved.rglob("*")}
    assert run("print(get())", NVRTC_KERNELS_CACHE_PATH=f"/absent:{moved}", NVRTC_KERNELS_JIT="0") == "False"
    assert not empty_cache.exists() and before == {path: path.stat().st_mtime_ns for path in moved.rglob("*")}


def test_any_minor_version_of_nvrtc_serves(monkeypatch):
    with monkeypatch.context() as newer:
        newer.setattr(compiler.nvrtc, "nvrtcVersion", lambda: (0, 13, 9))
        get()
    found, compiled = Slot(program()).obtain()
    assert (found.metadata.nvrtc, compiled) == ("13.9", False)
    assert Slot(program()).obtain(force=True)[0].metadata.nvrtc == compiler.nvrtc_version()


def test_the_key_covers_source_and_architecture():
    ptx = replace(program(gpu="t4"), target=replace(gpu_target("t4"), ptx=True))
    assert len({Slot(each).key for each in (program(), program(1), program(gpu="t4"), ptx)}) == 4
    assert Slot(program(gpu="h200")).key == Slot(program()).key
    assert b".target sm_75" in Slot(ptx).obtain()[0].image


def test_a_lookup_lists_no_folder_and_opens_one_file():
    """So its cost cannot grow with the number of entries."""
    script = """
get(0), get(1)
events = []
sys.addaudithook(lambda event, args: "cache/" in str(args[:1]) + "/" and events.append(event))
get(0)
print(*events)
"""
    assert run(script) == "open"


def test_a_hit_renews_an_old_entry_for_prune(empty_cache):
    get(0), get(1)
    for path in entries(empty_cache):
        os.utime(path, (0, 0))
    get(1)
    assert [stored.path for stored in upkeep.choose_to_prune(None, 86_400)] == entries(empty_cache)[:1]


SAMPLE = entry.Entry(entry.Metadata("0" * 32, "source", ["-O3"], "13.0", "log", 32, 0), b"image")
NAME = f"sm_80/tiny/any-{'0' * 32}.cubin"


@given(st.text(), st.binary(min_size=1))
def test_an_entry_round_trips(source, image):
    made = entry.Entry(replace(SAMPLE.metadata, source=source), image)
    assert entry.decode(entry.encode(made), NAME) == made


@given(st.integers(0, len(entry.encode(SAMPLE)) - 1), st.integers(0, 4), st.binary(max_size=4))
def test_any_change_to_an_entry_is_refused(at, removed, inserted):
    good = entry.encode(SAMPLE)
    changed = good[:at] + inserted + good[at + removed :]
    with pytest.raises(ValueError) if changed != good else contextlib.nullcontext():
        entry.decode(changed, NAME)

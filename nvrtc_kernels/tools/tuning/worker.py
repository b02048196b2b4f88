"""An object in another process, which is replaced when a call to it fails, dies or takes too long."""

import multiprocessing
import os
import signal
from collections.abc import Mapping
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pkgutil import resolve_name
from typing import Any

from ...errors import KernelError

_SECONDS_TO_DIE = 10


class WorkerError(KernelError):
    pass


class Worker:
    def __init__(self, kind: str, environment: Mapping[str, str]) -> None:
        """`kind` names the object's class, as module:name."""
        self._arguments = kind, dict(environment)
        self._running: tuple[BaseProcess, Connection] | None = None

    def call(self, seconds: float, method: str, *arguments: object) -> Any:
        process, pipe = self._running = self._running or self._start()
        try:
            pipe.send((method, arguments))
            result, fault = pipe.recv() if pipe.poll(seconds) else (None, f"was stopped after {seconds:g} seconds")
        except (EOFError, OSError):
            process.join(_SECONDS_TO_DIE)
            result, fault = None, f"ended its process with status {process.exitcode}"
        if fault:
            self.stop()  # a kernel's fault spoils the context, and a wrong kernel may have written anywhere
            raise WorkerError(fault)
        return result

    def stop(self) -> None:
        if self._running:
            (process, pipe), self._running = self._running, None
            process.kill()
            process.join(_SECONDS_TO_DIE)
            pipe.close()

    def _start(self) -> tuple[BaseProcess, Connection]:
        context = multiprocessing.get_context("spawn")  # a forked process cannot use CUDA
        ours, theirs = context.Pipe()
        with theirs:
            process = context.Process(target=_serve, args=(theirs, *self._arguments), daemon=True)
            process.start()
        return process, ours


def _serve(pipe: Connection, kind: str, environment: dict[str, str]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends it
    os.dup2(2, 1)  # the parent's output may be JSON
    os.environ.update(environment)
    served = None
    while True:
        try:
            method, arguments = pipe.recv()
        except EOFError:
            return
        try:
            served = served or resolve_name(kind)()
            pipe.send((getattr(served, method)(*arguments), ""))
        except Exception as error:
            cause = str(error).partition("\n")[0]
            pipe.send((None, cause if isinstance(error, KernelError) else f"{type(error).__name__}: {cause}"))

"""The library's exceptions. Bad arguments raise plain ValueError or TypeError instead."""


class KernelError(RuntimeError):
    """A kernel could not be planned, built, found or launched."""


class UnsupportedError(KernelError):
    """The call is well formed, but no kernel serves it on this GPU."""


class CompileError(KernelError):
    """A template did not render, or NVRTC could not compile it."""


class CacheMissError(KernelError):
    """A kernel is not in the cache and NVRTC_KERNELS_JIT=0 forbids compiling it."""


class DriverError(KernelError):
    """The CUDA driver refused a call."""

from pathlib import Path


def use_stand_ins():
    """The files in stand_ins/ replace the library's templates of the same name."""
    from nvrtc_kernels.jit import cache, render

    cache.render = lambda program: render.render(program, Path(__file__).parent / "stand_ins")

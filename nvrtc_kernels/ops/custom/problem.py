"""A user's kernel as plain data, so that a spec can carry it."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...errors import UnsupportedError
from ...jit.compiler import WITH_PDL
from ...jit.program import Program
from ...jit.target import Target

MAX_TEMPLATE_CHARACTERS = 2**20
POINTER, SCALARS = "P", {"int32": "i", "int64": "q", "float32": "f", "bool": "?"}
_IDENTIFIER = re.compile(r"[A-Za-z_]\w{0,63}", re.ASCII)
_WORDS = re.compile(r"[A-Za-z_][\w ]{0,63}", re.ASCII)
# A spec can carry options, so none may name a file, hold code or change the target.
_OPTIONS = {
    "--use_fast_math": "",
    "--extra-device-vectorization": "",
    "--restrict": "",
    "-default-device": "",
    "-lineinfo": "",
    "-G": "",
    "-D": r"[A-Za-z_]\w{0,63}(=-?\w[\w.]{0,63})?",
    "--std=": r"c\+\+(14|17|20)",
    "--maxrregcount=": r"\d{2,3}",
    "--diag-suppress=": r"\d{1,5}(,\d{1,5}){0,63}",
} | dict.fromkeys(("--ftz=", "--fmad=", "--prec-div=", "--prec-sqrt="), "(true|false)")
_OPTION = re.compile("|".join(map("".join, _OPTIONS.items())), re.ASCII)
_MOST_OPTIONS = 64  # and as many folders


@dataclass(frozen=True)
class TensorArg:
    """A contiguous CUDA tensor, passed as a pointer.

    A size in `shape` is a number, None for any, or a name that must have one value across the call; an integer
    argument of that name is then filled in. `writes` marks a tensor that the kernel changes.
    """

    dtype: Any
    shape: Sequence[int | str | None] | None = None
    writes: bool = False
    align: int = 16


@dataclass(frozen=True)
class CustomProblem:
    name: str
    template: str
    params: Mapping[str, Any]
    arguments: Sequence[str]  # one struct code per kernel parameter
    threads: int | Sequence[int]
    shared_bytes: int
    options: Sequence[str] = ()
    include_folders: Sequence[str] = ()
    pdl: bool = False

    @property
    def block(self) -> tuple[int, int, int]:
        sizes = self.threads if isinstance(self.threads, list | tuple) else [self.threads]
        if not 1 <= len(sizes) <= 3 or not all(type(size) is int and size > 0 for size in sizes):
            raise ValueError(f"threads must be one to three positive integers, not {self.threads!r}")
        x, y, z = (*sizes, 1, 1)[:3]
        return x, y, z

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not _IDENTIFIER.fullmatch(self.name):
            raise ValueError(f"name must be a C identifier of up to 64 characters, not {self.name!r}")
        if not isinstance(self.template, str):
            raise TypeError(f"template must be the template's text, not {type(self.template).__name__}")
        if len(self.template) > MAX_TEMPLATE_CHARACTERS or "\0" in self.template:
            raise ValueError(f"template must be text of at most {MAX_TEMPLATE_CHARACTERS} characters")
        for name, value in dict(self.params).items():
            if not isinstance(name, str) or not _IDENTIFIER.fullmatch(name) or name in ("name", "capability"):
                raise ValueError(
                    f"a parameter's name must be an identifier other than name and capability, not {name!r}"
                )
            _check_value(name, value)
        if not all(code in (POINTER, *SCALARS.values()) for code in self.arguments):
            raise ValueError(f"unknown kinds of argument in {self.arguments!r}")
        if math.prod(self.block) > 1024 or self.block[2] > 64:
            raise ValueError(f"threads may be 1024 in all, and 64 in the third dimension, not {self.threads!r}")
        if type(self.shared_bytes) is not int or not 0 <= self.shared_bytes <= 2**20:
            raise ValueError(f"shared_bytes must be an integer from 0 to {2**20}, not {self.shared_bytes!r}")
        if not isinstance(self.pdl, bool):
            raise TypeError(f"pdl must be true or false, not {self.pdl!r}")
        for name, texts in (("options", self.options), ("include_folders", self.include_folders)):
            if not isinstance(texts, list | tuple) or not all(isinstance(text, str) for text in texts):
                raise TypeError(f"{name} must be a list of strings, not {str(texts)[:80]!r}")
            if len(texts) > _MOST_OPTIONS:
                raise ValueError(f"{name} may have {_MOST_OPTIONS} items, not {len(texts)}")
        if wrong := [option for option in self.options if not _OPTION.fullmatch(option)]:
            raise ValueError(f"the option {wrong[0][:80]!r} is not allowed; these are: {', '.join(_OPTIONS)}")


def _check_value(name: str, value: object) -> None:
    """A parameter is a value or a name. It cannot bring code into the source."""
    if isinstance(value, list | tuple):
        for item in value:
            _check_value(name, item)
    elif not isinstance(value, int | float | str):
        raise TypeError(
            f"parameter {name} must be a number, a bool, a string or a list of them, not {type(value).__name__}"
        )
    elif isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"parameter {name} must be finite, not {value}")
    elif isinstance(value, str) and not _WORDS.fullmatch(value):
        raise ValueError(
            f"parameter {name} must be a name of up to 64 letters, digits, underscores and spaces, not {value!r}"
        )


def programs(problem: CustomProblem, target: Target) -> list[Program]:
    if problem.shared_bytes > target.shared_bytes:
        raise UnsupportedError(
            f"shared_bytes is {problem.shared_bytes}, but {target.arch} allows {target.shared_bytes}"
        )
    if absent := [folder for folder in problem.include_folders if not os.path.isdir(folder)]:
        raise ValueError(f"include_folders: {absent[0][:200]!r} is not a folder")
    params = {
        name: list(value) if isinstance(value, tuple) else value for name, value in sorted(dict(problem.params).items())
    }
    label = "-".join(re.sub(r"\W", "_", f"{name}{value}") for name, value in params.items())[:100] or "any"
    pdl = problem.pdl and target.capability >= 90
    return [
        Program(
            problem.name,
            label,
            problem.template,
            params,
            target,
            tuple(problem.arguments),
            math.prod(problem.block),
            problem.shared_bytes,
            pdl,
            inline=True,
            block=problem.block,
            options=(*problem.options, *[WITH_PDL] * pdl),
            include_folders=tuple(problem.include_folders),
        )
    ]

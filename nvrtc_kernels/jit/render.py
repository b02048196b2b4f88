"""Template -> CUDA source.

Jinja's default delimiters collide with CUDA and PTX, so templates use ones that neither contains:
`${ value }`, `#% statement` lines, `${% inline statement %}` and `${# comment #}`.
"""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from ..errors import CompileError
from . import headers
from .program import Program
from .sandbox import literal, render_text
from .structs import Struct
from .target import TmaTarget

_PACKAGE = Path(__file__).resolve().parent.parent
# A wheel holds the templates inside the package; a checkout, beside it.
TEMPLATES = _PACKAGE / "templates" if (_PACKAGE / "templates").is_dir() else _PACKAGE.parent / "templates"


_SYNTAX: dict[str, Any] = {
    "variable_start_string": "${",
    "variable_end_string": "}",
    "block_start_string": "${%",
    "block_end_string": "%}",
    "comment_start_string": "${#",
    "comment_end_string": "#}",
    "line_statement_prefix": "#%",
    "undefined": jinja2.StrictUndefined,
    "finalize": literal,
    "keep_trailing_newline": True,
}


class _OnceLoader(jinja2.FileSystemLoader):
    """Gives every file an include guard, so that each part can include whatever it needs."""

    def get_source(self, environment: jinja2.Environment, template: str) -> tuple[str, str, Callable[[], bool]]:
        source, path, is_current = super().get_source(environment, template)
        return f"#% if is_new({template!r})\n{source}#% endif\n", path, is_current


@cache
def _library(*folders: Path) -> jinja2.Environment:
    return jinja2.Environment(loader=_OnceLoader([*folders, TEMPLATES]), auto_reload=False, **_SYNTAX)


def _library_names(program: Program) -> dict[str, object]:
    included: set[str] = set()

    def is_new(path: str) -> bool:
        new = path not in included
        included.add(path)
        return new

    structs = [inner for each in program.arguments if isinstance(each, Struct) for inner in each.with_inner_structs()]
    return {
        "has": program.target.has,
        "pdl": program.pdl,
        **({"bounded_waits": True} if program.pdl and isinstance(program.target, TmaTarget) else {}),
        "threads": program.threads,
        "shared_bytes": program.shared_bytes,
        "structs": {each.name: each.declaration for each in structs},
        "is_new": is_new,
    }


def render(program: Program, *folders: Path) -> str:
    """The program's whole source. Files in `folders` replace the library's of the same name.

    Besides its parameters, a template sees `name` and `capability`. The library's also see `has` (the target's
    capabilities), `pdl`, `threads`, `shared_bytes`, and in `structs` the declarations of its argument structs.
    """
    names = {"name": program.name, "capability": program.target.capability}
    try:
        if program.inline:
            source = render_text(program.template, {**program.params, **names}, _SYNTAX)
            return source + "".join(f"\n// header {each}" for each in headers.digests(source, program.include_folders))
        template = _library(*folders).get_template(program.template)
        return template.render(program.params, **names, **_library_names(program))
    except Exception as error:  # a user's template can raise anything
        line = f", line {error.lineno}" if isinstance(error, jinja2.TemplateSyntaxError) else ""
        raise CompileError(
            f"cannot render the template of {program.name}{line}: {type(error).__name__}: {error}"
        ) from error

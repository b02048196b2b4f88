"""Users' templates: what they render to, and what is refused."""

import pytest

import nvrtc_kernels as nk
from nvrtc_kernels.jit import sandbox
from nvrtc_kernels.jit.cache import Slot
from nvrtc_kernels.jit.target import gpu_target
from nvrtc_kernels.ops.custom.problem import CustomProblem, programs


def slot(template, **params):
    return Slot(programs(CustomProblem("f", template, params, ["P"], 32, 0), gpu_target("h100"))[0])


@pytest.mark.parametrize(
    ("template", "value", "source"),
    [
        ("${ a|join(',') }", [True, False], "true,false"),
        ("${ 'x=' ~ a } ${ a|string }", True, "x=true true"),
        ("2-${ a }", -1, "2- -1"),
        ('${ a }f "${ a }"', -1.5, '-1.5f "-1.5"'),
        ("\ufeffint x;", 0, "int x;"),
        ("${% for i in a %}${ loop.length - i * 2 ** 2 }${ ',' if not loop.last }${% endfor %}", [0, 1], "2,-2"),
    ],
)
def test_values_are_spelled_as_cpp_reads_them(template, value, source):
    assert slot(template, a=value).source == source


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("#% for i in range(99999)\n#% for j in range(99999)\n#% endfor\n#% endfor\n", "takes longer than the limit"),
        ("#% for i in a\n" * 12 + "#% endfor\n" * 12, "takes longer than the limit"),
        ("${% macro m(n) %}${ m(n - 1) ~ m(n - 1) if n else '' }${% endmacro %}${ m(50) }", "takes longer"),
        ("${ 'x' * 10 ** 10 }", "larger than the limit"),
        ("${ 9 ** (9 ** 9) }", "larger than the limit"),
        (
            "#% set n = namespace(s='x')\n#% for i in a + a\n#% set n.s = n.s ~ n.s\n#% endfor\n",
            "larger than the limit",
        ),
        ("#% for i in range(99999)\n" + "x" * 9999 + "\n#% endfor\n", "larger than the limit"),
        ("${% macro m() %}${ m() }${% endmacro %}${ m() }", "RecursionError"),
        ("#% for i in [1]\n" * 30 + "#% endfor\n" * 30, "too many statically nested blocks"),
        ("${ '%(a)s' % {} }", "KeyError"),
    ],
    ids=range(10),
)
def test_a_template_that_cannot_end_well_is_refused_in_one_line(template, cause, monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_SECONDS", 0.2 if "longer" in cause else 60)
    with pytest.raises(nk.CompileError, match=cause) as caught:
        slot(template, a=list(range(20)))
    assert "\n" not in str(caught.value)

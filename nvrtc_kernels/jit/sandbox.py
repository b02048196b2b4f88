"""Rendering users' templates. A spec can carry one, so it gets no access to Python or files, and it must end."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.sandbox import SandboxedEnvironment
from jinja2.visitor import NodeTransformer

MAX_SECONDS = 2.0  # of the processor's time
MAX_SIZE = 2**24  # of the source, and of any value on the way
_NEGATIVE = "\0"  # comes before a negative number until its neighbour is known. No template holds this character.


def literal(value: object) -> object:
    """A value as C++ spells it."""
    return str(value).lower() if isinstance(value, bool) else value


def _spelled(value: object) -> object:
    return f"{_NEGATIVE}{value}" if isinstance(value, int | float) and str(value).startswith("-") else literal(value)


def _bounded(size: float) -> None:
    if size > MAX_SIZE:
        raise ValueError(f"it makes a value larger than the limit of {MAX_SIZE} characters or items")


class _Guard(NodeTransformer):
    """Sends each loop, and each expression that can grow, through one of the sandbox's checks."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node, *args, **kwargs)
        if isinstance(node, nodes.For):
            node.iter = self._through("timed", node.iter)
        elif isinstance(node, nodes.Concat):
            node.nodes = [self._through("literal", each) for each in node.nodes]
        return self._through("sized", node) if isinstance(node, nodes.Concat | nodes.Add) else node

    @staticmethod
    def _through(check: str, value: nodes.Node) -> nodes.Call:
        return nodes.Call(nodes.EnvironmentAttribute(check), [value], [], None, None, lineno=value.lineno)


class _Sandbox(SandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**"})
    literal = staticmethod(literal)

    def __init__(self, syntax: Mapping[str, Any]) -> None:
        super().__init__(loader=jinja2.DictLoader({}), **{**syntax, "finalize": _spelled})
        self._deadline = time.thread_time() + MAX_SECONDS
        join = self.filters["join"]
        self.filters["join"] = jinja2.pass_eval_context(
            lambda context, items, *args, **options: self.sized(join(context, map(literal, items), *args, **options))
        )
        self.filters["string"] = lambda value: str(literal(value))

    def _check_time(self) -> None:
        if time.thread_time() > self._deadline:
            raise ValueError(f"it takes longer than the limit of {MAX_SECONDS:g} s")

    def timed(self, items: Iterable[object]) -> Iterator[object]:
        for item in items:
            self._check_time()
            yield item

    def sized(self, value: object) -> object:
        _bounded(len(value) if isinstance(value, Sized) else 0)
        return value

    def call(self, context: Any, function: Any, /, *args: Any, **options: Any) -> Any:
        self._check_time()
        return self.sized(super().call(context, function, *args, **options))

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):  # a bit counts as many, since multiplying is not linear
            _bounded(256 * (left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()))
        for items, times in ((left, right), (right, left)):
            if isinstance(items, Sized) and isinstance(times, int):
                _bounded(len(items) * times)
        return super().call_binop(context, operator, left, right)


def render_text(template: str, names: Mapping[str, object], syntax: Mapping[str, Any]) -> str:
    sandbox, parts, size = _Sandbox(syntax), [], 0
    guarded = _Guard().visit(sandbox.parse(template.removeprefix("\ufeff"))).set_environment(sandbox)
    for part in sandbox.from_string(guarded).generate(names):
        _bounded(size := size + len(part))
        parts.append(part)
    return "".join(parts).replace(f"-{_NEGATIVE}", "- ").replace(_NEGATIVE, "")

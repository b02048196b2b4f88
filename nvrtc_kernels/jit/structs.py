"""A kernel's argument struct, declared once: as C++ for its template, and as a struct code for its launch."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from math import prod

TENSOR_MAP = "128s"  # the struct code of a kernel parameter that is a TensorMap
_SCALARS = {"int": "i", "u32": "I", "i64": "q", "float": "f"}


@dataclass(frozen=True)
class Field:
    type: "str | Struct"  # as C++ spells it: any pointer, int, u32, i64 or float
    name: str
    comment: str = ""
    shape: tuple[int, ...] = ()  # of an array

    @property
    def code(self) -> str:
        if isinstance(self.type, Struct):
            one = f"0{self.type.widest}{self.type.code}"
        else:
            one = "P" if self.type.endswith("*") else _SCALARS[self.type]
        return one * prod(self.shape)

    @property
    def declaration(self) -> str:
        type = self.type.name if isinstance(self.type, Struct) else self.type
        sizes = "".join(f"[{size}]" for size in self.shape)
        return f"{type} {self.name}{sizes};" + (f"  // {self.comment}" if self.comment else "")


class Struct:
    """A launch gives one value for each field, in this order, with arrays and inner structs flattened."""

    def __init__(self, name: str, *fields: Field) -> None:
        self.name, self.fields = name, fields

    @cached_property
    def widest(self) -> str:
        """The struct code whose alignment the whole has."""
        return "q" if {"P", "q"} & set("".join(field.code for field in self.fields)) else "i"

    @cached_property
    def code(self) -> str:
        """Python's native alignment pads as C++ does. A count of 0 adds the padding at the end."""
        return "".join(field.code for field in self.fields) + f"0{self.widest}"

    @property
    def declaration(self) -> str:
        body = "".join(f"  {field.declaration}\n" for field in self.fields)
        check = f'static_assert(sizeof({self.name}) == {struct.calcsize(self.code)}, "Python packs it differently");'
        return f"struct {self.name} {{\n{body}}};\n{check}"

    def with_inner_structs(self) -> Iterator["Struct"]:
        yield self
        for field in self.fields:
            if isinstance(field.type, Struct):
                yield from field.type.with_inner_structs()


class PrepackedStruct(Struct):
    """Its `shared` fields come last, and a launch gives them as one value: the bytes that `packer` made of them."""

    def __init__(self, name: str, *fields: Field, shared: tuple[Field, ...]) -> None:
        super().__init__(name, *fields, *shared)
        self.packer = struct.Struct(Struct(name, *shared).code)
        self.code = f"{Struct(name, *fields).code}{self.packer.size}s"

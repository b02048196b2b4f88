"""Python packs an argument struct as the C compiler lays it out."""

import ctypes
import struct

from hypothesis import given
from hypothesis import strategies as st

from nvrtc_kernels.jit.structs import Field, Struct

C_TYPES = {"int": ctypes.c_int32, "u32": ctypes.c_uint32, "i64": ctypes.c_int64, "float": ctypes.c_float}
C_TYPES["const u8*"] = ctypes.c_void_p


def structs_of(types):
    fields = st.lists(st.tuples(types, st.sampled_from([(), (3,), (2, 2)])), min_size=1, max_size=4)
    return fields.map(lambda drawn: Struct("S", *(Field(t, f"f{i}", shape=s) for i, (t, s) in enumerate(drawn))))


def c_type(type, shape=()):
    if shape:
        return c_type(type, shape[1:]) * shape[0]
    if isinstance(type, str):
        return C_TYPES[type]
    fields = [(field.name, c_type(field.type, field.shape)) for field in type.fields]
    return ctypes.Structure.__class__("S", (ctypes.Structure,), {"_fields_": fields})


def flattened(value):
    if isinstance(value, ctypes.Structure):
        value = [getattr(value, name) for name, _ in value._fields_]
    return [leaf for each in value for leaf in flattened(each)] if isinstance(value, list | ctypes.Array) else [value]


scalars = st.sampled_from(list(C_TYPES))


@given(structs_of(scalars | structs_of(scalars)))
def test_every_field_lies_where_c_puts_it(declared):
    size = struct.calcsize(declared.code)
    values = list(range(1, len(struct.unpack(declared.code, bytes(size))) + 1))
    assert size == ctypes.sizeof(c_type(declared))
    assert flattened(c_type(declared).from_buffer_copy(struct.pack(declared.code, *values))) == values

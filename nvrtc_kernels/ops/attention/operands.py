"""The argument structs of the kernels in templates/attention/."""

from ...jit.structs import Field, PrepackedStruct, Struct

_STRIDES = Struct(
    "Strides",
    Field("i64", "outer", "between sequences or pages; all three are in bytes"),
    Field("i64", "token"),
    Field("i64", "head"),
)

# Each call gives the addresses. The `shared` fields are packed once for each kind of call.
OPERANDS = PrepackedStruct(
    "Operands",
    Field("const u8*", "q", "the rows of q, k, v and qv are 16-byte aligned"),
    Field("const u8*", "k"),
    Field("const u8*", "v"),
    Field("const u8*", "qv"),
    Field("const int*", "q_starts", "each pointer from here to `sinks` may be null"),
    Field("const int*", "k_starts"),
    Field("const int*", "q_lengths"),
    Field("const int*", "k_lengths"),
    Field("const int*", "pages"),
    Field("const float*", "descales", "of q, k and v", shape=(3,)),
    Field("const void*", "sinks"),
    Field("const u8*", "chosen", "gather_kv_indices"),
    Field("const int*", "chosen_counts", "dense; may be null"),
    Field("const u8*", "v_scales", "four for each key"),
    Field("u8*", "out"),
    Field("u8*", "lse", "may be null"),
    Field("u8*", "scratch", "the counters and the slots of results.cu.j2, or null"),
    shared=(
        *(Field(_STRIDES, f"{tensor}_strides") for tensor in ("q", "k", "v", "qv", "chosen", "v_scales")),
        *(Field(_STRIDES, f"{tensor}_strides") for tensor in ("out", "lse")),
        Field("i64", "descale_strides", "between sequences and between KV heads, in elements", shape=(3, 2)),
        Field("i64", "pages_stride", "between sequences, in elements"),
        Field("u32", "page_size", "for the kernels that serve many; a key's page is its high product, shifted right"),
        Field("u32", "page_reciprocal"),
        Field("u32", "page_shift"),
        Field("u32", "last_page"),
        Field("int", "batch"),
        Field("int", "most_queries", "that one sequence can have"),
        Field("int", "most_keys"),
        Field("int", "top_k"),
        Field("int", "left", "the window; an unbounded side is 2^30"),
        Field("int", "right"),
        Field("int", "chunk", "attention_chunk, or 0"),
        Field("int", "section_keys", "how many keys of one head fill a section's share of L2"),
        Field("int", "float_sinks", "whether the sinks are fp32 rather than 16-bit"),
        Field("int", "fp8_q"),
        Field("float", "scale"),
        Field("float", "softcap"),
        Field("int", "own_queries", "this launch takes the sequences with this many, both ends included", shape=(2,)),
        Field("i64", "ticket", "or 0 in a decode whose splits the combine kernel joins"),
    ),
)


def page_divisor(page_size: int) -> tuple[int, int, int]:
    """The three fields that divide by a page size. They are exact for keys below 2^30, and for pages of 3 or more."""
    shift = max((page_size - 1).bit_length() - 2, 0)
    return page_size, min(-(-(2 ** (32 + shift)) // page_size), 2**32 - 1), shift


def _view(name: str, pointer: str) -> Struct:
    strides = Field("i64", "token_stride", "both strides are in elements"), Field("i64", "head_stride")
    return Struct(name, Field(pointer, "data"), *strides)


MERGE_OPERANDS = Struct(
    "Operands",
    Field(_view("PartView", "const u16*"), "parts", shape=(2,)),
    Field(_view("OutView", "u16*"), "out"),
    Field(_view("LseView", "const float*"), "lses", shape=(2,)),
    Field("float*", "lse", "dense"),
    Field("i64", "rows", "tokens times heads"),
    Field("int", "heads"),
)

_TOKENS = Struct(
    "Tokens",
    Field("const int*", "starts", "null if every sequence has `per_sequence` tokens"),
    Field("int", "count", "in the whole batch"),
    Field("int", "per_sequence"),
)

APPEND_OPERANDS = Struct(
    "Operands",
    Field(_TOKENS, "queries"),
    Field(_TOKENS, "news"),
    Field("const u8*", "q", "all rows are 16-byte aligned"),
    Field("const u8*", "new_rows", "of k and v, as are the other pairs", shape=(2,)),
    Field("u8*", "caches", shape=(2,)),
    Field(_STRIDES, "q_strides"),
    Field(_STRIDES, "new_strides", shape=(2,)),
    Field(_STRIDES, "cache_strides", shape=(2,)),
    Field("const int*", "lengths", "each pointer from here to `rotated_q` may be null"),
    Field("const int*", "rotary_lengths"),
    Field("const int*", "slots", "cache_batch_idx"),
    Field("const int*", "paddings", "cache_leftpad"),
    Field("const int*", "pages"),
    Field("const void*", "tables", "of cosines and sines", shape=(2,)),
    Field("const float*", "descales", shape=(2,)),
    Field("uint4*", "rotated_q", "dense"),
    Field("int*", "extents", "each sequence's length, and then the starts as cu_seqlens_k has them"),
    Field("i64", "table_strides", "between positions, in elements", shape=(2,)),
    Field("i64", "descale_strides", "between sequences and between KV heads, in elements", shape=(2, 2)),
    Field("i64", "pages_stride", "between slots, in elements"),
    Field("i64", "positions", "in the tables"),
    Field("int", "batch"),
    Field("int", "heads"),
    Field("int", "kv_heads"),
    Field("int", "length", "of every sequence, if `lengths` is null"),
    Field("int", "capacity", "of a slot, in tokens"),
    Field("int", "slot_count"),
    Field("int", "slot_rows", "from one slot's first token to the next one's, where the starts count"),
    Field("int", "page_size"),
    Field("int", "page_count"),
    Field("int", "rotary_dim"),
    Field("int", "interleaved"),
    Field("int", "float_tables"),
    Field("int", "masked", "without a mask, all of a sequence's queries turn like its first"),
)

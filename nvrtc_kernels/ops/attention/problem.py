"""What a model and its cache fix about one attention layer. Masks, sinks and lengths are run-time arguments."""

from dataclasses import dataclass

from ...errors import UnsupportedError
from ...quant.formats import check_dtype, check_flag

MAX_HEADS = 4096
MAX_HEAD_DIM = 512
MAX_LENGTH = 2**29  # of one sequence's keys, and of its queries times the heads that share a KV head
SCALE_COLUMNS = 128
# All multiples of one of these share their kernels. Engines choose such pages, or pages of 1.
PAGE_CLASSES = (64, 16)


def _check_integer(name: str, value: int, low: int, high: int, multiple: int = 1) -> None:
    if type(value) is not int:
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if not low <= value <= high or value % multiple:
        kind = f"a multiple of {multiple} " if multiple > 1 else ""
        raise ValueError(f"{name} must be {kind}from {low} to {high}, not {value}")


@dataclass(frozen=True)
class AttentionProblem:
    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    dtype: str = "bf16"  # of the arithmetic and the output
    fp8_kv: bool = False
    page_size: int = 0  # 0 without a page table
    softcap: bool = False
    absorbed: bool = False  # the call has qv
    ver: int = 4
    fp8_q: bool = False  # the kernels read the queries as FP8
    sparse: bool = False  # the call has gather_kv_indices
    scaled_v: bool = False  # V alone is FP8, and each key has a scale for every SCALE_COLUMNS columns

    def __post_init__(self) -> None:
        for name in ("fp8_kv", "softcap", "absorbed", "fp8_q", "sparse", "scaled_v"):
            check_flag(name, getattr(self, name))
        _check_integer("heads", self.heads, 1, MAX_HEADS)
        _check_integer("kv_heads", self.kv_heads, 1, MAX_HEADS)
        if self.heads % self.kv_heads:
            raise ValueError(f"the {self.heads} query heads are not a multiple of the {self.kv_heads} KV heads")
        step, note = (16, " of an FP8 cache") if self.fp8_kv else (8, "")
        _check_integer(f"head_dim{note}", self.head_dim, step, MAX_HEAD_DIM, step)
        _check_integer(f"V's head_dim{note}", self.value_dim, step, MAX_HEAD_DIM, step)
        _check_integer("page_size", self.page_size, 0, MAX_LENGTH)
        _check_integer("ver", self.ver, 3, 4)
        check_dtype(self.dtype)
        if self.fp8_q and (self.absorbed or not self.fp8_kv):
            raise ValueError("fp8_q needs an FP8 cache, and does not go with the absorbed form")
        if self.sparse and not self.absorbed:
            raise UnsupportedError("gather_kv_indices needs the absorbed form, which has qv")
        if self.scaled_v and (self.fp8_kv or not self.sparse or (self.value_dim, self.dtype) != (512, "bf16")):
            raise UnsupportedError("a v_descale for each key needs gather_kv_indices, bf16 k, and FP8 v of 512 columns")

    @property
    def heads_per_kv(self) -> int:
        """Query heads per KV head: the ratio of grouped-query attention."""
        return self.heads // self.kv_heads

    def token_rows(self, tile_rows: int) -> int:
        """The rows of a token. In sparse attention it has its own keys, and so its own tiles."""
        return -(-self.heads_per_kv // tile_rows) * tile_rows if self.sparse else self.heads_per_kv

    @property
    def is_wide(self) -> bool:
        """Whether a head has more columns than one warp's or warpgroup's registers hold."""
        return self.absorbed or max(self.head_dim, self.value_dim) > 256

    @property
    def page_class(self) -> int:
        """The page size that stands for all those with the same kernels."""
        return next((size for size in PAGE_CLASSES if self.page_size and self.page_size % size == 0), self.page_size)

    @property
    def element_bytes(self) -> int:
        return 1 if self.fp8_kv else 2

    @property
    def key_bytes(self) -> int:
        """K and V of one token and head."""
        return (self.head_dim + self.value_dim) * self.element_bytes


@dataclass(frozen=True)
class MergeProblem:
    value_dim: int
    dtype: str = "bf16"

    def __post_init__(self) -> None:
        _check_integer("head_dim", self.value_dim, 8, MAX_HEAD_DIM, 8)
        check_dtype(self.dtype)

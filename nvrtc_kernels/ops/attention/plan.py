"""Problem and target -> the layer's kernels. Pure, so prewarm and serving cannot disagree."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from ...errors import UnsupportedError
from ...jit.gate import Gate
from ...jit.program import Program
from ...jit.target import Target
from ...quant.formats import ceil_div
from ..hardware import require_arithmetic
from .operands import APPEND_OPERANDS, MERGE_OPERANDS
from .problem import AttentionProblem, MergeProblem
from .rule import decode_candidates, prefill_candidates
from .tilings import Latent, Mma, Tcgen05, Tiling

# The bands of calls, each of which has one kernel.
DECODE = {rows: f"decode of {rows} rows" for rows in (16, 32)}
PREFILL, UNMASKED, SPLIT = "prefill", "unmasked prefill", "split prefill"
_MERGE_THREADS, _APPEND_THREADS = 256, 128


@dataclass(frozen=True)
class Plan:
    decode: tuple[Mma, ...]  # by rising rows; they split the keys
    prefill: Tiling  # takes each tile whole
    unmasked_prefill: Tiling
    split_prefill: Tiling  # splits the keys of long tiles, where the lengths on the device call for it
    gated_prefill: Tcgen05 | None  # takes the place of prefill where GATE is open

    @cached_property
    def by_band(self) -> dict[str, Tiling]:
        prefill = {PREFILL: self.prefill, UNMASKED: self.unmasked_prefill, SPLIT: self.split_prefill}
        return {**{DECODE[tiling.rows]: tiling for tiling in self.decode}, **prefill}

    def tilings(self) -> list[Tiling]:
        return [tiling for tiling in dict.fromkeys([*self.by_band.values(), self.gated_prefill]) if tiling]


@lru_cache(maxsize=1024)
def plan(problem: AttentionProblem, target: Target) -> Plan:
    require_arithmetic(problem.dtype, target)
    if problem.sparse and not target.has.cp_async:
        raise UnsupportedError(f"gather_kv_indices needs sm_80 or later, not {target.arch}")
    prefill, unmasked = (prefill_candidates(problem, target, masked)[0] for masked in (True, False))
    tallest = 16 if isinstance(prefill, Latent) else max(prefill.rows - 1, 16)
    heights = [rows for rows in DECODE if problem.heads_per_kv <= rows <= tallest][: 1 if problem.sparse else None]
    decode = tuple(decode_candidates(problem, target, rows)[0] for rows in heights)
    return Plan(decode, prefill, unmasked, replace(prefill, split=True), _tcgen05(problem, target))


def band_of(
    problem: AttentionProblem,
    target: Target,
    batch: int,
    queries: int,
    longest: int,
    keys: int,
    may_split: bool,
    masked: bool,
    is_ragged: bool = False,
) -> str:
    """For `queries` tokens in all, the `longest` sequence's count of them, and the most keys that one may have.

    In a ragged batch, only the device knows whether one sequence has most of the work.
    """
    kernels, longest = plan(problem, target), 1 if problem.sparse else longest
    prefill = kernels.prefill if masked else kernels.unmasked_prefill
    if may_split:
        for tiling in kernels.decode:
            if longest * problem.heads_per_kv <= tiling.rows:
                return DECODE[tiling.rows]
        tiles = problem.kv_heads * max(batch, ceil_div(queries * problem.token_rows(prefill.rows), prefill.rows))
        few_tiles = tiles < 6 * target.sms * prefill.ctas_per_sm and keys >= 8 * longest
        if keys > 4 * kernels.prefill.keys and (few_tiles or (is_ragged and not problem.sparse)):
            return SPLIT
    return PREFILL if masked else UNMASKED


def band_of_decodes(problem: AttentionProblem, target: Target) -> str | None:
    """In a batch that may mix decodes with prefills, this band's kernel takes the sequences that fit its tile."""
    kernels = plan(problem, target)
    return DECODE[kernels.decode[-1].rows] if kernels.decode and not problem.sparse else None


def choose_tiling(
    problem: AttentionProblem,
    target: Target,
    band: str,
    tuned: Mapping[str, Tiling],
    is_admitted: Callable[[], bool] = lambda: False,
) -> Tiling:
    """`is_admitted` is asked only about a call that the gated kernel would serve."""
    kernels = plan(problem, target)
    if kernels.gated_prefill and band in (PREFILL, UNMASKED) and is_admitted():
        return kernels.gated_prefill
    return tuned.get(band) or kernels.by_band[band]


def _tcgen05(problem: AttentionProblem, target: Target) -> Tcgen05 | None:
    if not GATE.applies(target) or problem.ver != 4 or problem.absorbed:
        return None
    if problem.head_dim not in (64, 128, 192) or problem.value_dim not in (64, 128):
        return None
    # On SM100, exp2 for every score would take as long as the MMAs do. SM103 has twice its rate.
    options = (Tcgen05(keys, soft_exp=4 if target.arch == "sm_100a" else 0) for keys in (128, 96))
    return next((tiling for tiling in options if tiling.fits(problem, target)), None)


def _gated_sample(target: Target) -> list[Program]:
    layers = AttentionProblem(16, 16, 192, 128), AttentionProblem(8, 2, 64, 64, "fp16", page_size=16, softcap=True)
    return [tiling.variant(layer, target).program for layer in layers if (tiling := _tcgen05(layer, target))]


GATE = Gate("attention", ("sm_100a", "sm_103a"), _gated_sample)


def programs(problem: AttentionProblem, target: Target) -> list[Program]:
    return [each for tiling in plan(problem, target).tilings() for each in tiling.variant(problem, target).programs]


def append_program(problem: AttentionProblem, target: Target) -> Program:
    """Layers with the same head dims and dtypes share it."""
    params = {name: getattr(problem, name) for name in ("head_dim", "value_dim", "dtype", "fp8_kv")}
    label = f"{problem.dtype}{'-fp8' * problem.fp8_kv}-d{problem.head_dim}x{problem.value_dim}"
    template, arguments = "attention/append.cu.j2", (APPEND_OPERANDS,)
    return Program("attention_append", label, template, params, target, arguments, _APPEND_THREADS, 0, target.has.pdl)


def programs_with_append(problem: AttentionProblem, target: Target) -> list[Program]:
    """All that a spec's line stands for. Older specs do not say whether the queries of an FP8 cache were FP8 too."""
    twins = [replace(problem, fp8_q=True)] if problem.fp8_kv and not problem.absorbed and target.has.wgmma else []
    layers = dict.fromkeys([problem, *twins])
    return [*(program for layer in layers for program in programs(layer, target)), append_program(problem, target)]


def merge_programs(problem: MergeProblem, target: Target) -> list[Program]:
    require_arithmetic(problem.dtype, target)
    params = {"value_dim": problem.value_dim, "dtype": problem.dtype}
    label, arguments = f"{problem.dtype}-d{problem.value_dim}", (MERGE_OPERANDS,)
    return [Program("merge_state", label, "attention/merge.cu.j2", params, target, arguments, _MERGE_THREADS)]

"""What a tuning table may choose for an attention layer."""

from dataclasses import replace

from ...jit.program import Program
from ...jit.target import Target
from ..tuning import Space
from .plan import DECODE, SPLIT, UNMASKED, plan, programs
from .problem import AttentionProblem
from .rule import decode_candidates, prefill_candidates
from .tilings import Tiling


class AttentionSpace(Space[AttentionProblem, Tiling]):
    """Under one mask, calls that may not split their keys all fall in one band, so a row keeps its bits."""

    op = "attention"

    @classmethod
    def of(cls, problem: AttentionProblem, target: Target) -> list["AttentionSpace"]:
        return [] if problem.sparse else [cls(replace(problem, page_size=problem.page_class), target)]

    @property
    def label(self) -> str:
        layer = self.problem
        words = [f"attention {layer.dtype}-h{layer.heads}x{layer.kv_heads}-d{layer.head_dim}x{layer.value_dim}"]
        words += [f"pages of {layer.page_size}"] * bool(layer.page_size) + ["FP8"] * layer.fp8_kv
        return ", ".join(
            words + ["FP8 queries"] * layer.fp8_q + ["softcap"] * layer.softcap + ["ver=3"] * (layer.ver == 3)
        )

    def bands(self) -> list[str]:
        return list(plan(self.problem, self.target).by_band)

    def candidates(self, band: str) -> list[Tiling]:
        for rows, name in DECODE.items():
            if name == band:
                return [*decode_candidates(self.problem, self.target, rows)]
        options = prefill_candidates(self.problem, self.target, band != UNMASKED)
        return [replace(tiling, split=band == SPLIT) for tiling in options]

    def programs(self, choice: Tiling) -> list[Program]:
        return choice.variant(self.problem, self.target).programs

    def rule_programs(self) -> list[Program]:
        return programs(self.problem, self.target)

"""Launches a router's kernels on CUDA tensors that are already checked."""

import torch
from torch import Tensor

from ...jit.launch import Kernel
from ...jit.streams import current_stream
from ...quant.formats import ceil_div
from ..arguments import address_of, dense
from ..gemm.runner import GemmRunner, bias_addresses
from ..rowwise.runner import usable_rows
from .plan import TOKENS_PER_CTA, RouterProblem, logits_program, programs, tile_for, top_k_program
from .selection import Selection


class Runner(GemmRunner[RouterProblem, tuple[Kernel, int]]):
    op = "router"

    def load_all(self) -> None:
        for program in programs(self.problem, self.target):
            self._load_program(program)

    def _resolve(self, tokens: int) -> tuple[Kernel, int]:
        tile = tile_for(self.problem, self.target, tokens)
        kernel = self._load_program(logits_program(self.problem, self.target, tile))
        return self._remember(tokens, (kernel, tile.grid(self.problem, self.target, tokens)))

    def logits(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        logits = x.new_empty((*x.shape[:-1], self.problem.experts), dtype=torch.float32)
        if m := x.numel() // self.problem.hidden:
            kernel, grid = self._by_size.get(m) or self._resolve(m)
            (x, stride), weight, bias = usable_rows(x), dense(weight), bias if bias is None else bias.contiguous()
            biases = (0, 0) if bias is None else bias_addresses(bias)
            operands = x.data_ptr(), weight.data_ptr(), *biases, logits.data_ptr(), stride // 8, m
            kernel.launch(grid, current_stream(self.device), operands)
        return logits

    def top_k(
        self, logits: Tensor, how: Selection, bias: Tensor | None, padding: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        shape = *logits.shape[:-1], how.top_k
        ids, weights = logits.new_empty(shape, dtype=torch.int32), logits.new_empty(shape, dtype=torch.float32)
        if m := logits.numel() // self.problem.experts:
            kernel, _ = self._by_size.get(None) or self._remember(
                None, (self._load_program(top_k_program(self.problem, self.target)), 0)
            )
            inputs = [each if each is None else each.contiguous() for each in (logits, bias, padding)]
            floats = (each is not None and each.dtype is torch.float32 for each in (logits, bias))
            options = how.top_k, how.scoring == "sigmoid", how.groups, how.top_groups, bool(how.renormalize), how.scale
            operands = *map(address_of, (*inputs, ids, weights)), m, *floats, *options
            kernel.launch(ceil_div(m, TOKENS_PER_CTA), current_stream(self.device), operands)
        return ids, weights

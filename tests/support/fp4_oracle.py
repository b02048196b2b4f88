"""Four-bit operands in FlashInfer's layout, and W4A4 arithmetic in fp64. Shares no code with the library."""

from dataclasses import dataclass

import torch

from tests.support.oracle import E2M1, E4M3, Weight

NAN = 0x7F


def offsets(rows, columns, device):
    """Where the 128 x 4 layout keeps each scale."""
    r, c = torch.arange(rows, device=device)[:, None], torch.arange(columns, device=device)
    return (r // 128 * -(-columns // 4) + c // 4) * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4


def swizzled(scales, padding):
    rows, columns = scales.shape
    result = scales.new_full((rows + -rows % 128, columns + -columns % 4), padding)
    result.view(-1)[offsets(rows, columns, scales.device)] = scales
    return result


@dataclass
class Operand:
    codes: torch.Tensor
    scales: torch.Tensor  # uint8, row-major

    def __getitem__(self, rows):
        return Operand(self.codes[rows], self.scales[rows])

    def exact(self):
        return Weight("nvfp4", self.codes, self.scales).exact()


def random_operand(rows, k, device="cpu", scales=(0, NAN)):
    """Every code and every scale can occur."""
    codes = torch.randint(0, 256, (rows, k // 2), dtype=torch.uint8, device=device)
    return Operand(codes, torch.randint(*scales, (rows, k // 16), dtype=torch.uint8, device=device))


def random_alpha(k, count=1, device="cpu"):
    """Brings the products of random operands near 1."""
    return (torch.rand(count, device=device) + 0.5) / (1e5 * k**0.5)


def arguments(a, b):
    """mm_fp4's first four, with NaN in all the padding."""
    return a.codes, b.codes.T, swizzled(a.scales, NAN), swizzled(b.scales, NAN).T


def product(a, b, alpha):
    inputs = a.exact() * alpha.double().reshape(-1, 1)
    return torch.cat([inputs @ b[first : first + 16384].exact().T for first in range(0, len(b.codes), 16384)], 1)


def nearest(sizes, table):
    """The index of the closest entry of a rising table, and of the even one on a tie."""
    table = table.to(sizes.device)
    above = torch.searchsorted(table, sizes.contiguous()).clamp(1, len(table) - 1)
    lean = 2 * sizes - table[above] - table[above - 1]
    return torch.where((lean > 0) | (lean == 0) & (above % 2 == 0), above, above - 1)


def quantized(x, gain):
    """s = e4m3(G * amax / 6) and q = e2m1(x * G / s), or 0 where s is 0. Only x * G is rounded to fp32."""
    blocks = (x.float() * gain).double().reshape(-1, x.shape[-1] // 16, 16)
    scales = nearest(blocks.abs().amax(2) / 6, E4M3[:NAN])
    codes = nearest(blocks.abs() / E4M3.to(x.device)[scales.clamp(min=1), None], E2M1[:8]) + 8 * blocks.signbit()
    codes = (codes * (scales > 0)[..., None]).flatten(1)
    return Operand((codes[:, 0::2] + 16 * codes[:, 1::2]).to(torch.uint8), scales.to(torch.uint8))


def edge_rows(dtype):
    """[rows, 16] for a global scale of 1: ties of both formats, saturation, zeros and underflow."""
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0, 6.0], dtype=torch.float64)
    both = torch.cat([ties, -ties])
    rows = [both * E4M3[:NAN, None], both * (E4M3[:126, None] + E4M3[1:NAN, None]) / 2]
    rows += [both * torch.tensor([0.0, -0.0, 2.0**-11, 2.0**-10, 464, 480, 10000, torch.inf])[:, None]]
    return torch.cat(rows).to(dtype)


def captured(call):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call()
    return graph, result

"""Random checkpoints and their exact values, from the formats' definitions. Shares no code with the library."""

import math
import re
from dataclasses import dataclass

import torch

import nvrtc_kernels as nk
from nvrtc_kernels.quant import formats as registry

FORMATS = list(registry.FORMATS)  # only the names: a format that this file cannot make and evaluate fails every test
FP8_FORMATS = [name for name in FORMATS if not name.startswith(("int8", "mxfp8"))]  # that take FP8 activations
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
FP32_LOSS = 2**-19  # what a tensor core's sum may lose, relative to the sum of its terms' sizes


def minifloat(byte, exponent_bits, mantissa_bits):
    exponent, mantissa = byte >> mantissa_bits & 2**exponent_bits - 1, byte & 2**mantissa_bits - 1
    bias = 2 ** (exponent_bits - 1) - 1
    size = math.ldexp(mantissa + (2**mantissa_bits if exponent else 0), max(exponent, 1) - bias - mantissa_bits)
    return -size if byte >> exponent_bits + mantissa_bits else size


E2M1 = torch.tensor([minifloat(code, 2, 1) for code in range(16)], dtype=torch.float64)
E4M3 = torch.tensor([minifloat(code, 4, 3) for code in range(256)], dtype=torch.float64)


def integer_parts(format):
    """(bits, the group or 0 for a row, whether it has zero points, whether its scales are fp32), or None."""
    found = re.fullmatch(r"int(4|8)_(?:g(\d+)|row)(_zp)?(_f32)?", format)
    return found and (int(found[1]), int(found[2] or 0), bool(found[3]), bool(found[4]))


def block_of(format):
    """The rows and columns that share a scale in block FP8, or None."""
    found = re.fullmatch(r"fp8_block(?:_(\d+)x(\d+))?", format)
    return found and (int(found[1] or 128), int(found[2] or 128))


def nearest_e4m3(values):
    """To nearest even, saturating."""
    step = torch.exp2((values.abs().frexp().exponent - 4).clamp(min=-9).double())
    return ((values / step).round() * step).clamp(-448, 448)


def fp8_activations(x, per_stage=False, input_scale=None):
    """In float64: what x is after vLLM's quantisation, which works in fp32."""
    k = x.shape[-1]
    groups = torch.nn.functional.pad(x.float(), (0, -k % 128)).unflatten(-1, (-1, 128 if per_stage else k + -k % 128))
    amax, top = groups.abs().amax(-1, keepdim=True), torch.tensor(448.0, device=x.device)
    scales = amax.clamp(min=1e-10) / top if per_stage else (amax / top).clamp(min=1 / (448 * 512))
    if input_scale is not None:
        scales = torch.full_like(scales, input_scale)
    return (nearest_e4m3((groups / scales).double()) * scales).flatten(-2)[..., :k]


def rounds_weights(format):
    """Whether the kernels for many rows round each weight to 16 bits. They do if integers have scales by group."""
    return bool((parts := integer_parts(format)) and parts[1])


def k_multiple(format):
    return (parts[1] or 16) if (parts := integer_parts(format)) else 32 if "mx" in format else 16


def k_for(format, k):
    """The first K from `k` on that the format allows."""
    return k + -k % k_multiple(format)


def pack(tensors, format, **options):
    """A zero point comes fourth."""
    return nk.pack_weight(*tensors[:3], format, zero_point=tensors[3] if tensors[3:] else None, **options)


@dataclass
class Weight:
    format: str
    weight: torch.Tensor
    weight_scale: torch.Tensor
    global_scale: torch.Tensor | None = None
    zero_point: torch.Tensor | None = None

    @property
    def tensors(self):
        zero_point = () if self.zero_point is None else (self.zero_point,)
        return self.weight, self.weight_scale, self.global_scale, *zero_point

    def pack(self, dtype=torch.bfloat16, **options):
        return pack(self.tensors, self.format, dtype=dtype, **options)

    def exact_for_fp8(self):
        """The weights that meet FP8 activations. Where a scale spans less than two MMAs, it is rounded into them."""
        exact, scale = self.exact(), self.weight_scale
        factor = 1 if self.global_scale is None else self.global_scale.double().reshape(-1, 1)
        if self.format == "nvfp4":
            unit = 8 * factor
        elif self.format == "mxfp4":
            live = (exact != 0).unflatten(1, (-1, 32)).any(2)
            unit = torch.exp2((scale * live).amax(1, keepdim=True).double() - 127 - 6) * factor
        elif self.format.startswith("int4_g32"):
            # The row's largest scale is brought to 8 or more, and fp32 ones to half of that. Products are in fp16.
            top = scale.double().abs().amax(1, keepdim=True).frexp().exponent - 1
            step = torch.exp2(top.double() - (2 if "f32" in self.format else 3))
            scales = scale.double().repeat_interleave(32, 1)
            codes = (exact / factor / scales).round().nan_to_num()
            products = (codes * (scales / step / 256).half()).half().double() * 256
            return nearest_e4m3(products * (1 - 2**-20)) * step * factor  # ties go towards zero
        else:
            return exact
        return nearest_e4m3((exact / unit).float().double()) * unit

    def linear_fp8(self, x, bias=None, input_scale=None):
        y = fp8_activations(x, bool(block_of(self.format)), input_scale) @ self.exact_for_fp8().T
        return y if bias is None else y + bias.double()

    def exact(self):
        stored, device = self.weight.view(torch.uint8).long(), self.weight.device
        if "4" in self.format[:5]:
            stored = torch.stack([stored % 16, stored // 16], 2).flatten(1)
        values = (E2M1 if "fp4" in self.format else E4M3).to(device)[stored]
        n, k = values.shape
        scale = self.weight_scale
        if parts := integer_parts(self.format):
            zero = 2 ** (parts[0] - 1) if self.zero_point is None else self.zero_point.long()[..., None]
            values = ((stored.view(n, scale.shape[1], -1) - zero) * scale.double()[..., None]).view(n, k)
        elif self.format == "nvfp4":
            values *= E4M3.to(device)[scale.view(torch.uint8).long()].repeat_interleave(16, 1)
        elif self.format == "fp8":
            values *= scale.reshape(-1, 1)
        elif block := block_of(self.format):
            values *= scale.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[:n, :k]
        else:
            assert self.format in ("mxfp4", "mxfp8")
            values *= torch.exp2(scale.double() - 127).repeat_interleave(32, 1)
        return values if self.global_scale is None else values * self.global_scale.reshape(-1, 1)

    def linear(self, x, bias=None):
        y = x.double() @ self.exact().T
        return y if bias is None else y + bias.double()

    def check(self, y, x, bias=None, *, batch_invariant=False):
        """`y` is the exact result, rounded once. Above 32 rows, the weights may have been rounded once too."""
        exact, eps = self.linear(x, bias), torch.finfo(y.dtype).eps
        if batch_invariant or x.numel() <= 32 * x.shape[-1] or not rounds_weights(self.format):
            return assert_rounded(y, exact)
        assert y.shape == exact.shape
        error, spread = (y.double() - exact).abs(), (x.double().square() @ self.exact().square().T).sqrt()
        allowed = eps * (0.51 * exact.abs() + 1.6 * spread)  # seven standard deviations of the weights' rounding
        assert (error <= allowed).all(), f"largest error {(error / allowed).max()} times what rounding explains"
        if y.numel() >= 4096:
            assert error.norm() < 0.32 * eps * exact.norm()  # 2.5e-3 in bf16


def random_weight(n, k, format, device="cpu"):
    """Every code and every NVFP4 scale byte can occur. Outputs are near 1 for Gaussian inputs."""

    def integers(low, high, *shape):
        return torch.randint(low, high, shape, dtype=torch.uint8, device=device)

    def floats(*shape):
        return (torch.rand(shape, device=device) + 0.5) / (100 * k**0.5)

    if parts := integer_parts(format):
        bits, group, has_zero_point, fp32 = parts
        groups = k // (group or k)
        scales = floats(n, groups) * 2 ** (8 - bits) * (2.0 * integers(0, 2, n, groups) - 1)
        zero_point = integers(0, 2**bits, n, groups) if has_zero_point else None
        return Weight(format, integers(0, 256, n, k * bits // 8), scales if fp32 else scales.half(), None, zero_point)
    if "fp4" in format:
        codes = integers(0, 256, n, k // 2)
    else:
        codes = (integers(0, 127, n, k) + 128 * integers(0, 2, n, k)).view(torch.float8_e4m3fn)
    if format == "nvfp4":
        return Weight(format, codes, integers(0, 127, n, k // 16).view(torch.float8_e4m3fn), floats(n))
    if format == "fp8":
        return Weight(format, codes, floats(n))
    if block := block_of(format):
        return Weight(format, codes, floats(-(-n // block[0]), -(-k // block[1])))
    top = 124 if format == "mxfp4" else 119
    return Weight(format, codes, integers(top - 6, top, n, k // 32) + integers(0, 3, n, 1))


@dataclass
class Experts:
    """A layer of experts, as one Weight for each and for each of its two GEMMs."""

    ups: list[Weight]
    downs: list[Weight]
    activation: str
    limit: float | None = None
    up_bias: torch.Tensor | None = None
    down_bias: torch.Tensor | None = None

    @property
    def options(self):
        return {name: getattr(self, name) for name in ("activation", "limit", "up_bias", "down_bias")}

    def activate(self, sums):
        if self.activation == "relu2":
            return sums.clamp(min=0) ** 2
        return self._gate(*sums.chunk(2, 1))

    def _gate(self, gate, other):
        if self.limit:
            gate, other = torch.where(gate > self.limit, self.limit, gate), other.clip(-self.limit, self.limit)
        if self.activation == "geglu":
            return gate / 2 * (1 + torch.tanh((2 / torch.pi) ** 0.5 * (gate + 0.044715 * gate**3))) * other
        if self.activation == "swiglu_oai":
            return gate / (1 + torch.exp(-1.702 * gate)) * (other + 1)
        return gate / (1 + torch.exp(-gate)) * other

    def _biases(self, expert):
        return (0 if bias is None else bias[expert].double() for bias in (self.up_bias, self.down_bias))

    def pack(self, dtype=torch.bfloat16, experts=None, **options):
        """More `experts` than it has repeat them, so that expert i is number i % len(self.ups)."""
        stacks = ([each[i % len(each)] for i in range(experts or len(each))] for each in (self.ups, self.downs))
        return tuple(pack(stacked(each), each[0].format, dtype=dtype, **options) for each in stacks)

    def check_fp8(self, y, x, ids, weights, input_scale=None):
        """An activation near a tie may round to either E4M3 neighbour, so this bounds each token's whole error."""
        exact = torch.zeros(x.shape, dtype=torch.float64, device=x.device)
        for expert in set(ids.flatten().tolist()) & set(range(len(self.ups))):
            routes = (ids == expert).nonzero(as_tuple=True)
            up_bias, down_bias = self._biases(expert)
            h = self.activate(self.ups[expert].linear_fp8(x[routes[0]], None, input_scale) + up_bias)
            outputs = self.downs[expert].linear_fp8(h.to(x.dtype), None, input_scale) + down_bias
            exact.index_add_(0, routes[0], outputs * weights[routes][:, None])
        errors = (y.double() - exact).norm(dim=1) / exact.norm(dim=1).clamp(min=1e-30)
        # 16-bit activations would differ from this by 4e-2.
        assert errors.median() < 1.2e-2 and errors.max() < 8e-2, f"errors of {errors.median()} to {errors.max()}"

    def terms(self, x, ids, weights, rounded_weights=False):
        """[tokens, top_k, H]: each route's weighted output with only its activation rounded; and its uncertainty."""
        terms, doubts = torch.zeros(2, *ids.shape, x.shape[-1], dtype=torch.float64, device=x.device)
        for expert in set(ids.flatten().tolist()) & set(range(len(self.ups))):
            routes = (ids == expert).nonzero(as_tuple=True)
            inputs, up, down = x[routes[0]].double(), self.ups[expert].exact().T, self.downs[expert].exact().T
            up_bias, down_bias = self._biases(expert)
            sums, lost = inputs @ up + up_bias, FP32_LOSS * (inputs.abs() @ up.abs() + abs(up_bias))
            h = self.activate(sums)
            if self.activation == "relu2":
                h_lost = 2 * (sums + lost).clamp(min=0) * lost
            else:  # no gate is steeper than this
                (gate, other), (gate_lost, other_lost) = sums.chunk(2, 1), lost.chunk(2, 1)
                slope, shift = {"geglu": (1.13, 0), "swiglu_oai": (1.1, 1)}.get(self.activation, (1.1, 0))
                h_lost = slope * gate_lost * (other.abs() + shift) + gate.abs() * other_lost
            # An activation this near to a tie may round either way.
            low, h, high = ((h + sign * h_lost).to(x.dtype).double() for sign in (-1, 0, 1))
            terms[routes] = (h @ down + down_bias) * weights[routes][:, None]
            doubt = (high - low + FP32_LOSS * h.abs()) @ down.abs()
            if rounded_weights:
                doubt += 5 * torch.finfo(x.dtype).eps * (h.square() @ down.square()).sqrt()
            doubts[routes] = doubt * weights[routes][:, None].abs()
        return terms, doubts

    def check(self, y, x, ids, weights, *, batch_invariant=False):
        """Every output is within what rounding explains: that of its routes' outputs, and that of their sum.

        With more than 12 routes for each expert, the weights may have been rounded too.
        """
        wide = not batch_invariant and ids.numel() > 12 * len(self.ups)
        rounded_weights = wide and any(rounds_weights(each[0].format) for each in (self.ups, self.downs))
        terms, doubts = self.terms(x, ids, weights, rounded_weights)
        exact, limits = terms.sum(1), torch.finfo(x.dtype)
        assert y.shape == exact.shape and y.dtype == x.dtype
        rounding = 0.51 * limits.eps * ((terms.abs() + 2 * limits.tiny).sum(1) + exact.abs())
        error, allowed = (y.double() - exact).abs(), rounding + 1.02 * doubts.sum(1)
        assert (error <= allowed).all(), f"largest error {(error / allowed).max()} times what rounding explains"
        assert error.norm() <= (0.75 if rounded_weights else 0.5) * limits.eps * exact.norm()


def stacked(weights):
    return [None if each[0] is None else torch.stack(each) for each in zip(*(w.tensors for w in weights), strict=True)]


def random_experts(experts, hidden, width, formats, activation, device="cpu", *, limit=None, biases=(None, None)):
    """`formats` is one for both GEMMs, or a pair. `biases` are the dtypes of those that it has."""
    up, down = (formats, formats) if isinstance(formats, str) else formats
    rows = width if activation == "relu2" else 2 * width
    ups = [random_weight(rows, hidden, up, device) for _ in range(experts)]
    downs = [random_weight(hidden, width, down, device) for _ in range(experts)]
    biases = (
        dtype and torch.randn(experts, size, dtype=dtype, device=device)
        for dtype, size in zip(biases, (rows, hidden), strict=True)
    )
    return Experts(ups, downs, activation, limit, *biases)


def random_routes(tokens, top_k, experts, device="cpu", *, absent=0.0):
    """Low ids are much more popular than high ones. A token may name an expert twice. `absent` of the ids are -1."""
    ids = (torch.rand(tokens, top_k, device=device) ** 2 * experts).long()
    ids[torch.rand(tokens, top_k, device=device) < absent] = -1
    return ids, torch.rand(tokens, top_k, device=device) + 0.25


def assert_rounded(y, exact):
    """`y` is `exact` rounded once, give or take what fp32 sums lose."""
    assert y.shape == exact.shape
    error, rounding = (y.double() - exact).abs(), (exact.to(y.dtype).double() - exact).abs()
    # Tensor cores truncate their sums, which shrinks a result by up to 2^-24 for each of a few thousand steps.
    slack = 3e-4 * torch.maximum(exact.square().mean().sqrt(), exact.abs())
    assert (error <= rounding + slack).all(), f"largest error {error.max()} against outputs of {exact.abs().mean()}"
    if y.numel() >= 256:
        assert error.norm() <= 1.1 * rounding.norm()


def assert_fp8_sums(y, exact):
    """`y` is `exact` rounded once, give or take the bits that FP8 MMAs drop. 16-bit activations would be 2.6e-2 off."""
    assert y.shape == exact.shape
    error, eps = (y.double() - exact).abs(), torch.finfo(y.dtype).eps
    # Up to 64 MMAs each cut a running sum to 14 bits, and that sum may be several times a typical result.
    allowed = (0.51 * eps + 4e-3) * exact.abs() + 2e-2 * exact.square().mean().sqrt()
    assert (error <= allowed).all(), f"largest error {(error / allowed).max()} times what rounding explains"
    if y.numel() >= 256:
        assert error.norm() <= (0.2 * eps + 1e-3) * exact.norm()


def poisoned(*shape, dtype, device):
    return torch.full(shape, float("nan"), dtype=dtype, device=device)

import pytest
import torch

import nvrtc_kernels as nk
from tests.support.oracle import FORMATS, Weight, block_of, k_for, pack, random_weight
from tests.support.paths import GOLDEN
from tests.support.processes import finish, start


def exact(tensors, format):
    """Of a weight or a stack whose per-row scales are given in full."""
    if tensors[0].dim() == 2:
        return Weight(format, *tensors).exact()
    return torch.stack([exact([t if t is None else t[e] for t in tensors], format) for e in range(len(tensors[0]))])


def random_stack(experts, n, k, format):
    weights = [random_weight(n, k, format).tensors for _ in range(experts)]
    return [None if parts[0] is None else torch.stack(parts) for parts in zip(*weights, strict=True)]


@pytest.mark.parametrize("format", FORMATS)
def test_fused_shards_keep_their_own_scales(format, device):
    dense = [torch.randn(n, 256, device=device) * size for n, size in ((256, 1), (128, 1.25), (24, 10))]
    shards = [nk.quantize(each, format) for each in dense]
    fused = nk.fuse_shards(shards, format)
    assert torch.equal(exact(fused, format), torch.cat([exact(shard, format) for shard in shards]))
    apart = torch.cat([nk.dequantize(pack(shard, format)) for shard in shards])
    assert torch.equal(nk.dequantize(pack(fused, format)), apart)


@pytest.mark.parametrize("format", FORMATS)
def test_stacks_fuse(format):
    halves = [random_stack(3, 128, k_for(format, 64), format) for _ in range(2)]
    assert torch.equal(exact(nk.fuse_shards(halves, format), format), torch.cat([exact(h, format) for h in halves], 1))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("experts", "dim"), [(0, 0), (0, -1), (6, 0), (6, 1), (6, 2)])
def test_cut_shards_are_the_slices_of_the_whole(format, experts, dim):
    n = 768 if block_of(format) else 12
    whole = random_stack(experts, n, 768, format) if experts else random_weight(n, 768, format).tensors
    values = exact(whole, format)
    for sections in (None, [values.shape[dim] // 3 * size for size in (2, 1)]):
        for rank in range(2):
            shard = nk.cut_shard(whole, format, dim=dim, rank=rank, ranks=2, sections=sections)
            pieces = [part.chunk(2, dim)[rank] for part in values.split(sections or values.shape[dim], dim)]
            assert torch.equal(exact(shard, format), torch.cat(pieces, dim))
            assert all(t is None or (t.is_contiguous() and t.untyped_storage().nbytes() == t.nbytes) for t in shard)


def test_scales_per_tensor_per_expert_and_per_half_are_cut_too():
    for format, shape in (("fp8", (64, 64)), ("nvfp4", (64, 64)), ("fp8", (4, 64, 64))):
        whole = nk.quantize(torch.randn(shape), format)
        if len(shape) == 3:
            whole = whole[0], torch.rand(4, 2)
        values = nk.dequantize(nk.pack_weight(*whole, format=format))
        for dim in range(len(shape)):
            shard = nk.cut_shard(whole, format, dim=dim, rank=1, ranks=2)
            assert torch.equal(nk.dequantize(nk.pack_weight(*shard, format)), values.chunk(2, dim)[1])


@pytest.mark.parametrize(("width", "ranks", "side"), [(768, 4, 64), (2688, 4, 32), (768, 2, 128)])
def test_a_cut_inside_a_block_refines_the_scales_exactly(width, ranks, side):
    """Gate and up are cut, and fused again. Only the side that is cut gets finer."""
    gate, up, down = (random_weight(*shape, "fp8_block") for shape in ((width, 256), (width, 256), (256, width)))
    for rank in range(ranks):
        cuts = [nk.cut_shard(each.tensors, "fp8_block", dim=0, rank=rank, ranks=ranks) for each in (gate, up)]
        fused = nk.fuse_shards(cuts, "fp8_block")
        narrow = nk.cut_shard(down.tensors, "fp8_block", dim=1, rank=rank, ranks=ranks)
        assert fused[1].shape == (2 * width // ranks // side, 2) and narrow[1].shape == (2, width // ranks // side)
        for shard, wholes, dim in ((fused, (gate, up), 0), (narrow, (down,), 1)):
            wanted = torch.cat([each.exact().chunk(ranks, dim)[rank] for each in wholes], dim)
            assert torch.equal(nk.dequantize(nk.pack_weight(*shard, "fp8_block")), wanted.float())


def test_shards_that_end_inside_a_block_are_fused_exactly():
    shards = [
        random_weight(*each) for each in ((192, 128, "fp8_block"), (96, 128, "fp8_block_64x64"), (9, 128, "fp8_block"))
    ]
    fused = nk.pack_weight(*nk.fuse_shards([each.tensors for each in shards], "fp8_block"), "fp8_block")
    assert torch.equal(nk.dequantize(fused), torch.cat([each.exact() for each in shards]).float())


def test_one_rank_keeps_a_partial_block():
    whole = random_weight(136, 208, "fp8_block").tensors
    for dim in (0, 1):
        shard = nk.cut_shard(whole, "fp8", dim=dim, rank=0, ranks=1)
        assert torch.equal(exact(shard, "fp8_block"), exact(whole, "fp8_block"))


@pytest.mark.parametrize(
    ("format", "shape", "options", "cause"),
    [
        ("nvfp4", (16, 1856), {"dim": 1, "ranks": 8}, "K = 232 per rank cuts inside a nvfp4 scale block of 16"),
        ("mxfp4", (16, 96), {"dim": 1}, "K = 48 per rank cuts inside a mxfp4 scale block of 32"),
        ("fp8_block", (128, 96), {"dim": 1}, "K = 48 per rank cuts inside a fp8_block scale block of 32"),
        ("fp8_block", (400, 128), {"dim": 0}, "N = 200 per rank cuts inside"),
        ("fp8_block", (384, 128), {"dim": 0, "ranks": 1, "sections": [184, 200]}, "N = 200 per rank cuts inside"),
        ("int4_g128_zp", (16, 384), {"dim": 1}, "K = 192 per rank cuts inside a int4_g128_zp scale block of 128"),
        ("fp8", (16, 48), {"dim": 1}, "K = 24 per rank is no multiple of 16"),
        ("fp8", (15, 16), {"dim": 0}, "N = 15 does not divide among 2 ranks"),
        ("fp8", (16, 16), {"dim": 0, "sections": [8, 4]}, "sections must be positive integers that add up to N = 16"),
        ("fp8", (16, 16), {"dim": 2}, "dim must be from -2 to 1"),
        ("fp8", (16, 16), {"dim": 0, "rank": 2}, "rank must be"),
    ],
)
def test_a_bad_cut_is_refused_with_the_layers_name(format, shape, options, cause):
    with pytest.raises(ValueError, match=f"^mlp.down: {cause}"):
        nk.cut_shard(
            random_weight(*shape, format).tensors, format, name="mlp.down", **{"rank": 0, "ranks": 2} | options
        )


def test_bad_shards_are_refused_with_the_layers_name():
    good, block = nk.quantize(torch.randn(16, 32)), nk.quantize(torch.randn(200, 32), "fp8_block")
    plain, shifted, fine = (nk.quantize(torch.randn(16, 256), name) for name in ("int4", "int4_g128_zp", "int4_g32"))
    for format, shards, cause in [
        ("int4", [plain, shifted], "some shards have a zero_point and others lack it"),
        ("int4", [plain, fine], "shards may differ only in N"),
        ("nvfp4", [good, (good[0], None, good[2])], "shard 1: weight_scale must be a tensor"),
        ("nvfp4", [good, (*good[:2], float("nan"))], "shard 1: global_scale holds NaN"),
        ("nvfp4", [good, (*good[:2], None)], "some shards have a global_scale and others lack it"),
        ("nvfp4", [good[:2]], "shard 0: its global_scale is missing"),
        ("nvfp4", [good, nk.quantize(torch.randn(16, 64))], "shards may differ only in N"),
        ("nvfp4", good, "shard 0: expected .weight, weight_scale, global_scale., not Tensor"),
        ("nvfp4", [], "shards must be a list"),
        ("NVFP4_AWQ", [good], "shard 0: unknown format"),
        ("fp8_block", [block, block], "shard 0 has 200 rows and so ends inside a scale block"),
    ]:
        with pytest.raises((TypeError, ValueError), match=f"^qkv: {cause}"):
            nk.fuse_shards(shards, format, name="qkv")


RANK = """
import torch, torch.distributed as dist
from safetensors.torch import load_file
import nvrtc_kernels as nk

rank, device, dtype = int(os.environ["RANK"]), os.environ["DEVICE"], getattr(torch, os.environ["DTYPE"])
dist.init_process_group("gloo", init_method=os.environ["STORE"], rank=rank, world_size=2)
torch.manual_seed(0)
x = torch.randn(9, 128).to(device, dtype)
ids, weights = torch.rand(9, 4).argsort()[:, :2].to(device), torch.rand(9, 2).to(device)
tensors = load_file(os.environ["CHECKPOINT"], device)

def layer(name):
    return [tensors.get(f"model.layers.0.{name}.{leaf}") for leaf in ("weight", "weight_scale", "weight_scale_2")]

def pack(whole, format, rank, ranks, **cut):
    return nk.pack_weight(*nk.cut_shard(whole, format, rank=rank, ranks=ranks, **cut), format, dtype=dtype)

def mlp(*place):
    fused = nk.fuse_shards([layer("mlp.gate_proj"), layer("mlp.up_proj")])
    gate, up = nk.linear(x, pack(fused, "nvfp4", *place, dim=0, sections=[256, 256])).chunk(2, 1)
    return nk.linear(torch.nn.functional.silu(gate) * up, pack(layer("mlp.down_proj"), "nvfp4", *place, dim=1))

def projections(*place):
    qkv = nk.fuse_shards([layer(f"self_attn.{name}_proj") for name in "qkv"], "fp8")
    q, k, v = nk.linear(x, pack(qkv, "fp8", *place, dim=0, sections=[128, 64, 64])).tensor_split(
        [128 // place[1], 192 // place[1]], 1
    )
    return nk.linear(q * (k + v).repeat_interleave(2, 1), pack(layer("self_attn.o_proj"), "fp8", *place, dim=1))

gate, up, down = (nk.quantize(torch.randn(4, *shape).to(device) / 10) for shape in ((96, 128), (96, 128), (128, 96)))
gate_up = nk.fuse_shards([gate, up])

def experts_by_width(*place):
    stacks = pack(gate_up, "nvfp4", *place, dim=1, sections=[96, 96]), pack(down, "nvfp4", *place, dim=2)
    return nk.moe(x, *stacks, ids, weights)

def whole_experts(rank, ranks):
    each = 4 // ranks
    stacks = (pack(stack, "nvfp4", rank, ranks, dim=0) for stack in (gate_up, down))
    return nk.moe(x, *stacks, torch.where(ids // each == rank, ids % each, -1), weights)

for block in (mlp, projections, experts_by_width, whole_experts):
    whole, part = block(0, 1).float().cpu(), block(rank, 2).float().cpu()
    total = part.clone()
    dist.all_reduce(total)
    print(*(float((y - whole).norm() / whole.norm()) for y in (total, part)))
dist.destroy_process_group()
"""


def test_two_ranks_give_the_result_of_one(device, dtype, tmp_path):
    env = {"DEVICE": device, "DTYPE": str(dtype).removeprefix("torch."), "GLOO_SOCKET_IFNAME": "lo"}
    env |= {"STORE": (tmp_path / "store").as_uri()}
    env |= {"CHECKPOINT": str(GOLDEN / "tiny_llama_mixed" / "model.safetensors")}
    ranks = [start(RANK, RANK=str(rank), **env) for rank in range(2)]
    try:
        lines = [line.split() for rank in ranks for line in finish(rank)[0].splitlines()]
    finally:
        for rank in ranks:
            rank.kill()
    assert len(lines) == 8
    for both, alone in lines:
        assert float(both) < torch.finfo(dtype).eps and float(alone) > 0.3

"""vLLM generates on a GPU through our kernels. These need an ordinary install of it."""

import json

import pytest
from checkpoints import MAKERS
from runs import ALL, assert_like_transformers, run

import nvrtc_kernels as nk

pytestmark = pytest.mark.gpu
SHARED = {"gpu_memory_utilization": 0.01, "max_num_batched_tokens": 2048}  # tests run side by side
# The three prompts have 33 tokens, so they get FP8 activations if they happen to share a step.
FEW_ROWS = {"max_num_seqs": 2}


def generate(folder, tmp_path, options=(), **env):
    (result,) = run("vllm_generate.py", [{"model": folder} | SHARED | dict(options)], tmp_path, **env)
    assert result["ranks"][0]["ours"] and "nvrtc_kernels: serves attention" in (tmp_path / "log").read_text()
    assert result["ranks"][0]["launched"].get("rms_norm")
    return result["outputs"]


@pytest.mark.parametrize("name", [*MAKERS, "gpt-oss", "tiny_ct_llama_mixed"])
def test_each_dialect_gives_its_twins_logits(name, checkpoint, tmp_path):
    assert_like_transformers(generate(folder := checkpoint(name), tmp_path, FEW_ROWS), folder)


def test_a_larger_batch_of_an_fp8_model_has_the_error_of_fp8_activations(checkpoint, tmp_path):
    """In one process, the engine has every prompt before its first step."""
    outputs = generate(folder := checkpoint("dialects/fp8_dense"), tmp_path, VLLM_ENABLE_V1_MULTIPROCESSING="0")
    assert_like_transformers(outputs, folder, slack=4)
    with pytest.raises(AssertionError):
        assert_like_transformers(outputs, folder)


def test_nemotron_h_gives_its_twins_logits_where_rounding_cannot_change_a_route(checkpoint, tmp_path):
    config = (folder := checkpoint("tiny_nemotron_h_mixed")) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"num_experts_per_tok": 8}))
    assert_like_transformers(generate(folder, tmp_path, FEW_ROWS), folder)


@pytest.mark.parametrize(
    ("name", "cache"), [("tiny_llama_nvfp4", "auto"), ("tiny_qwen3_moe_mixed", "fp8"), ("tiny_qwen3_5_mixed", "fp8")]
)
def test_a_default_prewarm_is_enough_for_a_default_engine(name, cache, checkpoint, tmp_path, empty_cache):
    """The engine compiles its model, captures graphs, and chooses its own page size."""
    nk.prewarm(folder := checkpoint(name))
    outputs = generate(folder, tmp_path, {"enforce_eager": False, "kv_cache_dtype": cache}, NVRTC_KERNELS_JIT="0")
    assert_like_transformers(outputs, folder, slack=1 if cache == "auto" else 8)  # E4M3 has 4 bits fewer than bf16


@pytest.mark.parametrize("name", ["dialects/awq_dense", "qwen3_moe"])
def test_the_part_step_is_no_less_exact_than_vllm_s_own_kernels(name, checkpoint, tmp_path):
    """The dense model is compiled, so its norms join its linear layers."""
    folder, errors = checkpoint(name), []
    job = {"model": folder, "enforce_eager": "moe" in name} | SHARED
    for parts in ("linear,moe,attention", ALL):
        (result,) = run("vllm_generate.py", [job], tmp_path, NVRTC_KERNELS_ENABLE=parts)
        ours = {"rotary", "router_logits", "router_top_k"} if "moe" in name else {"rotary"}
        assert ours & result["ranks"][0]["launched"].keys() == (ours if parts == ALL else set())
        errors.append(assert_like_transformers(result["outputs"], folder))
    assert "and the cache write" in (tmp_path / "log").read_text() and errors[1] <= 1.15 * errors[0]


def test_speculative_decoding_gives_the_same_tokens_under_batch_invariance(checkpoint, tmp_path):
    job = {"model": checkpoint("qwen3_moe"), "repeats": True, "attention_backend": "FLASH_ATTN"} | SHARED
    drafts = {
        "speculative_config": {
            "method": "ngram",
            "num_speculative_tokens": 3,
            "prompt_lookup_min": 1,
            "prompt_lookup_max": 3,
        }
    }
    plain, drafted = run("vllm_generate.py", [job, job | drafts], tmp_path, VLLM_BATCH_INVARIANT="1")
    assert drafted["repeated"] == plain["repeated"] and drafted["accepted"] > 0 == plain["accepted"]
    assert {"rotary", "router_top_k", "rms_norm"} <= drafted["ranks"][0]["launched"].keys()


@pytest.mark.parametrize(
    ("name", "backend", "cache"),
    [
        ("deepseek_v3", "FLASH_ATTN_MLA", "auto"),
        ("deepseek_v3", "FLASHMLA", "auto"),
        ("deepseek_v32", "FLASHMLA_SPARSE", "auto"),
        ("deepseek_v32", "FLASHMLA_SPARSE", "fp8_ds_mla"),
    ],
)
def test_deepseek_generates_through_the_latent_kernel(name, backend, cache, checkpoint, tmp_path):
    job = {"model": (folder := checkpoint(f"wide {name}")), "kv_cache_dtype": cache, "attention_backend": backend}
    (result,) = run("vllm_generate.py", [job | SHARED], tmp_path)
    assert result["ranks"][0]["launched"].get("attention_latent")
    assert "call stays with" not in (tmp_path / "log").read_text()
    assert_like_transformers(result["outputs"], folder, slack=1 if cache == "auto" else 8)

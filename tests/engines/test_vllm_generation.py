"""vLLM generates on the CPU through our layers."""

import pytest
from checkpoints import DIALECTS, SAVED
from runs import assert_like_transformers, assert_prewarmed, run, start

TWO_RANKS = {"VLLM_CPU_OMP_THREADS_BIND": "0|1"}


def test_the_mixed_export_generates_on_one_rank_and_reloads(checkpoint, tmp_path):
    first, second = checkpoint("tiny_llama_mixed"), checkpoint("rescaled tiny_llama_mixed")
    (result,) = run("vllm_generate.py", [{"model": first, "reload": second}], tmp_path)
    assert len(result["ranks"][0]["ours"]) == 4
    assert_like_transformers(result["outputs"], first, same_tokens=True)
    assert_like_transformers(result["reloaded"], second)
    assert_prewarmed(result["ranks"][0], first, 1)


def test_the_mixed_export_generates_on_two_ranks(checkpoint, tmp_path):
    folder = checkpoint("tiny_llama_mixed")
    (result,) = run("vllm_generate.py", [{"model": folder, "tensor_parallel_size": 2}], tmp_path, **TWO_RANKS)
    assert [len(rank["ours"]) for rank in result["ranks"]] == [4, 4]
    assert_like_transformers(result["outputs"], folder, same_tokens=True)
    for rank in result["ranks"]:
        assert_prewarmed(rank, folder, 2)


def test_the_same_export_does_not_load_with_the_plugin_off(checkpoint, tmp_path):
    results, log = start(
        "vllm_generate.py", [{"model": checkpoint("tiny_llama_mixed")}], tmp_path, NVRTC_KERNELS_ENABLE=""
    )
    assert not results and "Engine core initialization failed" in log and "nvrtc_kernels:" not in log


@pytest.mark.parametrize(
    ("name", "expert_parallel"), [("rescaled tiny_qwen3_moe_mixed", True), ("qwen3_moe", False), ("nemotron_h", False)]
)
def test_experts_generate_on_two_ranks(name, expert_parallel, checkpoint, tmp_path):
    folder = checkpoint(name)
    job = {"model": folder, "tensor_parallel_size": 2, "enable_expert_parallel": expert_parallel}
    job |= {"kv_cache_dtype": "bfloat16", "enable_prefix_caching": False}
    (result,) = run("vllm_generate.py", [job], tmp_path, **TWO_RANKS)
    assert_like_transformers(result["outputs"], folder)
    for rank in result["ranks"]:
        assert_prewarmed(rank, folder, 2, expert_parallel)


@pytest.mark.parametrize("name", [*DIALECTS, "gpt-oss", "fp8 deepseek_v3"])
def test_each_dialect_generates_on_two_ranks_and_after_a_reload(name, checkpoint, tmp_path):
    job = {"model": (folder := checkpoint(name)), "tensor_parallel_size": 2, "reload": folder}
    (result,) = run("vllm_generate.py", [job], tmp_path, NVRTC_KERNELS_ENABLE="linear,moe", **TWO_RANKS)
    assert "stays with" not in (tmp_path / "log").read_text()
    assert_like_transformers(result["outputs"], folder)
    assert result["reloaded"] == result["outputs"]
    for rank in result["ranks"]:
        assert_prewarmed(rank, folder, 2)


@pytest.mark.parametrize("format", SAVED)
def test_what_quantize_model_saves_generates(format, checkpoint, tmp_path):
    (result,) = run("vllm_generate.py", [{"model": (folder := checkpoint(f"saved {format}"))}], tmp_path)
    assert len(result["ranks"][0]["ours"]) == 5
    assert_like_transformers(result["outputs"], folder)


def test_a_compiled_model_generates(checkpoint, tmp_path):
    folder = checkpoint("qwen3_moe")
    (result,) = run("vllm_generate.py", [{"model": folder, "enforce_eager": False}], tmp_path)
    log = (tmp_path / "log").read_text()
    assert "saved AOT compiled function" in log and "serves rotary for heads of 32 with their norms" in log
    assert_like_transformers(result["outputs"], folder)
    assert_prewarmed(result["ranks"][0], folder, 1)


def test_a_compiled_model_from_transformers_has_its_residuals_in_our_norms(checkpoint, tmp_path):
    job = {"model": (folder := checkpoint("tiny_llama_mixed")), "enforce_eager": False, "model_impl": "transformers"}
    (result,) = run("vllm_generate.py", [job | {"passes": True}], tmp_path)
    calls = result["ranks"][0]["calls"]
    assert calls["rotary"] and calls["norm with a residual"] > calls["norm"] and calls["linear_norm_linear"]
    assert "serves the activation swiglu in the epilogue" in (tmp_path / "log").read_text()
    assert_like_transformers(result["outputs"], folder)


@pytest.mark.parametrize("tp", [1, 2])
def test_the_official_release_asks_for_what_prewarm_built(tp, checkpoint, tmp_path):
    """Its wheel has no CPU kernels, so models are only loaded."""
    names = "tiny_llama_mixed", "qwen3_5_text", "qwen3_moe", "tiny_qwen3_moe_mixed", "tiny_nemotron_h_mixed"
    # The last two are too narrow for two ranks to cut each expert.
    models = [{"model": checkpoint(name), "enable_expert_parallel": name in names[3:]} for name in names]
    common = {"store": tmp_path / "store", "tensor_parallel_size": tp, "models": models}
    for reports in run("vllm_load.py", [common | {"rank": rank} for rank in range(tp)], tmp_path, "official-vllm"):
        for model, report in zip(models, reports, strict=True):
            assert_prewarmed(report, model["model"], tp, model["enable_expert_parallel"])

"""SGLang's model runner generates on the CPU, through our layers and our hook in its FlashAttention backend."""

import pytest
from checkpoints import DIALECTS, MAKERS
from runs import assert_like_transformers, assert_prewarmed, free_port, run, start


def jobs(folder, tp=1, **options):
    port = free_port()
    return [{"model_path": folder, "tp_size": tp, "rank": rank, "port": port} | options for rank in range(tp)]


def test_the_mixed_export_generates_and_reloads(checkpoint, tmp_path):
    first, second = checkpoint("tiny_llama_mixed"), checkpoint("rescaled tiny_llama_mixed")
    (result,) = run("sglang_generate.py", jobs(first, reload=second), tmp_path, "sglang")
    assert len(result["ranks"][0]["ours"]) == 4
    assert "attention" in dict(result["ranks"][0]["preloaded"]) and "stays with" not in (tmp_path / "log").read_text()
    assert_like_transformers(result["outputs"], first, same_tokens=True)
    assert_like_transformers(result["reloaded"], second)
    assert_prewarmed(result["ranks"][0], first, 1)


@pytest.mark.parametrize(
    ("name", "tp", "ep", "page_size"),
    [
        ("rescaled tiny_llama_nvfp4", 2, 1, 16),
        ("tiny_llama_fp8", 1, 1, 1),
        ("rescaled tiny_qwen3_moe_mixed", 2, 2, 1),
        ("qwen3_moe", 2, 1, 1),
        ("nemotron_h", 1, 1, 1),
        ("deepseek_v3", 1, 1, 1),
    ],
)
def test_other_models_generate(name, tp, ep, page_size, checkpoint, tmp_path):
    folder = checkpoint(name)
    options = {"ep_size": ep, "page_size": page_size, "kv_cache_dtype": "bfloat16"}
    results = run("sglang_generate.py", jobs(folder, tp, **options), tmp_path, "sglang")
    assert "stays with" not in (tmp_path / "log").read_text()
    assert_like_transformers(results[0]["outputs"], folder)
    for result in results:
        assert_prewarmed(result["ranks"][0], folder, tp, ep > 1, page_sizes=[page_size])


@pytest.mark.parametrize("name", [*MAKERS, *DIALECTS, "gpt-oss"])
def test_each_dialect_generates(name, checkpoint, tmp_path):
    folder, tp = checkpoint(name), 1 if name in MAKERS else 2
    results = run("sglang_generate.py", jobs(folder, tp), tmp_path, "sglang")
    assert "stays with" not in (tmp_path / "log").read_text()
    assert_like_transformers(results[0]["outputs"], folder)
    for result in results:
        assert_prewarmed(result["ranks"][0], folder, tp)


@pytest.mark.parametrize(("name", "ep"), [("qwen3_5_text", 1), ("tiny_nemotron_h_mixed", 2), ("fp8 deepseek_v3", 1)])
def test_models_that_need_a_gpu_ask_for_what_prewarm_built(name, ep, checkpoint, tmp_path):
    """They are only loaded. DeepSeek's code asks the methods of its FP8 shared experts for their config."""
    folder = checkpoint(name)
    options = {"ep_size": ep, "load_only": True, "json_model_override_args": '{"mamba_n_groups": 2}'}
    for result in run("sglang_generate.py", jobs(folder, 2, **options), tmp_path, "sglang"):
        assert_prewarmed(result["ranks"][0], folder, 2, ep > 1)


def test_another_attention_backend_gets_a_line_and_no_kernels(checkpoint, tmp_path):
    job = jobs(folder := checkpoint("tiny_llama_w4a16_nvfp4"), attention_backend="torch_native")
    (result,) = run("sglang_generate.py", job, tmp_path, "sglang")
    assert "decode attention stays with SGLang: its backend, torch_native" in (tmp_path / "log").read_text()
    assert set(dict(result["ranks"][0]["preloaded"])) == {"linear"}
    assert_like_transformers(result["outputs"], folder)


def test_a_wrong_switch_stops_the_engine(checkpoint, tmp_path):
    job = jobs(checkpoint("tiny_llama_fp8"))
    results, log = start("sglang_generate.py", job, tmp_path, "sglang", NVRTC_KERNELS_ENABLE="linear,atention")
    assert not results and "NVRTC_KERNELS_ENABLE must list some of linear,moe,attention,step, not 'atention'" in log

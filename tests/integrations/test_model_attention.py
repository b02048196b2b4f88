"""attn_implementation="nvrtc_kernels", against transformers' eager attention in fp32."""

import copy

import pytest
import torch
import transformers

import nvrtc_kernels as nk
from nvrtc_kernels.integrations.transformers import set_batch_invariant
from tests.support.paths import GOLDEN
from tests.support.twins import assert_same_to_rounding, error_of, load, tiny, write_twin

OURS = "nvrtc_kernels"
EVERY_EXPERT = {"num_experts_per_tok": 2, "num_hidden_layers": 2}  # so that rounding cannot flip a route
MODELS = {
    "llama": {},
    "mistral": {"sliding_window": 5},
    "gemma2": {"sliding_window": 5, "num_hidden_layers": 2, "attn_logit_softcapping": 1.5, "query_pre_attn_scalar": 9},
    "gpt_oss": {"sliding_window": 5, "num_local_experts": 2, **EVERY_EXPERT},
    "deepseek_v3": {"num_key_value_heads": 2, "q_lora_rank": 32, "kv_lora_rank": 32},
}
PADDINGS = {
    "none": ["111111111111", "111111111111"],
    "left": ["000000011111", "111111111111", "011111111111"],
    "right": ["111111111111", "111111100000"],
    "holes": ["001110011101", "111111111111"],
}


def trio(model, device):
    """In fp16 with our attention; then with transformers' own, in fp16 and in fp32."""
    for name, parameter in model.named_parameters():
        if name.endswith("sinks"):
            torch.nn.init.normal_(parameter, 1, 1)
    models = [copy.deepcopy(model).to(device), copy.deepcopy(model), model.float()]
    for each, attention in zip(models, (OURS, "eager", "eager"), strict=True):
        each.set_attn_implementation(attention)
    assert models[0].config._attn_implementation == OURS
    return models


@torch.no_grad()
def assert_agree(models, run):
    ours, rounded, exact = (run(model).float().cpu() for model in models)
    assert error_of(ours, exact) <= 1.5 * error_of(rounded, exact) < 0.01


def padding(name):
    return torch.tensor([[int(digit) for digit in row] for row in PADDINGS[name]])


@pytest.mark.parametrize("cache", ["none", "dynamic", "static"])
@pytest.mark.parametrize("model_type", MODELS)
def test_prompts_and_steps(model_type, cache, device):
    models = trio(tiny(model_type, torch.float16, **MODELS[model_type]), device)
    # A window counts tokens here and places in transformers, so gaps inside a sequence make them differ.
    for name in list(PADDINGS)[: 3 if "sliding_window" in MODELS[model_type] else 4]:
        real = padding(name)
        ids = torch.randint(64, real.shape)

        def run(model, name=name, real=real, ids=ids):
            kinds = {"dynamic": transformers.DynamicCache, "static": transformers.StaticCache}
            options = {"max_cache_len": 20} if cache == "static" else {}
            past = kinds[cache](config=model.config, **options) if cache in kinds else None
            logits = []
            for start, end in [(0, 12)] if past is None else [(0, 4), (4, 8), (8, 9), (9, 10), (10, 12)]:
                mask = None if name == "none" else real[:, :end].to(model.device)
                step = ids[:, start:end].to(model.device)
                logits.append(model(step, attention_mask=mask, past_key_values=past, use_cache=bool(past)).logits)
            assert all(each.isfinite().all() for each in logits) or model is not models[0]
            return torch.cat(logits, 1).cpu()[real.bool()]

        assert_agree(models, run)


def test_gemma_4_with_its_global_heads_of_512(device, dtype):
    if dtype != torch.bfloat16:
        pytest.skip("Turing has too little shared memory")
    layers = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"], "sliding_window": 5}
    model = tiny("gemma4_text", torch.float16, global_head_dim=512, hidden_size_per_layer_input=0, **layers)
    for name, parameter in model.named_parameters():
        if name.endswith("q_norm.weight"):  # its scores have no scale of their own
            parameter.data.fill_(len(parameter) ** -0.5)
    assert model.model.layers[1].self_attn.head_dim == 512
    ids = torch.randint(64, (2, 12))

    def run(model):
        past = transformers.DynamicCache(config=model.config)
        return torch.cat([model(step.to(model.device), past_key_values=past).logits for step in ids.split(11, 1)], 1)

    assert_agree(trio(model, device), run)


@pytest.mark.parametrize("model_type", ["llama", "mistral"])
def test_sequences_packed_into_rows_do_not_see_each_other(model_type, device):
    positions = torch.tensor([[*range(7), *range(3), *range(2)], [*range(12)]])
    ids = torch.randint(64, positions.shape)
    assert_agree(
        trio(tiny(model_type, torch.float16, **MODELS[model_type]), device),
        lambda model: model(ids.to(model.device), position_ids=positions.to(model.device), use_cache=False).logits,
    )


@pytest.mark.parametrize("model_type", ["bert", "modernbert", "bart"])
def test_encoders_and_cross_attention(model_type, device):
    sizes = {"hidden_size": 128, "num_attention_heads": 2, "num_hidden_layers": 2, "intermediate_size": 64}
    sizes |= {"vocab_size": 64, "pad_token_id": 0, "initializer_range": 0.08, "local_attention": 6}
    sizes |= {"decoder_layers": 1, "decoder_attention_heads": 2, "init_std": 0.08}
    config = transformers.AutoConfig.for_model(model_type, **sizes)
    models = trio(transformers.AutoModel.from_config(config, dtype=torch.float16).eval(), device)
    for real in map(padding, ("none", "left", "right")):
        ids = torch.randint(1, 64, real.shape)

        def run(model, real=real, ids=ids):
            more = {"decoder_input_ids": ids[:, :5].to(model.device)} if model_type == "bart" else {}
            hidden = model(ids.to(model.device), attention_mask=real.to(model.device), **more).last_hidden_state
            return hidden if more else hidden.cpu()[real.bool()]

        assert_agree(models, run)


@pytest.mark.parametrize("name", ["tiny_qwen3_moe_mixed", "tiny_nemotron_h_mixed", "tiny_qwen3_5_mixed"])
def test_a_quantised_model_on_our_attention(name, device, dtype, tmp_path):
    model, real = load(GOLDEN / name, device, dtype=dtype, attn_implementation=OURS), padding("left").to(device)
    assert_same_to_rounding(model, write_twin(GOLDEN / name, tmp_path / "twin"), torch.randint(64, (2, 18)))
    options = {"attention_mask": real, "max_new_tokens": 2, "min_new_tokens": 2, "pad_token_id": 0}
    options |= {"output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
    ids = torch.randint(3, 64, real.shape, device=device)
    dynamic, static = (model.generate(ids, cache_implementation=cache, **options) for cache in ("dynamic", "static"))
    assert error_of(static.logits[0], dynamic.logits[0]) < 4 * torch.finfo(dtype).eps
    assert static.logits[1].isfinite().all()


def test_a_decode_step_compiles_as_one_graph(device, dtype):
    model = load(GOLDEN / "tiny_qwen3_moe_mixed", device, dtype=dtype, attn_implementation=OURS)
    set_batch_invariant(model)
    real, results = padding("left").to(device), []
    ids = torch.randint(64, real.shape, device=device)
    for forward in (model, torch.compile(model, fullgraph=True, backend="aot_eager")):
        cache = transformers.StaticCache(config=model.config, max_cache_len=16)
        with torch.no_grad():
            model(ids[:, :11], attention_mask=real[:, :11], past_key_values=cache)
            results.append(forward(ids[:, 11:], attention_mask=real, past_key_values=cache).logits)
    assert torch.equal(*results)


def test_what_no_kernel_serves_is_refused():
    model, ids = tiny("llama", attention_dropout=0.1), torch.zeros(1, 12, dtype=torch.long)
    model.set_attn_implementation(OURS)
    with pytest.raises(nk.UnsupportedError, match=r"mask.*sdpa"):
        model(ids, attention_mask=torch.zeros(1, 1, 12, 12))
    with pytest.raises(nk.UnsupportedError, match="or_masks"):
        transformers.masking_utils.create_causal_mask(
            model.config, torch.zeros(1, 12, 1), None, None, or_mask_function=lambda b, h, q, k: k < 2
        )
    with pytest.raises(nk.UnsupportedError, match="dropout"):
        model.train()(ids)
    chunked = tiny("llama4_text", num_local_experts=2, intermediate_size_mlp=16, attention_chunk_size=8)
    chunked.set_attn_implementation(OURS)
    assert chunked(ids[:, :8]).logits.isfinite().all()
    with pytest.raises(nk.UnsupportedError, match="chunk"):
        chunked(ids)

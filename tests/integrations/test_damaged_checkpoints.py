"""A damaged checkpoint gives the right logits, or an error or a warning that names what is wrong."""

import json
import logging
import random
import re
import warnings

import pytest
import torch
from safetensors.torch import load_file, save_file

import nvrtc_kernels as nk
from nvrtc_kernels.integrations import transformers as integration
from tests.integrations.test_dialects import MAKERS_LOGITS
from tests.integrations.test_loading import COMPRESSED, DOWN, EXPERTS, IDS, LLAMA, MOE, NAMES, same_logits
from tests.support.paths import GOLDEN
from tests.support.twins import assert_same_to_rounding, edited, load, logits_of, write_twin

NVFP4, FP8 = "tiny_llama_nvfp4", "tiny_llama_fp8"


def change(key, how):
    return lambda tensors: tensors.update({key: how(tensors.get(key))})


def drop(pattern):
    return lambda tensors: [tensors.pop(key) for key in list(tensors) if re.search(pattern, key)]


def widen_and_lose_the_scale(tensors):
    del tensors[f"{DOWN}.weight_scale"]
    tensors[f"{DOWN}.weight"] = tensors[f"{DOWN}.weight"].bfloat16()


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        (COMPRESSED, change(f"{DOWN}.weight_global_scale", lambda t: t * torch.inf), f"{DOWN}.weight_global_scale"),
        (MOE, drop(EXPERTS), f"has no {EXPERTS}"),
        (MOE, drop(f"{EXPERTS}.*down_proj"), f"has no {EXPERTS}.down_proj"),
        (MOE, change(f"{EXPERTS}.1.up_proj.weight_scale_2", lambda _: torch.ones(3)), f"{EXPERTS}.1.up_proj"),
        (FP8, widen_and_lose_the_scale, f"{DOWN}: it holds fp8 codes"),
        (FP8, change(f"{DOWN}.weight_scale_inv", lambda _: torch.tensor(7.0)), f"{DOWN}: it has both"),
        (NVFP4, drop(DOWN), f"has no {DOWN}.weight"),
        (NVFP4, change(f"{DOWN}.weight_scale_2", lambda _: torch.tensor(1)), f"{DOWN}.weight_scale_2: its dtype"),
        (NVFP4, change("model.norm.weight", lambda t: t.int()), "model.norm.weight: its dtype is I32"),
    ],
)
def test_what_would_give_wrong_logits_is_refused_by_name(name, damage, cause, tmp_path):
    with edited(name, tmp_path / "model") as (tensors, _):
        damage(tensors)
    with pytest.raises(ValueError, match=cause):
        load(tmp_path / "model")


@pytest.mark.parametrize(("name", "leaf"), [(NVFP4, "weight_scale_2"), (FP8, "weight_scale")])
@pytest.mark.parametrize("factor", [0, -1])
def test_a_scale_that_no_calibration_gives_gets_a_warning(name, leaf, factor, tmp_path):
    with edited(name, tmp_path / "model") as (tensors, _):
        tensors[f"{DOWN}.{leaf}"] *= factor
    with pytest.warns(UserWarning, match=f"{DOWN}.{leaf} is zero or negative"):
        load(tmp_path / "model")


@pytest.mark.parametrize("stray_in", ["a", "z"])
def test_the_index_decides_between_two_copies(stray_in, tmp_path):
    def sharded(folder, key):
        with edited(NVFP4, folder) as (tensors, _):
            pass
        (folder / "model.safetensors").unlink()
        other = {"lm_head.weight": tensors.pop("lm_head.weight")}
        places = dict.fromkeys(tensors, "m.safetensors") | dict.fromkeys(other, f"{stray_in}.safetensors")
        save_file(tensors, folder / "m.safetensors")
        save_file(other | {key: 50 * tensors[key]}, folder / f"{stray_in}.safetensors")
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
        return folder

    assert same_logits(load(sharded(tmp_path / "ours", f"{DOWN}.weight_scale_2")), load(GOLDEN / NVFP4))
    with pytest.raises(ValueError, match=rf"model.norm.weight: .*{stray_in}.safetensors has a stray copy"):
        load(sharded(tmp_path / "theirs", "model.norm.weight"))


@pytest.mark.parametrize("stored", ["model.embed_tokens", "lm_head"])
def test_a_tied_weight_that_is_stored_once_and_quantised(stored, tmp_path):
    with edited(LLAMA, tmp_path / "model") as (tensors, files):
        drop("lm_head")(tensors)
        parts = nk.quantize(tensors.pop("model.embed_tokens.weight"))
        tensors |= {
            f"{stored}.{leaf}": t for leaf, t in zip(("weight", "weight_scale", "weight_scale_2"), parts, strict=True)
        }
        files["config"]["tie_word_embeddings"] = True
    with pytest.warns(UserWarning, match="tied"):
        model = load(tmp_path / "model")
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_same_to_rounding(model, write_twin(tmp_path / "model", tmp_path / "twin"), IDS)
    model.save_pretrained(tmp_path / "saved")
    assert load_file(tmp_path / "saved" / "model.safetensors").keys() == tensors.keys()


def non_finite(tensor):
    if not tensor.is_floating_point():
        return None
    return torch.full_like(tensor.float(), torch.nan).to(tensor.dtype)


DAMAGES = {
    "dropped": lambda key, tensor: {},
    "renamed": lambda key, tensor: {f"{key}_old": tensor},
    "duplicated": lambda key, tensor: {key: tensor, f"{key}_copy": tensor.clone()},
    "retyped": lambda key, tensor: {key: tensor.float().to(torch.int16)},
    "reshaped": lambda key, tensor: {key: tensor.float().flatten().repeat(2)[1:].to(tensor.dtype)[None]},
    "non-finite": lambda key, tensor: {key: tensor if (spoiled := non_finite(tensor)) is None else spoiled},
}


@pytest.mark.filterwarnings("ignore:.*16-bit activations")
@pytest.mark.parametrize("name", [*NAMES, *(f"dialects/{name}" for name in MAKERS_LOGITS)])
def test_random_damage_is_harmless_or_named(name, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    draw, right = random.Random(name), logits_of(integration.load(GOLDEN / name), IDS)
    for kind, damage in DAMAGES.items():
        with edited(name, tmp_path / kind) as (tensors, _):
            key = draw.choice(sorted(tensors))
            tensors |= damage(key, tensors.pop(key))
        caplog.clear()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                logits, said = logits_of(integration.load(tmp_path / kind), IDS), ""
            except (ValueError, TypeError, RuntimeError) as error:
                logits, said = None, str(error)
        said += caplog.text + "".join(str(each.message) for each in caught)
        # The model may spell the start of a name otherwise, and a layer's name stands for all its tensors.
        layer = key.split(".")[-2]
        assert (logits is not None and torch.equal(logits, right)) or layer in said, (kind, key, said)

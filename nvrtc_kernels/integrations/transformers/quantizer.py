"""Loading. transformers loads what is not quantised; the rest is packed afterwards, one layer at a time."""

import re
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.quantizers.base import HfQuantizer

from ...checkpoints.json_files import read_object
from ...checkpoints.schemes import MODELOPT_FORMATS, has_fp8_kv_cache, quantises_activations
from ...checkpoints.sources import QUANT_FILE, Source
from ...checkpoints.stacks import LEAVES
from ...checkpoints.stored import CALIBRATION, StoredModel
from ...checkpoints.transformers_names import Names
from ...errors import UnsupportedError
from ...jit import driver
from ...quant.packed import DTYPE_NAMES
from .accounting import check_stored, refuse_missing_tensors, warn_of_non_finite
from .config import METHOD, ModelOptConfig
from .experts import is_interleaved
from .layers import install, untie
from .packing import load_target, packed_bytes
from .saving import Dequantised, Saving, checksum
from .step import take_modules
from .targets import Target, find_targets

_ROOM = "_room_for_packed_weights"


class ModelOptQuantizer(HfQuantizer):
    requires_calibration = True

    def __init__(self, quantization_config: ModelOptConfig, **options: Any) -> None:
        super().__init__(quantization_config, **options)
        self._devices: set[str] = set()
        self.saving = Saving()
        self._unsavable: list[str] = []  # the model's formats that ModelOpt's layout cannot hold

    def validate_environment(self, *_: Any, device_map: Any = None, **options: Any) -> None:
        if isinstance(device_map, dict):
            self._devices = {f"cuda:{each}" if isinstance(each, int) else str(each) for each in device_map.values()}
        elif device_map:
            self._devices = {f"cuda:{index}" for index in range(torch.cuda.device_count())}
        if "disk" in self._devices or ("cpu" in self._devices and len(self._devices) > 1):
            raise UnsupportedError("device_map offloads layers to the CPU or the disk, which packed weights cannot do")

    def update_dtype(self, dtype: torch.dtype) -> torch.dtype:
        gpus = [torch.device(device).index or 0 for device in self._devices if device.startswith("cuda")]
        turing = any(not driver.device_target(gpu).has.bf16 for gpu in gpus)
        chosen = torch.float16 if turing else dtype if dtype in DTYPE_NAMES else torch.bfloat16
        if chosen != dtype:
            warnings.warn(f"loading as {chosen}: no kernel {'for this GPU ' * turing}takes {dtype}", stacklevel=2)
        return chosen

    def preprocess_model(self, model: Any, dtype: Any = None, **options: Any) -> None:
        super().preprocess_model(model, dtype, **options)
        if getattr(model.config, "distributed_config", None) is not None:
            raise UnsupportedError("transformers' tensor parallelism cannot cut packed weights; see nk.cut_shard")
        files = [Path(file) for file in options.get("checkpoint_files") or ()]
        if not files or any(file.suffix != ".safetensors" for file in files):
            raise UnsupportedError("a quantised checkpoint must be stored as safetensors files")
        beside = files[0].with_name(QUANT_FILE)
        config = {"quantization_config": self.quantization_config.to_dict()}
        self._source = Source(config, read_object(beside) if beside.exists() else {})
        self._stored = StoredModel(files, self._source, any(map(is_interleaved, model.modules())))
        self._model, self._dtype = model, dtype

    def update_weight_conversions(self, weight_conversions: list[Any], *_: Any) -> list[Any]:
        """The first hook that knows how the checkpoint's names map to the model's."""
        model, self._names = self._model, Names(self._model, weight_conversions)
        self._targets = find_targets(model, self._stored, self._names)
        self._account_for_the_rest()
        self._ties = dict(model.all_tied_weights_keys)
        for target in self._targets:
            untie(model, target.path, for_good=not target.tied)
            _hide_weights(target)
        refuse_missing_tensors(model)
        stems = "|".join(re.escape(target.stem) for target in self._targets)
        ours = {rf"^(?:{stems})\.(?!.*bias$)", rf"\.(?:{'|'.join(CALIBRATION)})$"}
        model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), *ours}
        self._dtypes = {name: tensor.dtype for name, tensor in model.state_dict().items()}
        return weight_conversions

    def _account_for_the_rest(self) -> None:
        """Each tensor that we do not pack is transformers' to load, or else is kept for saving."""
        stored, names = self._stored, self._names
        paths = {name: path for target in self._targets for path, name in target.paths().items()}
        parts = [name for target in self._targets for each in target.names.values() for own in each for name in own]
        ours = {key for name in parts for key in stored.weight_keys(name)}
        for key in (key for key in stored.header if key not in ours):
            name, _, leaf = key.rpartition(".")
            if name in paths and leaf in CALIBRATION:
                self.saving.kept |= {f"{paths[name]}.{own}": each for own, each in stored.calibration(name).items()}
            elif home := names.home(names.converted(key)[0], key)[0]:
                check_stored(stored, key, names.tensors[home])
            else:
                self.saving.kept[names.renamed(key)] = stored.tensor(key).clone()

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        _restore_dtypes(model, self._dtypes, self._dtype)
        warn_of_non_finite(model)
        devices = {}
        for target in self._targets:
            devices[target.path] = target.module.get_buffer(_ROOM).device
            delattr(target.module, _ROOM)
        torch.cuda.empty_cache()
        dense = []
        # Largest first, so that packing's temporary tensors are smallest when memory is fullest.
        for target in sorted(self._targets, key=packed_bytes, reverse=True):
            module, reason = load_target(target, self._stored, self._dtype, devices[target.path])
            install(model, target.path, module)
            dense += [f"{target.path} ({reason})"] if reason else []
            self._note_for_saving(target, bool(reason))
        self._tie_again(model)
        take_modules(model)
        if dense:
            more = f" and {len(dense) - 1} more layers" if dense[1:] else ""
            warnings.warn(f"no kernel serves {dense[0]}{more}: dequantised to {self._dtype}", stacklevel=2)
        if self._targets and quantises_activations(self._source):
            warnings.warn(
                "this checkpoint was made for quantised activations (W4A4 or W8A8); it runs with 16-bit activations",
                stacklevel=2,
            )
        formats = {layer.format for target in self._targets for layer in target.layers.values()}
        self._unsavable = sorted(formats - set(MODELOPT_FORMATS))
        if not self._unsavable:
            self._complete_config(model)
        del self._stored, self._targets, self._model, self._source, self._dtypes, self._names, self._ties
        return model

    def _note_for_saving(self, target: Target, dense: bool) -> None:
        for parameter, experts in target.names.items():
            if parameter in LEAVES:
                leaves = zip(LEAVES[parameter], experts[0], strict=False)
                self.saving.leaves.setdefault(target.path, {}).update(
                    (ours, name.rpartition(".")[2]) for ours, name in leaves
                )
            if dense:
                keys = [key for parts in experts for name in parts for key in self._stored.weight_keys(name)]
                tensors = {self._names.renamed(key): self._stored.tensor(key).clone() for key in keys}
                original = Dequantised(checksum(getattr(target.module, parameter)), tensors)
                self.saving.dequantised[f"{target.path}.{parameter}"] = original

    def _tie_again(self, model: Any) -> None:
        modules: dict[str, Any] = {f"{target.path}.weight": target.module for target in self._targets if target.tied}
        for key, source in self._ties.items():
            if key in modules and source in modules and modules[key].weight.device == modules[source].weight.device:
                modules[key].weight, model.all_tied_weights_keys[key] = modules[source].weight, source

    def _complete_config(self, model: Any) -> None:
        """A save has ModelOpt's layout, and no hf_quant_config.json."""
        values = self.quantization_config.to_dict()
        if values["quant_method"] != METHOD:
            values = self.saving.config(model, not quantises_activations(self._source), {}).to_dict()
        if has_fp8_kv_cache(self._source) and not has_fp8_kv_cache(Source({"quantization_config": values}, {})):
            values["kv_cache_quant_algo"] = "FP8"
        model.config.quantization_config = self.quantization_config = ModelOptConfig(**values)

    def get_state_dict_and_metadata(self, model: nn.Module) -> tuple[dict[str, Tensor], dict[str, str]]:
        return self.saving.state_dict(model), {}

    def is_serializable(self) -> bool:
        if self._unsavable:
            warnings.warn(f"a save has ModelOpt's layout, which cannot hold {self._unsavable[0]} weights", stacklevel=2)
        return not self._unsavable

    @property
    def is_trainable(self) -> bool:
        return False

    @property
    def is_compileable(self) -> bool:
        return True


def _hide_weights(target: Target) -> None:
    """They stay as plain meta tensors, which transformers may initialise but does not load.

    A buffer of their packed size lets device_map="auto" count them, and lands on the device that they belong on.
    """
    module = target.module
    for name in target.names:
        weight = getattr(module, name).detach()
        delattr(module, name)
        setattr(module, name, weight)
    module.register_buffer(_ROOM, torch.empty(packed_bytes(target), dtype=torch.uint8, device="meta"), persistent=False)


def _restore_dtypes(model: Any, dtypes: dict[str, torch.dtype], dtype: torch.dtype) -> None:
    """In a quantised checkpoint, some releases of transformers leave each renamed tensor in its stored dtype."""
    plan = model._get_dtype_plan(dtype)
    for name, tensor in model.state_dict(keep_vars=True).items():
        planned = (each for pattern, each in plan.items() if re.search(pattern.replace("*", ".*"), name))
        if tensor.is_floating_point():
            tensor.data = tensor.data.to(next(planned, dtypes.get(name, tensor.dtype)))

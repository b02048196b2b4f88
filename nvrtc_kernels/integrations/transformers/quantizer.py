"""Loading. transformers loads what is not quantised; the rest is packed afterwards, one layer at a time."""

import re
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.quantizers.base import HfQuantizer

from ...checkpoints.json_files import read_object
from ...checkpoints.schemes import quantises_activations
from ...checkpoints.sources import QUANT_FILE, Source
from ...checkpoints.stored import CALIBRATION, StoredModel
from ...errors import UnsupportedError
from ...jit import driver
from ...quant.packed import DTYPE_NAMES
from .config import METHOD, ModelOptConfig
from .layers import algorithms, install, untie
from .packing import load_target, packed_bytes
from .targets import Target, find_targets

_ROOM = "_room_for_packed_weights"


class ModelOptQuantizer(HfQuantizer):
    requires_calibration = True

    def __init__(self, quantization_config: ModelOptConfig, **options: Any) -> None:
        super().__init__(quantization_config, **options)
        self._devices: set[str] = set()
        self.calibration: dict[str, Tensor] = {}  # unused, but saved again with the model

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
        self._stored, self._model, self._dtype = StoredModel(files, self._source), model, dtype

    def update_weight_conversions(self, weight_conversions: list[Any], *_: Any) -> list[Any]:
        """The first hook that knows how the checkpoint's names map to the model's."""
        model = self._model
        self._targets = find_targets(model, self._stored, weight_conversions)
        for target in self._targets:
            untie(model, target.path)
            _hide_weights(target)
        stems = "|".join(re.escape(target.stem) for target in self._targets)
        ours = {rf"^(?:{stems})\.(?!.*bias$)", rf"\.(?:{'|'.join(CALIBRATION)})$"}
        model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), *ours}
        self._dtypes = {name: tensor.dtype for name, tensor in model.state_dict().items()}
        return weight_conversions

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        _restore_dtypes(model, self._dtypes, self._dtype)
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
        if dense:
            more = f" and {len(dense) - 1} more layers" if dense[1:] else ""
            warnings.warn(f"no kernel serves {dense[0]}{more}: dequantised to {self._dtype}", stacklevel=2)
        if self._targets and quantises_activations(self._source):
            warnings.warn(
                "this checkpoint was made for quantised activations (W4A4 or W8A8); it runs with 16-bit activations",
                stacklevel=2,
            )
        self._keep_calibration()
        if self.quantization_config.to_dict()["quant_method"] != METHOD:  # it is saved in ModelOpt's layout
            self.quantization_config = ModelOptConfig.of_layers(algorithms(model, self.calibration))
            model.config.quantization_config = self.quantization_config
        del self._stored, self._targets, self._model, self._source, self._dtypes
        return model

    def _keep_calibration(self) -> None:
        for target in self._targets:
            for path, name in target.paths().items():
                self.calibration |= {f"{path}.{leaf}": v for leaf, v in self._stored.calibration(name).items()}

    def get_state_dict_and_metadata(self, model: nn.Module) -> tuple[dict[str, Tensor], dict[str, str]]:
        return model.state_dict() | self.calibration, {}

    def is_serializable(self) -> bool:
        return True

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

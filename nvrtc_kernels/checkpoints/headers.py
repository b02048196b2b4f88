"""Quantised layers as the headers of safetensors files give them."""

import re
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open

from ..quant.formats import FORMATS, FP8_BLOCK, Format, ceil_div
from .algorithms import AWQ
from .json_files import field, read_object
from .names import canonical
from .schemes import Scheme

_WEIGHT = re.compile(r"(.+)\.(?:weight|weight_packed|qweight)")
_SCALED_BY_BYTES = {(4, "F8_E4M3"): "nvfp4"} | {
    (bits, dtype): f"mxfp{bits}" for bits in (4, 8) for dtype in ("U8", "F8_E8M0")
}
PLAIN_DTYPES = ("F64", "F32", "F16", "BF16")
SCALES = ("weight_scale", "weight_scale_inv", "scales")  # a layer's, in the several dialects
STACK = re.compile(r"(.+\.experts)\.(gate_up_proj|up_proj|down_proj)(_blocks)?")  # of all experts' codes
INDEX = "model.safetensors.index.json"
Header = dict[str, tuple[str, list[int]]]  # each tensor's dtype and shape


@dataclass(frozen=True)
class Found:
    format: str  # one of FORMATS, or the description of one that no kernel has
    n: int
    k: int

    def agrees(self, format: str, n: int, k: int) -> bool:
        """`n` may be padded to a multiple of 64, as a vocabulary is. One block's scale looks like a tensor's."""
        one_block = format == "fp8_block" and max(n, k) <= FP8_BLOCK
        same = self.format == format or (one_block and self.format == "fp8")
        return same and k == self.k and n in (self.n, self.n + -self.n % 64)


def read_header(path: Path) -> Header:
    """Reads no tensor."""
    try:
        with safe_open(path, "np") as file:
            parts = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 (it is no dict)
            return {name: (part.get_dtype(), part.get_shape()) for name, part in parts.items()}
    except (SafetensorError, OSError) as error:
        raise ValueError(f"cannot read the header of {path}: {error}") from error


def read_index(folder: Path) -> dict[str, str]:
    """Each tensor's file, if the checkpoint has an index. A copy in any other file is a stray one."""
    index: dict[str, str] = (
        field(read_object(folder / INDEX), "weight_map", dict, {}) if (folder / INDEX).exists() else {}
    )
    if not all(isinstance(file, str) for file in index.values()):
        raise ValueError(f"{folder / INDEX} must give a file's name for each tensor")
    return index


def read_headers(folder: Path, scheme: Scheme | None) -> tuple[dict[str, Found], list[str]]:
    """The layers by canonical name, and why each file that cannot be read cannot."""
    paths = sorted(folder.glob("[!.]*.safetensors"))  # macOS leaves its own data in hidden files of the same ending
    tensors, faults, index = Header(), [], {}
    try:
        index = read_index(folder)
    except ValueError as error:
        faults.append(str(error))
    listed, present = set(index.values()), {path.name for path in paths}
    if listed & present:  # otherwise the index is that of other files, such as the unquantised model's
        paths = [folder / file for file in sorted(listed) if file in present]
        faults += [f"{folder / file} is in the index, but does not exist" for file in sorted(listed - present)]
    else:
        index = {}
    for path in paths:
        try:
            tensors |= {name: each for name, each in read_header(path).items() if index.get(name) in (None, path.name)}
        except ValueError as error:
            faults.append(str(error))
    return {canonical(name): layer for name, layer in quantised_layers(tensors, scheme).items()}, faults


def quantised_layers(tensors: Header, scheme: Scheme | None) -> dict[str, Found]:
    """The tensors alone tell most formats. Integers and unusual blocks need the config's word too."""
    found = {}
    for name, (dtype, shape) in tensors.items():
        if dtype in PLAIN_DTYPES or len(shape) < 2:
            continue
        if match := _WEIGHT.fullmatch(name):
            scale = next((tensors[key] for leaf in SCALES if (key := f"{match[1]}.{leaf}") in tensors), None)
            declared, layer = scheme and FORMATS.get(scheme.format_of(canonical(match[1])) or ""), None
            if scheme and declared and scale and len(shape) == 2:
                if declared.has_block_scales:
                    layer = _blocks(dtype, shape, scale, declared)
                elif declared.whole_row and name.endswith("qweight") == bool(scheme.dialect):
                    layer = _integers(dtype, shape, scale, declared, scheme.dialect)
            found[match[1]] = layer or _identify(dtype, shape, scale)
        elif len(shape) > 2 and ".experts." in name and "scale" not in name:
            found[name] = _identify(dtype, shape, None)
    return found


def _blocks(dtype: str, shape: list[int], scale: tuple[str, list[int]], declared: Format) -> Found | None:
    grid = [ceil_div(size, side) for size, side in zip(shape, declared.block, strict=True)]
    fits = dtype == "F8_E4M3" and scale[0] in (*PLAIN_DTYPES, "U8", "F8_E8M0") and scale[1] == grid
    return Found(declared.name, *shape) if fits else None


def _integers(
    dtype: str, shape: list[int], scale: tuple[str, list[int]], declared: Format, dialect: str
) -> Found | None:
    if dtype != "I32" and (dialect or dtype != "I8"):
        return None
    per_item = 32 // declared.bits if dtype == "I32" else 1
    n, k = shape[::-1] if dialect else shape
    n, k = (n * per_item, k) if dialect == AWQ else (n, k * per_item)
    group, scales = declared.group or k, scale[1][::-1] if dialect else scale[1]
    per_tensor = not (declared.group or dialect) and scales in ([], [1])
    if scale[0] not in PLAIN_DTYPES or not n * k or k % group or not (scales == [n, k // group] or per_tensor):
        return None
    return Found(declared.name + "_f32" * bool(declared.group and scale[0] in ("F32", "F64")), n, k)


def _identify(dtype: str, shape: list[int], scale: tuple[str, list[int]] | None) -> Found:
    bits = {"U8": 4, "F8_E4M3": 8}.get(dtype)
    if bits and scale and len(shape) == 2:
        n, k, sizes = shape[0], shape[1] * 8 // bits, [size for size in scale[1] if size != 1]
        if scale[0] in PLAIN_DTYPES and bits == 8:
            blocks = [ceil_div(size, FP8_BLOCK) for size in (n, k) if size > FP8_BLOCK]
            if sizes in ([], [n], blocks):
                return Found("fp8" if sizes in ([], [n]) else "fp8_block", n, k)
        name = _SCALED_BY_BYTES.get((bits, scale[0]))
        if name and scale[1] == [n, k // FORMATS[name].group]:
            return Found(name, n, k)
    return Found(
        f"a {dtype} weight of shape {shape} with {f'{scale[0]} scales of shape {scale[1]}' if scale else 'no scales'}",
        1,
        1,
    )

#!/usr/bin/env python3
"""Quantize the seeded qwen4_exp and qwen3_vl_moe in the layouts of their published FP8, NVFP4 and
MLX copies, into tests/fixtures/quantized, with what transformers computes from the decoded weights.

Needs what make_format_fixtures.py and make_vision_fixtures.py need, and runs after both.
"""

import json
import re
import shutil
from collections.abc import Callable

import torch

# isort: split
import mlx.core as mx
from make_fixtures import write_json
from make_format_fixtures import FIXTURES, Json, Module, fp8, method, mlx, nvfp4
from make_vision_fixtures import VISION, write_expected
from safetensors.torch import load_file, save_file
from seeded_towers import SPECIAL, TEXT

MLX: Json = {"bits": 4, "group_size": 32}
Tensors = dict[str, torch.Tensor]


def pack(tensors: Tensors, quantize: Callable[[torch.Tensor], Module]) -> list[Tensors]:
    """Every matrix whose rows allow it, as it is stored and as it decodes."""
    stored, decoded = dict(tensors), dict(tensors)
    for name, weight in tensors.items():
        if weight.dim() == 2 and weight.shape[1] % 32 == 0:
            module = quantize(weight.float())
            decoded[name] = module.pop("decoded").float()
            stored |= {name.removesuffix("weight") + end: x for end, x in module.items()}
    return [stored, decoded]


def with_fp8_table(tensors: Tensors, quantize: Callable[[torch.Tensor], Module]) -> list[Tensors]:
    """The shards of the table share one scale, whatever the format of the projections."""
    shards = {name: x for name, x in tensors.items() if ".shard_" in name}
    projections = {name: x for name, x in tensors.items() if re.search(r"proj|fc\d", name)}
    stored, decoded = (tensors | some for some in pack(projections, quantize))
    scale = (torch.cat(list(shards.values())).abs().max() / 440).reshape(1)
    for name, shard in shards.items():
        stored[name] = (shard.float() / scale.float()).to(torch.float8_e4m3fn)
        stored[re.sub(r"shard_.*", "weight_scale", name)] = scale
        decoded[name] = stored[name].float() * scale.float()
    return [stored, decoded]


def as_mlx(tensors: Tensors) -> list[Tensors]:
    """Its names, its stacked experts, and its convolutions with their channels last."""
    stored, decoded = pack(tensors, lambda weight: mlx(weight, mx.bfloat16, **MLX))
    moved: dict[str, list[torch.Tensor]] = {}
    for name, tensor in sorted(stored.items()):
        for old, new in [
            (r"^model\.language_model\.", "language_model.model."),
            (r"^lm_head", "language_model.lm_head"),
            (r"^model\.visual", "vision_tower"),
            (r"shard_", "shards."),
            (r"experts\.\d+", "switch_mlp"),
        ]:
            name = re.sub(old, new, name)
        moved.setdefault(name, []).append(tensor.movedim(1, -1) if tensor.dim() > 2 else tensor)
    stacked = {name: torch.stack(x) if len(x) > 1 else x[0] for name, x in moved.items()}
    return [stacked, decoded]


def write(name: str, quantization: Json, stored: Tensors, decoded: Tensors) -> None:
    folder = FIXTURES / name
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(VISION / name.split("-")[0], folder, ignore=shutil.ignore_patterns("gguf"))
    weights = folder / "model.safetensors"
    widened = {name: x.float() if x.is_floating_point() else x for name, x in decoded.items()}
    save_file(widened, weights, {"format": "pt"})
    assert write_expected(folder, suppress_tokens=list(range(SPECIAL, TEXT["vocab_size"])))
    save_file({name: x.contiguous().clone() for name, x in stored.items()}, weights)
    config = folder / "config.json"
    write_json(config, json.loads(config.read_text()) | quantization)
    for text_file in [*folder.glob("tokenizer*"), folder / "chat_template.jinja"]:
        text_file.unlink()


def write_transposed_experts() -> None:
    stored = load_file(VISION / "qwen3_vl_moe" / "model.safetensors")
    decoded = dict(stored)
    for name in [name for name in stored if ".experts." in name]:
        module = fp8(stored[name].float(), (16, 16))
        stored |= {name: module["weight"], f"{name}_scale_inv": module["weight_scale_inv"]}
        decoded[name] = module["decoded"]
    write("qwen3_vl_moe-fp8", method("fp8", weight_block_size=[16, 16]), stored, decoded)


def main() -> None:
    torch.set_grad_enabled(False)
    tensors = load_file(VISION / "qwen4_exp" / "model.safetensors")
    blocks = with_fp8_table(tensors, lambda weight: fp8(weight, (4, 32)))
    write("qwen4_exp-fp8", method("fp8", weight_block_size=[4, 32]), *blocks)
    write("qwen4_exp-nvfp4", method("modelopt"), *with_fp8_table(tensors, nvfp4))
    write("qwen4_exp-mlx", {"quantization": MLX}, *as_mlx(tensors))
    write_transposed_experts()


if __name__ == "__main__":
    main()

#!/usr/bin/env python3
"""Write GGUF files to tests/fixtures/gguf with the gguf library: split, quantized and of each type.

Needs torch, transformers and gguf.
"""

import shutil
from typing import Any, TypeAlias

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from make_fixtures import FIXTURES, random_tokens, write_expected
from numpy.typing import NDArray
from seeded_families import named, seeded_model

Bytes: TypeAlias = NDArray[np.uint8]

# Where each type keeps its f16 scales in a block, and the scale that gives weights a deviation near 1.
SCALES = {
    Type.Q8_0: ({0: 1.0}, 1 / 74),
    Type.Q4_0: ({0: 1.0}, 1 / 4.6),
    Type.Q5_0: ({0: 1.0}, 1 / 9.2),
    Type.Q4_K: ({0: 1.0, 2: 7.5}, 1 / 260),
    Type.Q5_K: ({0: 1.0, 2: 15.5}, 1 / 530),
    Type.Q6_K: ({208: 1.0}, 1 / 1370),
}


def random_blocks(kind: Type, rows: int, columns: int, deviation: float) -> Bytes:
    """The library cannot quantize to K types, and random bytes reach every bit of a block."""
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    random = np.random.default_rng([kind, rows, columns])
    blocks = random.integers(0, 256, (rows * columns // weights, size), np.uint8)
    places, unit = SCALES[kind]
    scales = deviation * unit * random.uniform(0.5, 1.5, (len(blocks), 1))
    scales *= random.choice([-1, 1], scales.shape)
    for place, multiple in places.items():
        halves = (multiple * scales).astype(np.float16)
        blocks[:, place : place + 2] = halves.view(np.uint8)
    return blocks.reshape(rows, -1)


def interleaving(rows: int, head_width: int) -> NDArray[np.int_]:
    """For each stored row of a llama GGUF's queries or keys, its row in transformers."""
    return np.arange(rows).reshape(-1, 2, head_width // 2).transpose(0, 2, 1).ravel()


def describe(writer: Any, model: Any) -> None:
    config, rotary = model.config, model.config.rope_parameters
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(rotary["rope_theta"])
    if config.head_dim * config.num_attention_heads != config.hidden_size:
        writer.add_key_length(config.head_dim)
    if rotary["rope_type"] == "yarn":
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(rotary["factor"])
        writer.add_rope_scaling_orig_ctx_len(rotary["original_max_position_embeddings"])
    if rotary["rope_type"] == "llama3":
        embedding = model.model.rotary_emb
        unscaled, _ = embedding.compute_default_rope_parameters(config)
        writer.add_tensor("rope_freqs.weight", (unscaled / embedding.inv_freq).numpy())


def save(writer: Any) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_gguf(name: str, model: Any, types: list[Type], part_tensors: int = 0) -> None:
    """Matrices take `types` in turn. Quantized ones are random, and replace the model's own."""
    architecture = model.config.model_type
    path = FIXTURES / "gguf" / f"{name}.gguf"
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=part_tensors)
    describe(writer, model)
    names = gguf.get_tensor_name_map(
        gguf.MODEL_ARCH[architecture.upper()], model.config.num_hidden_layers
    )
    matrices = 0
    for key, weight in model.named_parameters():
        order = np.arange(len(weight))
        if architecture == "llama" and ("q_proj" in key or "k_proj" in key):
            order = interleaving(len(weight), model.config.head_dim)
        kind = types[matrices % len(types)] if weight.dim() == 2 else Type.F32
        matrices += weight.dim() == 2
        if kind in SCALES:
            rows, columns = weight.shape
            stored = random_blocks(kind, rows, columns, float(weight.std()))
            weight.data[order] = torch.from_numpy(gguf.dequantize(stored, kind))
        else:
            stored = gguf.quantize(weight.data.numpy()[order], kind)
        stored_name = names.get_name(key, try_suffixes=(".weight", ".bias"))
        assert stored_name, f"GGUF has no name for {key}"
        writer.add_tensor(stored_name, stored, raw_dtype=kind)
    save(writer)


def write_gguf_models() -> None:
    llama, qwen3 = named(["llama", "qwen3"])
    model = seeded_model(llama.settings("llama3"))
    write_gguf("llama-llama3", model, [Type.BF16], part_tensors=20)
    write_gguf("qwen3-yarn", seeded_model(qwen3.settings("yarn")), [Type.F16])

    settings = llama.settings("default") | {"num_hidden_layers": 1}
    settings |= {"hidden_size": 256, "intermediate_size": 256}
    settings |= {"attention_bias": False, "mlp_bias": False}
    model = seeded_model(settings)
    # The embedding, q, k, v, o, gate, up, down and the head.
    mixture = ["Q8_0", "Q4_K", "Q5_0", "Q6_K", "Q4_0", "Q4_K", "Q5_K", "Q4_K", "Q6_K"]
    write_gguf("llama-quantized", model, [Type[name] for name in mixture])
    decoded = FIXTURES / "decoded"
    model.save_pretrained(decoded)
    expected = FIXTURES / "gguf" / "llama-quantized.safetensors"
    write_expected(decoded, random_tokens(settings), expected)
    shutil.rmtree(decoded)


def write_gguf_types() -> None:
    """Each type beside the library's decoding of it, and one of each kind of text metadata."""
    writer = gguf.GGUFWriter(FIXTURES / "gguf" / "types.gguf", "llama")
    writer.add_custom_alignment(64)
    floats = np.random.default_rng(0).standard_normal((3, 512), np.float32)
    for kind in [Type.F32, Type.F16, Type.BF16, *SCALES]:
        if kind in SCALES:
            stored = random_blocks(kind, 3, 512, 1.0)
        else:
            stored = gguf.quantize(floats, kind)
        writer.add_tensor(kind.name, stored, raw_dtype=kind)
        writer.add_tensor(f"{kind.name}.decoded", gguf.dequantize(stored, kind))
    writer.add_tensor("other", gguf.quantize(floats, Type.TQ2_0), raw_dtype=Type.TQ2_0)

    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list(["<s>", "</s>", "<turn>", "<|eom_id|>", "é", "b", "éb"])
    writer.add_token_types([gguf.TokenType.CONTROL] * 4 + [gguf.TokenType.NORMAL] * 3)
    writer.add_token_scores([0.0, 0.0, 0.0, 0.0, -1.0, -2.0, -2.5])
    writer.add_token_merges(["é b"])
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(1)
    writer.add_eot_token_id(2)
    writer.add_add_bos_token(True)
    writer.add_chat_template(
        [{"name": name, "template": f"{name}!"} for name in ("default", "tool_use")]
    )
    writer.add_sampling_temp(0.5)
    writer.add_sampling_top_k(20)
    save(writer)


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    write_gguf_models()
    write_gguf_types()

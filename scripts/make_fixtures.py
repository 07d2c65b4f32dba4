#!/usr/bin/env python3
"""Write tests/fixtures: small seeded checkpoints, and what transformers computes from them.

Needs torch, transformers and gguf, and downloads SmolLM2-135M-Instruct.
"""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

FIXTURES = Path(__file__).resolve().parent.parent / "tests" / "fixtures"
# Enough to cross two page boundaries, every window and every original context below.
POSITIONS = 150
# Each position's likeliest tokens, whose logprobs are kept.
KEPT = 32

Json = dict[str, Any]
Bytes = NDArray[np.uint8]

COMMON: Json = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 256,
    "rms_norm_eps": 0.01,
    "eos_token_id": 2,
}
LLAMA3: Json = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN: Json = {
    "rope_type": "yarn",
    "factor": 4.0,
    "original_max_position_embeddings": 64,
}
SLIDING, FULL = "sliding_attention", "full_attention"


@dataclass(frozen=True)
class Family:
    """One set of weights, and the changes to its config that are each tested on them."""

    name: str
    dtype: torch.dtype
    config: Json
    cases: dict[str, Json]
    shard_size: str = "1GB"

    def settings(self, case: str) -> Json:
        changes = self.cases[case]
        rotary = {"rope_type": "default", "rope_theta": 5000.0}
        rotary |= changes.get("rope_parameters", {})
        own = {"model_type": self.name, **COMMON, **self.config, **changes}
        return own | {"rope_parameters": rotary}


FAMILIES = [
    Family(
        "llama",
        torch.bfloat16,
        {
            "head_dim": 64,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "intermediate_size": 64,
            "attention_bias": True,
            "mlp_bias": True,
        },
        {
            "default": {},
            "linear": {"rope_parameters": {"rope_type": "linear", "factor": 3.0}},
            "llama3": {"rope_parameters": LLAMA3},
        },
        shard_size="150KB",
    ),
    Family(
        "mistral",
        torch.float16,
        {"head_dim": 64, "sliding_window": 40},
        {
            "default": {},
            "unwindowed": {"sliding_window": None},
            "alternating": {"layer_types": [SLIDING, FULL]},
        },
    ),
    # No size here is a multiple of 16, and the head width of 24 is left to be worked out.
    Family(
        "qwen2",
        torch.float32,
        {
            "vocab_size": 101,
            "hidden_size": 72,
            "intermediate_size": 88,
            "num_attention_heads": 3,
            "tie_word_embeddings": True,
            "sliding_window": 70,
            "max_window_layers": 1,
        },
        {
            "default": {},
            "windowed": {"use_sliding_window": True},
            "yarn": {
                "rope_parameters": YARN
                | {"beta_fast": 8.0, "beta_slow": 2.0, "truncate": False}
                | {"mscale": 2.0, "mscale_all_dim": 0.5}
            },
        },
    ),
    Family(
        "qwen3",
        torch.bfloat16,
        {"head_dim": 64, "tie_word_embeddings": True},
        {
            "default": {},
            "windowed": {
                "use_sliding_window": True,
                "sliding_window": 17,
                "layer_types": [SLIDING, FULL],
                "rope_parameters": YARN | {"attention_factor": 0.8},
            },
            "yarn": {"rope_parameters": YARN},
        },
    ),
]

# Where each type keeps its f16 scales in a block, and the scale that gives weights a deviation near 1.
SCALES = {
    Type.Q8_0: ({0: 1.0}, 1 / 74),
    Type.Q4_0: ({0: 1.0}, 1 / 4.6),
    Type.Q5_0: ({0: 1.0}, 1 / 9.2),
    Type.Q4_K: ({0: 1.0, 2: 7.5}, 1 / 260),
    Type.Q5_K: ({0: 1.0, 2: 15.5}, 1 / 530),
    Type.Q6_K: ({208: 1.0}, 1 / 1370),
}

TEXT = (
    "The mill at the bend of the river ran all night in the autumn. Water turned the wheel, the "
    "wheel turned a shaft, and on the shaft sat a great iron disc that nobody was allowed to touch. "
    "When the current slackened, the disc kept the stones moving; when the current surged, it held "
    "them back. The miller's daughter, who was 12, asked what it was for, since it ground nothing. "
    '"It remembers how fast we were going," her father said. Years later she wrote the same idea as '
    "E = 0.5 * I * w**2, and built engines that ran more smoothly than any in the valley."
)


def old_spelling(settings: Json) -> Json:
    """The same config as transformers 4 wrote it."""
    old = dict(settings)
    scaling = dict(old.pop("rope_parameters"))
    old["rope_theta"] = scaling.pop("rope_theta")
    if scaling["rope_type"] != "llama3":
        scaling["type"] = scaling.pop("rope_type")
    return old | {"rope_scaling": None if scaling.get("type") == "default" else scaling}


def seeded_model(settings: Json) -> Any:
    """Weights large enough, and norms and biases uneven enough, that every part matters."""
    torch.manual_seed(0)
    factory: Any = AutoModelForCausalLM
    model = factory.from_config(AutoConfig.for_model(**settings))
    for name, weight in model.named_parameters():
        if "norm" in name:
            values = 0.5 + torch.rand(weight.shape)
        elif name.endswith("bias"):
            values = 0.3 * torch.randn(weight.shape)
        else:
            gain = 1.4 if "proj" in name else 2.0
            values = gain * torch.randn(weight.shape) / weight.shape[1] ** 0.5
        # All three float types hold these exactly, so a bf16 run errs only in its arithmetic.
        weight.data = values.bfloat16().half().float()
    return model


def logprobs(model: str | Path, tokens: torch.Tensor, dtype: torch.dtype) -> Any:
    loaded = AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
    return loaded(tokens[None, :-1]).logits[0].float().log_softmax(-1)


def write_expected(model: str | Path, tokens: torch.Tensor, path: Path) -> None:
    kept, ids = logprobs(model, tokens, torch.float32).topk(KEPT)
    rounded = logprobs(model, tokens, torch.bfloat16).gather(-1, ids)
    error = (rounded - kept).abs().mean()
    expected = {"tokens": tokens.int(), "ids": ids.int(), "logprobs": kept}
    save_file(expected | {"bf16_error": error}, path)
    print(f"{path.relative_to(FIXTURES)}: bf16 errs by {error:.4f}")


def random_tokens(settings: Json) -> torch.Tensor:
    generator = torch.Generator().manual_seed(1)
    return torch.randint(settings["vocab_size"], (POSITIONS + 1,), generator=generator)


def write_json(path: Path, value: Json) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")


def write_family(family: Family) -> None:
    folder, default = FIXTURES / family.name, family.settings("default")
    model = seeded_model(default).to(family.dtype)
    model.save_pretrained(folder, max_shard_size=family.shard_size)
    (folder / "generation_config.json").unlink()
    (folder / "cases").mkdir()
    tokens = random_tokens(default)
    for case in family.cases:
        new = family.settings(case)
        spellings = {"new": new, "old": old_spelling(new)}
        results = []
        for settings in spellings.values():
            write_json(folder / "config.json", settings)
            results.append(logprobs(folder, tokens, torch.float32))
        assert torch.equal(*results), f"the spellings of {family.name}/{case} differ"
        write_json(folder / "cases" / f"{case}.json", spellings)
        write_expected(folder, tokens, folder / "cases" / f"{case}.safetensors")
    write_json(folder / "config.json", default)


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
    llama, _, _, qwen3 = FAMILIES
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


def write_real_model() -> None:
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokens = torch.tensor(AutoTokenizer.from_pretrained(name).encode(TEXT))
    write_expected(name, tokens, FIXTURES / "smollm2.safetensors")


def main() -> None:
    torch.set_grad_enabled(False)
    for folder in ["gguf", *(family.name for family in FAMILIES)]:
        shutil.rmtree(FIXTURES / folder, ignore_errors=True)
        (FIXTURES / folder).mkdir(parents=True)
    for family in FAMILIES:
        write_family(family)
    write_gguf_models()
    write_gguf_types()
    write_real_model()


if __name__ == "__main__":
    main()

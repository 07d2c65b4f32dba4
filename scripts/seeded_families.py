"""Small seeded models of every family, and the changes to their configs that are tested."""

from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.qwen4_exp import modeling_qwen4_exp

Json = dict[str, Any]

# Blocks that no head scores above zero tie, and torch's choice among equals is unspecified.
modeling_qwen4_exp.select_topk_indices = partial(
    modeling_qwen4_exp.select_topk_indices, deterministic=True
)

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
LINEAR = "linear_attention"
HYBRID: Json = {
    "head_dim": 64,
    "layer_types": [LINEAR, FULL],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 16,
    "mtp_num_hidden_layers": 1,
}
EXPERTS: Json = {
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
}
SHARED: Json = EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 48}
# No choice can flip when every expert is chosen, so rounding is all that is left.
EVERY_EXPERT: Json = {"num_experts_per_tok": 4}
# A token sees 6 blocks of 4 positions, and the unfinished one.
QWEN4: Json = {
    **HYBRID,
    **SHARED,
    "hidden_size": 32,
    "output_gate_type": "sigmoid",
    "hc_count": 4,
    "hc_lowrank": 32,
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 32,
    "indexer_budget": 24,
    "indexer_compress_ratio": 4,
    "ple_layer_ids": [1],
    "ple_embed_dim": 128,
    "ple_conv_kernel_size": 4,
    "ngram_size": 3,
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 40,
    "make_ngram_vocab_size_divisible_by": 12,
    # More than ten, so that the order of their names is not theirs.
    "split_ngram_parts": 12,
}
TOWER: Json = {"hidden_size": 8, "intermediate_size": 8, "patch_size": 2}
GEMMA_TOWER: Json = TOWER | {"num_hidden_layers": 1, "num_attention_heads": 1}
GEMMA: Json = {"hidden_size": 32, "intermediate_size": 48, "head_dim": 32}
GEMMA4: Json = GEMMA | {
    "global_head_dim": 64,
    "sliding_window": 24,
    "final_logit_softcapping": 4.0,
    "vocab_size_per_layer_input": 96,
    "rope_parameters": {
        SLIDING: {"rope_type": "default", "rope_theta": 300.0},
        FULL: {
            "rope_type": "proportional",
            "rope_theta": 5000.0,
            "partial_rotary_factor": 0.25,
        },
    },
}


@dataclass(frozen=True)
class Family:
    """One set of weights, and the changes to its config that are each tested on them."""

    name: str
    dtype: torch.dtype
    config: Json
    cases: dict[str, Json]
    shard_size: str = "1GB"
    # The config of a vision tower, which makes the checkpoint a multimodal one.
    tower: Json | None = None
    # Whether experts are saved in two tensors, where transformers would save three for each.
    fused: bool = False

    def settings(self, case: str) -> Json:
        own = {"model_type": self.name, **COMMON, **self.config, **self.cases[case]}
        rotary = own.get("rope_parameters", {})
        if FULL not in rotary:
            rotary = {"rope_type": "default", "rope_theta": 5000.0} | rotary
        own["rope_parameters"] = rotary
        if self.tower is None:
            return own
        return {
            "model_type": own["model_type"].removesuffix("_text"),
            "text_config": own,
            "vision_config": self.tower,
        }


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
    Family(
        "qwen3_moe",
        torch.bfloat16,
        EXPERTS | {"head_dim": 64, "norm_topk_prob": True},
        {
            "default": {},
            "every_expert": {"num_experts_per_tok": 5},
            "unnormalized": {
                "norm_topk_prob": False,
                "use_sliding_window": True,
                "sliding_window": 30,
            },
        },
    ),
    Family(
        "qwen3_moe_partly_dense",
        torch.float16,
        EXPERTS
        | {"model_type": "qwen3_moe", "hidden_size": 32, "head_dim": 32}
        | {"attention_bias": True, "decoder_sparse_step": 2},
        {"default": {}, "listed": {"decoder_sparse_step": 1, "mlp_only_layers": [0]}},
        fused=True,
    ),
    Family(
        "qwen3_5",
        torch.bfloat16,
        HYBRID
        | {"model_type": "qwen3_5_text", "intermediate_size": 48}
        | {"rope_parameters": {"mrope_section": [3, 3, 2], "mrope_interleaved": True}},
        {
            "default": {},
            "yarn": {
                "layer_types": None,
                "full_attention_interval": 2,
                "rope_parameters": YARN | {"partial_rotary_factor": 0.5},
            },
        },
        tower=TOWER
        | {"depth": 1, "num_heads": 1, "out_hidden_size": 64}
        | {"num_position_embeddings": 4},
    ),
    Family(
        "qwen3_5_moe",
        torch.bfloat16,
        HYBRID | SHARED | {"model_type": "qwen3_5_moe_text", "hidden_size": 32},
        {"default": {}, "every_expert": EVERY_EXPERT},
        fused=True,
    ),
    Family(
        "qwen3_next",
        torch.bfloat16,
        HYBRID | SHARED | {"hidden_size": 32, "linear_num_value_heads": 6},
        {"default": {}, "unnormalized": {"norm_topk_prob": False}},
    ),
    Family(
        "qwen4_exp",
        torch.bfloat16,
        QWEN4 | {"model_type": "qwen4_exp_text"} | {"partial_rotary_factor": 0.25},
        {
            "default": {},
            "every_expert": EVERY_EXPERT | {"output_gate_type": "silu"},
            "every_block": {"indexer_budget": 256, "eos_token_id": [7, 2]},
        },
    ),
    Family(
        "gpt_oss",
        torch.bfloat16,
        {
            "head_dim": 64,
            "intermediate_size": 48,
            "num_local_experts": 4,
            "num_experts_per_tok": 2,
            "sliding_window": 20,
            "rope_parameters": YARN | {"truncate": False},
        },
        {"default": {}, "every_expert": EVERY_EXPERT | {"swiglu_limit": 3.0}},
    ),
    Family(
        "gemma3",
        torch.bfloat16,
        GEMMA
        | {"model_type": "gemma3_text", "num_hidden_layers": 6}
        | {"sliding_window": 24, "query_pre_attn_scalar": 32}
        | {
            "rope_parameters": {
                SLIDING: {"rope_type": "default", "rope_theta": 300.0},
                FULL: {"rope_type": "linear", "rope_theta": 5000.0, "factor": 8.0},
            }
        },
        {
            "default": {},
            "alternating": {"sliding_window_pattern": 2, "query_pre_attn_scalar": 20},
        },
        tower=GEMMA_TOWER | {"image_size": 32},
    ),
    # Like the small models: an embedding for each layer, and caches that late layers share.
    Family(
        "gemma4",
        torch.bfloat16,
        GEMMA4
        | {"model_type": "gemma4_text", "num_hidden_layers": 5}
        | {"layer_types": [SLIDING, SLIDING, FULL, SLIDING, FULL]}
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
        | {"hidden_size_per_layer_input": 16},
        {"default": {}},
        tower=GEMMA_TOWER | {"num_key_value_heads": 1, "head_dim": 8, "position_embedding_size": 4},
    ),
    # Like the large ones: fewer key heads in full layers, where they are the values too.
    Family(
        "gemma4_moe",
        torch.bfloat16,
        GEMMA4
        | {"model_type": "gemma4_text", "layer_types": [SLIDING, FULL]}
        | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True}
        | {"num_key_value_heads": 2, "num_global_key_value_heads": 1}
        | {"enable_moe_block": True, "moe_intermediate_size": 32}
        | {"num_experts": 4, "top_k_experts": 2},
        {"default": {}, "every_expert": {"top_k_experts": 4}},
    ),
]


def named(names: list[str]) -> list[Family]:
    by_name = {family.name: family for family in FAMILIES}
    return [by_name[name] for name in names]


def factory(settings: Json) -> Any:
    multimodal = "text_config" in settings
    return AutoModelForImageTextToText if multimodal else AutoModelForCausalLM


def seeded_values(family: str, name: str, shape: torch.Size) -> torch.Tensor:
    """Weights large enough, and norms and biases uneven enough, that every part matters."""
    if "hc_norm" in name:
        # As wild as the published ones, which also makes up for the mean over gated streams.
        return 2.5 * torch.randn(shape)
    if "norm" in name:
        adds_one = family.startswith(("qwen3_5", "qwen3_next", "qwen4", "gemma3"))
        offset = adds_one and "linear_attn" not in name
        # Gemma 4 leaves the scale of attention to these weights.
        gain = 0.25 if family.startswith("gemma4") and "q_norm" in name else 1.0
        return gain * (0.5 + torch.rand(shape)) - float(offset)
    if name.endswith("bias"):
        return 0.3 * torch.randn(shape)
    if name.endswith("A_log"):
        # From heads that remember a few positions to heads that remember them all.
        return torch.linspace(-5, 0, shape[0])
    if name.endswith("sinks"):
        return 3 + torch.randn(shape)
    if name.endswith(("scale", "scalar")):
        return (0.5 + torch.rand(shape)) * (4 if name.endswith("router.scale") else 1)
    gain, inputs = (1.4 if "proj" in name else 2.0), shape[-1]
    if family == "gpt_oss" and "experts" in name:
        # Enough to reach the clamp.
        gain, inputs = (4.0 if "gate_up" in name else 0.15), shape[1]
    values: torch.Tensor = gain * torch.randn(shape) / inputs**0.5
    return values


def seeded_model(settings: Json, seed: int = 0, draw: Any = seeded_values) -> Any:
    torch.manual_seed(seed)
    model = factory(settings).from_config(AutoConfig.for_model(**deepcopy(settings)))
    stored = ("layer_scalar", "_min", "_max", "std_bias", "std_scale")
    scalars = [item for item in model.named_buffers() if item[0].endswith(stored)]
    for name, weight in [*model.named_parameters(), *scalars]:
        values = draw(settings["model_type"], name, weight.shape)
        # All three float types hold these exactly, so a bf16 run errs only in its arithmetic.
        weight.data = values.bfloat16().half().float()
    return model

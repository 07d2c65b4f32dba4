"""Small models of every family that sees images, with the settings of their processors."""

from dataclasses import dataclass, field

import torch
from seeded_families import (
    COMMON,
    EXPERTS,
    FULL,
    GEMMA4,
    HYBRID,
    QWEN4,
    SHARED,
    SLIDING,
    Json,
    seeded_values,
)

# The id of the first special token.
SPECIAL = 257
PAD, END = SPECIAL, SPECIAL + 2
TEXT: Json = COMMON | {
    "vocab_size": 272,
    "hidden_size": 32,
    "intermediate_size": 32,
    "head_dim": 32,
    "max_position_embeddings": 4096,
    "eos_token_id": END,
}
# An image's tokens cannot be redrawn to avoid near ties, so every expert is chosen.
ALL_CHOSEN: Json = {"num_experts": 3, "num_experts_per_tok": 3}
# The sections end before the frequencies do, and at different places.
SPATIAL: Json = {
    "rope_type": "default",
    "rope_theta": 50.0,
    "mrope_section": [4, 2, 1],
    "mrope_interleaved": True,
}
QWEN_TOWER: Json = {
    "depth": 2,
    "hidden_size": 24,
    "num_heads": 2,
    "intermediate_size": 40,
    "patch_size": 4,
    "out_hidden_size": 32,
    "num_position_embeddings": 25,
    "deepstack_visual_indexes": [],
}
QWEN_PROCESSOR: Json = {
    "processor_class": "Qwen3VLProcessor",
    "image_processor_type": "Qwen2VLImageProcessor",
    "patch_size": 4,
    "merge_size": 2,
    "size": {"shortest_edge": 1024, "longest_edge": 4500},
    "image_mean": [0.4, 0.5, 0.6],
    "image_std": [0.3, 0.5, 0.4],
}
GEMMA4_TOWER: Json = {
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "patch_size": 2,
    "position_embedding_size": 96,
}
GEMMA4_PROCESSOR: Json = {
    "processor_class": "Gemma4Processor",
    "image_processor": {
        "image_processor_type": "Gemma4ImageProcessor",
        "patch_size": 2,
        "max_soft_tokens": 70,
        "image_mean": [0.0] * 3,
        "image_std": [1.0] * 3,
    },
    "feature_extractor": {"feature_extractor_type": "Gemma4AudioFeatureExtractor"},
    "video_processor": {"video_processor_type": "Gemma4VideoProcessor"},
}


def values_with_tower(family: str, name: str, shape: torch.Size) -> torch.Tensor:
    """As `seeded_values`, with plain norms, convolutions and bounds that suit a tower."""
    if name.endswith("bias"):
        return 0.3 * torch.randn(shape)
    if name.endswith(("_min", "_max")):
        # The first layer's products clamp their inputs alike, and later ones do not.
        alike = ".0." in name and "input" in name
        bound = torch.tensor(1.5) if alike else 1 + torch.rand(shape)
        return -bound if name.endswith("_min") else bound
    if len(shape) > 3:
        flat = torch.Size([shape[0], shape[1:].numel()])
        return seeded_values(family, name, flat).view(shape)
    in_tower = "visual" in name or "vision_tower" in name
    return seeded_values("" if in_tower and family != "gemma4" else family, name, shape)


@dataclass(frozen=True)
class Seeing:
    name: str
    model_type: str
    architecture: str
    text: Json
    tower: Json
    processor_files: dict[str, Json]
    # What the template writes for an image.
    marker: str
    # The tokens that open an image, stand for it and close it, by their keys in the config.
    framing: dict[str, str]
    # Tokens that the processor asks the tokenizer for.
    named_tokens: dict[str, str] = field(default_factory=dict)
    outer: Json = field(default_factory=dict)

    @property
    def special_tokens(self) -> list[str]:
        own = [*self.framing.values(), *self.named_tokens.values()]
        # Transformers adds these to a tokenizer that lacks them.
        own += ["<|endoftext|>", "<|video|>"]
        # The converter cuts Gemma's embedding to the size of the vocabulary.
        spare = [f"<spare{index}>" for index in range(TEXT["vocab_size"])]
        tokens = dict.fromkeys(["<pad>", "<|im_start|>", "<|im_end|>", *own, *spare])
        return list(tokens)[: TEXT["vocab_size"] - SPECIAL]

    def settings(self) -> Json:
        ids = {
            key: SPECIAL + self.special_tokens.index(token) for key, token in self.framing.items()
        }
        return {
            "architectures": [self.architecture],
            "model_type": self.model_type,
            "text_config": TEXT | self.text,
            "vision_config": self.tower,
            **ids,
            **self.outer,
        }


def qwen(name: str, kind: str, text: Json, tower: Json, partial: float) -> Seeing:
    rotary = SPATIAL | ({"partial_rotary_factor": partial} if partial < 1 else {})
    return Seeing(
        name,
        name,
        f"{kind}ForConditionalGeneration",
        text | {"head_dim": 32, "rope_parameters": rotary, "mtp_num_hidden_layers": 0},
        QWEN_TOWER | tower,
        {"preprocessor_config.json": QWEN_PROCESSOR},
        "<|vision_start|><|image_pad|><|vision_end|>",
        {
            "vision_start_token_id": "<|vision_start|>",
            "image_token_id": "<|image_pad|>",
            "vision_end_token_id": "<|vision_end|>",
            "video_token_id": "<|video_pad|>",
        },
        outer={"tie_word_embeddings": False},
    )


def gemma4(name: str, text: Json, tower: Json) -> Seeing:
    tokens = {"boi_token": "<|image>", "image_token": "<|image|>", "eoi_token": "<image|>"}
    sound = {"boa_token": "<|audio>", "audio_token": "<|audio|>", "eoa_token": "<audio|>"}
    return Seeing(
        name,
        "gemma4",
        "Gemma4ForConditionalGeneration",
        GEMMA4 | {"layer_types": [SLIDING, FULL], "pad_token_id": PAD} | text,
        GEMMA4_TOWER | tower,
        {"processor_config.json": GEMMA4_PROCESSOR},
        "<|image|>",
        {f"{key}_id": token for key, token in tokens.items()},
        tokens | sound,
    )


GEMMA3_TOKENS = {
    "boi_token": "<start_of_image>",
    "image_token": "<image_soft_token>",
    "eoi_token": "<end_of_image>",
}
SEEING = [
    qwen("qwen3_5", "Qwen3_5", HYBRID, {}, 0.5),
    qwen("qwen3_5_moe", "Qwen3_5Moe", HYBRID | SHARED | ALL_CHOSEN, {"depth": 1}, 0.5),
    qwen(
        "qwen3_vl",
        "Qwen3VL",
        {"num_hidden_layers": 3},
        {"depth": 3, "deepstack_visual_indexes": [0, 1]},
        1,
    ),
    qwen(
        "qwen3_vl_moe",
        "Qwen3VLMoe",
        EXPERTS | ALL_CHOSEN | {"moe_intermediate_size": 48},
        {"deepstack_visual_indexes": [1]},
        1,
    ),
    qwen("qwen4_exp", "Qwen4Exp", QWEN4 | ALL_CHOSEN, {"depth": 1}, 0.5),
    # Its head is as wide as the published ones.
    Seeing(
        "gemma3",
        "gemma3",
        "Gemma3ForConditionalGeneration",
        {"num_hidden_layers": 6, "sliding_window": 24, "query_pre_attn_scalar": 32},
        {"hidden_size": 72, "num_attention_heads": 1, "intermediate_size": 24}
        | {"num_hidden_layers": 1, "image_size": 48, "patch_size": 4}
        | {"vision_use_head": False},
        {
            "preprocessor_config.json": {
                "processor_class": "Gemma3Processor",
                "image_processor_type": "Gemma3ImageProcessor",
                "size": {"height": 48, "width": 48},
                "image_mean": [0.5] * 3,
                "image_std": [0.5] * 3,
                "do_pan_and_scan": None,
            },
            "processor_config.json": {
                "processor_class": "Gemma3Processor",
                "image_seq_length": 36,
            },
        },
        "<start_of_image>",
        {f"{key}_index": token for key, token in GEMMA3_TOKENS.items()},
        GEMMA3_TOKENS,
        {"mm_tokens_per_image": 36},
    ),
    # Like the small models: causal, with an embedding for each layer and clipped products.
    gemma4(
        "gemma4",
        {"hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": 272},
        {"num_key_value_heads": 1, "head_dim": 16, "use_clipped_linears": True},
    ),
    # Like the large ones: both ways in sliding layers, and standardized.
    gemma4(
        "gemma4_moe",
        {"hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"}
        | {"enable_moe_block": True, "moe_intermediate_size": 32}
        | {"num_experts": 2, "top_k_experts": 2},
        {"num_key_value_heads": 2, "head_dim": 72, "standardize": True} | {"num_hidden_layers": 1},
    ),
]

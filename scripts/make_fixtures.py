#!/usr/bin/env python3
"""Write small seeded checkpoints to tests/fixtures, and what transformers computes from them.

    make_fixtures.py [FAMILY...]

Needs torch and transformers. Without names it writes all, and downloads SmolLM2-135M-Instruct.
"""

import json
import shutil
import sys
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from seeded_families import (
    FAMILIES,
    FULL,
    SLIDING,
    Family,
    Json,
    factory,
    named,
    seeded_model,
)
from seeded_heads import add_head
from transformers import AutoConfig, AutoTokenizer
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

FIXTURES = Path(__file__).resolve().parent.parent / "tests" / "fixtures"
# Enough to cross two page boundaries, DeltaNet's chunks, every window and original context.
POSITIONS = 150
# Each position's likeliest tokens, whose logprobs are kept.
KEPT = 32
# The least by which a chosen expert's score beats the others: several times what rounding moves it.
MARGIN = 0.25
# Where a model with n-grams gets end tokens, after which those start afresh.
END_POSITIONS = [20, 33, 34, 63, 90, 110]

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
    if "text_config" in settings:
        return settings | {"text_config": old_spelling(settings["text_config"])}
    old = dict(settings)
    scaling = dict(old.pop("rope_parameters"))
    if FULL in scaling:
        old["rope_local_base_freq"] = scaling[SLIDING]["rope_theta"]
        scaling = dict(scaling[FULL])
    elif scaling["rope_type"] != "llama3":
        scaling["type"] = scaling.pop("rope_type")
    old["rope_theta"] = scaling.pop("rope_theta")
    return old | {"rope_scaling": None if scaling.get("type") == "default" else scaling}


def spellings(settings: Json) -> dict[str, Json]:
    if not settings["model_type"].startswith("gemma4"):
        return {"new": settings, "old": old_spelling(settings)}
    # Transformers now writes out the sizes of each of its full layers.
    saved = AutoConfig.for_model(**json.loads(json.dumps(settings))).to_json_string()
    return {"new": json.loads(saved), "old": settings}


def load(model: str | Path, dtype: torch.dtype) -> Any:
    settings = AutoConfig.from_pretrained(model).to_dict()
    return factory(settings).from_pretrained(model, dtype=dtype)


def logprobs(model: str | Path, tokens: torch.Tensor, dtype: torch.dtype) -> Any:
    return load(model, dtype)(tokens[None, :-1]).logits[0].float().log_softmax(-1)


def without_near_ties(folder: Path, tokens: torch.Tensor) -> torch.Tensor:
    """Redraws tokens until rounding cannot flip a choice of experts. One early flip would move all
    later positions, and whether a run has it is luck."""
    model, tokens = load(folder, torch.float32), tokens.clone()
    tied: list[int] = []
    fixed = END_POSITIONS if hasattr(model.config, "ple_layer_ids") else []

    def note_ties(router: Any, _: Any, output: Any) -> None:
        scores, chosen = output[0], output[2].shape[-1]
        if chosen < scores.shape[-1]:
            # Gemma's router gives probabilities.
            scores = scores.log() if "Gemma" in type(router).__name__ else scores
            last, next_best = scores.topk(chosen + 1).values.T[-2:]
            tied.extend((last - next_best < MARGIN).nonzero()[:, 0].tolist())

    for module in model.modules():
        if type(module).__name__.endswith("Router"):
            module.register_forward_hook(note_ties)
    torch.manual_seed(2)
    model(tokens[None, :-1])
    while tied:
        position = min(tied)
        while position in fixed:
            position -= 1
        tokens[position] = torch.randint(model.get_input_embeddings().num_embeddings, ())
        tied.clear()
        model(tokens[None, :-1])
    return tokens


def write_expected(model: str | Path, tokens: torch.Tensor, path: Path) -> None:
    kept, ids = logprobs(model, tokens, torch.float32).topk(KEPT)
    rounded = logprobs(model, tokens, torch.bfloat16).gather(-1, ids)
    error = (rounded - kept).abs().mean()
    expected = {"tokens": tokens.int(), "ids": ids.int(), "logprobs": kept}
    save_file(expected | {"bf16_error": error}, path)
    print(f"{path.relative_to(FIXTURES)}: bf16 errs by {error:.4f}")


def random_tokens(settings: Json) -> torch.Tensor:
    generator = torch.Generator().manual_seed(1)
    vocabulary = settings.get("text_config", settings)["vocab_size"]
    tokens = torch.randint(vocabulary, (POSITIONS + 1,), generator=generator)
    if "ple_layer_ids" in settings:
        tokens[END_POSITIONS] = settings["eos_token_id"]
    return tokens


def write_json(path: Path, value: Json | list[Json]) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")


def write_family(family: Family) -> None:
    folder, default = FIXTURES / family.name, family.settings("default")
    shutil.rmtree(folder, ignore_errors=True)
    model = seeded_model(default).to(family.dtype)
    model.save_pretrained(
        folder, max_shard_size=family.shard_size, save_original_format=not family.fused
    )
    (folder / "generation_config.json").unlink()
    (folder / "cases").mkdir()
    for case in family.cases:
        configs = spellings(family.settings(case))
        write_json(folder / "config.json", configs["new"])
        tokens = without_near_ties(folder, random_tokens(default))
        results = []
        for settings in configs.values():
            write_json(folder / "config.json", settings)
            results.append(logprobs(folder, tokens, torch.float32))
        assert torch.equal(*results), f"the spellings of {family.name}/{case} differ"
        write_json(folder / "cases" / f"{case}.json", configs)
        write_expected(folder, tokens, folder / "cases" / f"{case}.safetensors")
    write_json(folder / "config.json", default)
    if "mtp_num_hidden_layers" in family.config:
        text = add_head(load(folder, torch.float32), folder)
        if "ple_layer_ids" in family.config:
            write_expected(folder, text, folder / "cases" / "drafted.safetensors")


def write_mxfp4() -> None:
    """gpt-oss as it ships. Random blocks replace its experts, and every expert is chosen."""
    folder, (family,) = FIXTURES / "gpt_oss_mxfp4", named(["gpt_oss"])
    settings = family.settings("every_expert") | {"swiglu_limit": 7.0}
    settings |= {"hidden_size": 32, "intermediate_size": 64}
    model = seeded_model(settings).bfloat16()
    tensors = model.state_dict()
    for name, weight in model.named_parameters():
        if weight.dim() == 3:
            experts, inputs, outputs = weight.shape
            shape = (experts, outputs, inputs // 32)
            blocks = torch.randint(256, (*shape, 16)).byte()
            # The codes have a deviation near three.
            exponent = 127 + int((weight.std() / 3).log2().round())
            scales = torch.randint(exponent - 1, exponent + 1, shape).byte()
            del tensors[name]
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            weight.data = convert_moe_packed_tensors(blocks, scales)
    model.save_pretrained(folder)
    write_expected(folder, random_tokens(settings), folder / "expected.safetensors")
    (folder / "generation_config.json").unlink()
    save_file(tensors, folder / "model.safetensors")
    quantized = {"quantization_config": {"quant_method": "mxfp4"}}
    write_json(folder / "config.json", settings | quantized)


def write_real_model() -> None:
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokens = torch.tensor(AutoTokenizer.from_pretrained(name).encode(TEXT))
    write_expected(name, tokens, FIXTURES / "smollm2.safetensors")


def main(names: list[str]) -> None:
    torch.set_grad_enabled(False)
    for family in named(names) or FAMILIES:
        write_family(family)
    if not names:
        write_mxfp4()
        write_real_model()


if __name__ == "__main__":
    main(sys.argv[1:])

#!/usr/bin/env python3
"""Write small seeded models with vision towers to tests/fixtures/vision, and what transformers
makes of a message with two images.

    make_vision_fixtures.py LLAMA_CPP_CHECKOUT [FAMILY...]

Needs torch, torchvision, transformers, and what llama.cpp's converter needs.
"""

import shutil
import sys
from pathlib import Path
from typing import Any

import torch
from convert_fixtures import import_converter
from make_fixtures import FIXTURES, load, write_json
from PIL import Image
from safetensors.torch import load_file, save_file
from seeded_families import Json, seeded_model
from seeded_towers import SEEING, Seeing, values_with_tower
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoProcessor

VISION = FIXTURES / "vision"
# Widths and heights, which no processor keeps.
IMAGES = {"wide.png": (93, 50), "tall.png": (19, 37)}
# The first image covers position 64, where prompts are cut.
CONTENT: list[Json] = [
    {"type": "text", "text": "Here is a picture of a mill wheel: "},
    {"type": "image", "path": "wide.png"},
    {"type": "text", "text": "\nAnd another"},
    {"type": "image", "path": "tall.png"},
    {"type": "text", "text": "Compare."},
]
TEMPLATE = """\
{%- for message in messages -%}
{{- '<|im_start|>' + message.role + '\\n' -}}
{%- if message.content is string -%}
{{- message.content -}}
{%- else -%}
{%- for part in message.content -%}
{{- part.text if part.type == 'text' else 'MARKER' -}}
{%- endfor -%}
{%- endif -%}
{{- '<|im_end|>\\n' -}}
{%- endfor -%}
{%- if add_generation_prompt -%}
{{- '<|im_start|>assistant\\n' -}}
{%- endif -%}
"""
REPLY_TOKENS = 24
KEPT = 16


def write_images() -> None:
    """Waves with some noise, so that both the filter and the place of each pixel matter."""
    torch.manual_seed(4)
    for name, (width, height) in IMAGES.items():
        places = torch.cartesian_prod(torch.arange(height), torch.arange(width)).float()
        waves = (places @ (0.25 * torch.randn(2, 3))).sin()
        levels = 128 + 90 * waves + 12 * torch.randint(-3, 4, waves.shape)
        Image.fromarray(levels.view(height, width, 3).byte().numpy()).save(VISION / name)


def write_text_files(family: Seeing, folder: Path) -> None:
    """A token for each byte, one for a blank line, and then the special ones."""
    words = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ĊĊ"]
    vocabulary = {word: index for index, word in enumerate(words)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("Ċ", "Ċ")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(family.special_tokens)
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    named = {"eos_token": "<|im_end|>", "pad_token": "<pad>"} | family.named_tokens
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "TokenizersBackend"} | named)
    (folder / "chat_template.jinja").write_text(TEMPLATE.replace("MARKER", family.marker))
    for name, settings in family.processor_files.items():
        write_json(folder / name, settings)


def as_published(family: Seeing, path: Path) -> None:
    """Transformers saves two families otherwise than their makers did."""
    tensors = {}
    for name, tensor in load_file(path).items():
        if family.name == "gemma3":
            name = name.replace("vision_tower.", "vision_tower.vision_model.")
        is_expert = family.name == "qwen3_vl_moe" and ".experts." in name
        tensors[name] = tensor.mT.contiguous() if is_expert else tensor
    save_file(tensors, path, {"format": "pt"})


def resized_pixels(processor: Any, image: Image.Image) -> torch.Tensor:
    """What the processor holds between resizing an image and scaling its levels."""
    seen, rescale = [], processor.rescale_and_normalize

    def note(pixels: torch.Tensor, *settings: Any) -> Any:
        seen.append(pixels.reshape(pixels.shape[-3:]).permute(1, 2, 0).contiguous())
        return rescale(pixels, *settings)

    processor.rescale_and_normalize = note
    processor(image)
    del processor.rescale_and_normalize
    return seen[0]


def extended(inputs: Json, tokens: torch.Tensor) -> Json:
    """The processor's output, for the prompt and some of the reply."""
    added = tokens.shape[1] - inputs["input_ids"].shape[1]
    types = {
        key: torch.nn.functional.pad(value, (0, added))
        for key, value in inputs.items()
        if key.endswith("token_type_ids")
    }
    return inputs | types | {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}


def write_expected(folder: Path, **sampling: Any) -> bool:
    """Fails if the reply holds a special token."""
    factory: Any = AutoProcessor
    processor, model = factory.from_pretrained(folder), load(folder, torch.float32)
    images = [Image.open(VISION / name) for name in IMAGES]
    messages = [{"role": "user", "content": CONTENT}]
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = dict(processor(images=[images], text=[text], return_tensors="pt"))
    length = inputs["input_ids"].shape[1]
    reply = model.generate(
        **inputs,
        max_new_tokens=REPLY_TOKENS,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
        **sampling,
    )
    if reply.sequences[0, length:].max() >= processor.tokenizer.vocab_size:
        return False

    whole = extended(inputs, reply.sequences)
    logits = model(**whole, use_cache=False).logits[0, :-1]
    decoded = torch.cat(reply.logits)
    assert torch.allclose(logits[length - 1 :], decoded, atol=1e-3), "decode differs"
    kept, ids = torch.cat([logits[: length - 1], decoded]).log_softmax(-1).topk(KEPT)
    rounded = load(folder, torch.bfloat16)(**whole).logits[0, :-1].float().log_softmax(-1)
    error = (rounded.gather(-1, ids) - kept).abs().mean()

    tokens = reply.sequences[0]
    coordinates = torch.arange(len(tokens)).expand(3, -1)
    if hasattr(model.model, "get_rope_index"):
        coordinates = model.model.get_rope_index(**whole)[0][:, 0]
    in_image = (tokens == model.config.image_token_id).int()
    numbers = {
        "tokens": tokens,
        "prompt_length": torch.tensor(length),
        "image_starts": (in_image.diff() == 1).nonzero()[:, 0] + 1,
        "coordinates": coordinates.T,
        "ids": ids,
    }
    expected = {name: value.int().contiguous() for name, value in numbers.items()}
    for index, image in enumerate(images):
        expected[f"pixels.{index}"] = resized_pixels(processor.image_processor, image)
    expected |= {"logprobs": kept, "bf16_error": error}
    save_file(expected, folder / "expected.safetensors")
    assert in_image[63] and in_image[64]
    print(f"{folder.name}: {len(tokens)} tokens, bf16 errs by {error:.4f}")
    return True


def convert(checkout: str, family: Seeing, folder: Path) -> None:
    conversion, gguf = import_converter(checkout)
    (folder / "gguf").mkdir()
    for name, is_tower in [("model", False), ("mmproj", True)]:
        output = folder / "gguf" / f"{name}.gguf"
        converter = conversion.get_model_class(family.architecture, mmproj=is_tower)
        converter.no_mtp = True
        model = converter(folder, gguf.LlamaFileType.MOSTLY_BF16, output, model_name=name)
        # It knows tokenizers by their hashes, and expects each family's own kind.
        model.get_vocab_base_pre = lambda _: "gpt-2"
        model.set_vocab = getattr(model, "_set_vocab_gpt2", None)
        model.write()


def write_family(checkout: str, family: Seeing) -> None:
    folder, settings = VISION / family.name, family.settings()
    for seed in range(100):
        shutil.rmtree(folder, ignore_errors=True)
        seeded_model(settings, seed, values_with_tower).bfloat16().save_pretrained(
            folder, save_original_format=family.name != "qwen3_vl_moe"
        )
        as_published(family, folder / "model.safetensors")
        (folder / "generation_config.json").unlink()
        write_json(folder / "config.json", settings)
        write_text_files(family, folder)
        if write_expected(folder):
            return convert(checkout, family, folder)
    raise RuntimeError(f"no seed gives {family.name} a reply of plain text")


def main(checkout: str, *names: str) -> None:
    torch.set_grad_enabled(False)
    VISION.mkdir(exist_ok=True)
    write_images()
    write_json(VISION / "messages.json", [{"role": "user", "content": CONTENT}])
    for family in SEEING:
        if family.name in names or not names:
            write_family(checkout, family)


if __name__ == "__main__":
    main(*sys.argv[1:])

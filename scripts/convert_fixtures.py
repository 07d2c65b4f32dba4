#!/usr/bin/env python3
"""Convert the seeded checkpoints with llama.cpp's converter, into tests/fixtures/converted.

    convert_fixtures.py LLAMA_CPP_CHECKOUT [FAMILY...]

Needs what that converter needs. The files hold the same weights, and no tokenizer.
"""

import importlib
import json
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

FIXTURES = Path(__file__).resolve().parent.parent / "tests" / "fixtures"
# The converter goes by the name of the class.
CLASSES = {
    "qwen3_moe": "Qwen3MoeForCausalLM",
    "qwen3_5": "Qwen3_5ForConditionalGeneration",
    "qwen3_5_moe": "Qwen3_5MoeForCausalLM",
    "qwen3_next": "Qwen3NextForCausalLM",
    "qwen4_exp": "Qwen4ExpForCausalLM",
    "gpt_oss": "GptOssForCausalLM",
    "gpt_oss_mxfp4": "GptOssForCausalLM",
    "gemma3": "Gemma3ForConditionalGeneration",
    "gemma4": "Gemma4ForConditionalGeneration",
    "gemma4_moe": "Gemma4ForCausalLM",
}


def convert(conversion: Any, gguf: Any, family: str, folder: Path) -> None:
    config = json.loads((FIXTURES / family / "config.json").read_text())
    config["architectures"] = [CLASSES[family]]
    (folder / "config.json").write_text(json.dumps(config))
    shutil.copy(FIXTURES / family / "model.safetensors", folder)
    # It cuts Gemma's embedding to the size of the vocabulary.
    words = list(range(config.get("text_config", config)["vocab_size"]))
    tokenizer = {"model": {"vocab": words}, "added_tokens": []}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))

    output = FIXTURES / "converted" / f"{family}.gguf"
    converter = conversion.get_model_class(CLASSES[family])
    model = converter(folder, gguf.LlamaFileType.MOSTLY_BF16, output, model_name=family)
    model.set_vocab = lambda: None
    model.write()


def import_converter(checkout: str) -> list[Any]:
    sys.path[:0] = [checkout, f"{checkout}/gguf-py"]
    return [importlib.import_module(name) for name in ["conversion", "gguf"]]


def main(checkout: str, *names: str) -> None:
    conversion, gguf = import_converter(checkout)
    (FIXTURES / "converted").mkdir(exist_ok=True)
    for family in names or CLASSES:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch) / family
            folder.mkdir()
            convert(conversion, gguf, family, folder)


if __name__ == "__main__":
    main(*sys.argv[1:])

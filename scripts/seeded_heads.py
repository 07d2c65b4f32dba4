"""Qwen's multi-token-prediction head, which transformers does not run, out of its own layers.

The wiring is that of llama.cpp: at each position the head reads that position's token and the
model's normed hidden state from the position before, or zeros at the start. Its further drafts
read its own normed output instead. Where the residual is several streams, both are those streams
as they enter the last mixer.
"""

from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from seeded_families import seeded_values
from transformers.masking_utils import create_compression_mask

POSITIONS = 100
# How many drafts in a row are recorded at each position.
DEPTH = 3


class Head(torch.nn.Module):  # type: ignore[misc,unused-ignore]
    """Its parameters have the names that checkpoints give them below `mtp.`."""

    def __init__(self, text_model: Any) -> None:
        super().__init__()
        self.add_modules(text_model, text_model.config.hidden_size)
        torch.manual_seed(3)
        for name, weight in self.named_parameters():
            values = seeded_values(text_model.config.model_type, name, weight.shape)
            weight.data = values.bfloat16().float()

    def add_modules(self, text_model: Any, width: int) -> None:
        self.fc = torch.nn.Linear(2 * width, width, False)
        self.pre_fc_norm_embedding = deepcopy(text_model.norm)
        self.pre_fc_norm_hidden = deepcopy(text_model.norm)
        self.layers = torch.nn.ModuleList([deepcopy(text_model.layers[-1])])
        self.norm = deepcopy(text_model.norm)

    def hidden(self, model: Any, tokens: list[int]) -> Any:
        return model.get_decoder()(torch.tensor([tokens])).last_hidden_state[0]

    def logits(self, model: Any, hidden: torch.Tensor) -> Any:
        return model.lm_head(hidden)

    def forward(self, model: Any, tokens: list[int], hidden: torch.Tensor) -> Any:
        text_model, count = model.get_decoder(), len(tokens)
        embedded = text_model.embed_tokens(torch.tensor(tokens))
        normed = [self.pre_fc_norm_embedding(embedded), self.pre_fc_norm_hidden(hidden)]
        joined = self.fc(torch.cat(normed, -1))[None]
        rotation = text_model.rotary_emb(joined, torch.arange(count)[None])
        mask = torch.full((1, 1, count, count), -torch.inf).triu(1)
        return self.norm(self.layers[0](joined, rotation, attention_mask=mask))[0]


class StreamsHead(Head):
    def add_modules(self, text_model: Any, width: int) -> None:
        mixer = text_model.hyper_connection_mixer
        self.fc_embedding = torch.nn.Linear(width, width, False)
        self.fc_hidden = torch.nn.Linear(width, width, False)
        self.pre_fc_norm_embedding = type(mixer.hc_norm)(width, eps=mixer.hc_norm.eps)
        self.pre_fc_norm_hidden = deepcopy(mixer.hc_norm)
        self.layers = torch.nn.ModuleList([deepcopy(text_model.layers[-1])])
        self.hyper_connection_mixer = deepcopy(mixer)

    def hidden(self, model: Any, tokens: list[int]) -> Any:
        seen, mixer = [], model.get_decoder().hyper_connection_mixer
        with mixer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
            super().hidden(model, tokens)
        return seen[0][0]

    def logits(self, model: Any, hidden: torch.Tensor) -> Any:
        return model.lm_head(self.hyper_connection_mixer(hidden))

    def forward(self, model: Any, tokens: list[int], hidden: torch.Tensor) -> Any:
        text_model, count = model.get_decoder(), len(tokens)
        embedded = text_model.embed_tokens(torch.tensor(tokens))
        token = self.fc_embedding(self.pre_fc_norm_embedding(embedded))
        streams = self.pre_fc_norm_hidden(hidden).view(count, -1, token.shape[-1])
        joined = (self.fc_hidden(streams) + token[:, None]).view(1, count, -1)
        rotation = text_model.rotary_emb(joined, torch.arange(count)[None, None])
        mask = create_compression_mask(
            config=text_model.config, inputs_embeds=joined, attention_mask=None, cache=None
        )
        return self.layers[0](joined, rotation, attention_mask=mask)[0]


def hidden_before(model: Any, head: Head, tokens: list[int]) -> torch.Tensor:
    hidden = head.hidden(model, tokens)
    return torch.cat([torch.zeros_like(hidden[:1]), hidden[:-1]])


def greedy_drafts(model: Any, head: Head, tokens: list[int]) -> list[int]:
    hidden, drafts = hidden_before(model, head, tokens), list[int]()
    for _ in range(DEPTH):
        output = head(model, tokens + drafts, hidden)[-1:]
        drafts.append(int(head.logits(model, output).argmax()))
        hidden = torch.cat([hidden, output])
    return drafts


def add_head(model: Any, folder: Path) -> torch.Tensor:
    """Adds a head to the checkpoint of `model`, and records what it makes of a text in which each
    number of its drafts is right in turn. Returns that text."""
    kind = StreamsHead if hasattr(model.config, "hc_count") else Head
    head, path = kind(model.get_decoder()), folder / "model.safetensors"
    tensors = {f"mtp.{name}": x.bfloat16() for name, x in head.state_dict().items()}
    save_file(load_file(path) | tensors, path, {"format": "pt"})

    tokens, right = [5], 0
    while len(tokens) < POSITIONS:
        other = int(torch.randint(model.lm_head.out_features, ()))
        tokens += [*greedy_drafts(model, head, tokens)[:right], other]
        right = (right + 1) % (DEPTH + 1)
    hidden = hidden_before(model, head, tokens)
    ends = range(1, len(tokens) + 1)
    drafts = [greedy_drafts(model, head, tokens[:end]) for end in ends]
    expected = {
        "tokens": torch.tensor(tokens).int(),
        "hidden": hidden,
        "logits": head.logits(model, head(model, tokens, hidden)),
        "drafts": torch.tensor(drafts).int(),
    }
    save_file(expected, folder / "cases" / "head.safetensors")
    return torch.tensor(tokens)

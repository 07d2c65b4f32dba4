"""What the tests ask of the model, whichever SDK they ask through."""

from typing import Any, Literal

import pydantic

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT = 2048
API_KEY = "test-key"

QUESTION = "What is the capital of France?"
TOO_LONG = "word " * CONTEXT


class Place(pydantic.BaseModel):
    """Small enough that a model of this size can only finish it."""

    model_config = pydantic.ConfigDict(extra="forbid")
    city: Literal["Paris", "Rome"]
    capital: bool


PLACE: dict[str, Any] = Place.model_json_schema()

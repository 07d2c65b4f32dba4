"""Messages through the `anthropic` SDK."""

from typing import Any

import anthropic
import pytest
from common import MODEL, PLACE, QUESTION, TOO_LONG, Place

GREEDY: dict[str, Any] = {"model": MODEL, "max_tokens": 100, "extra_body": {"temperature": 0}}
ASKED: Any = [{"role": "user", "content": QUESTION}]


def test_models(claude: anthropic.Anthropic) -> None:
    assert [model.display_name for model in claude.models.list()] == [MODEL]


def test_a_message_is_the_same_streamed_and_whole(claude: anthropic.Anthropic) -> None:
    whole = claude.messages.create(messages=ASKED, system="Be brief.", **GREEDY)
    assert whole.stop_reason == "end_turn" and "Paris" in whole.content[0].text
    with claude.messages.stream(messages=ASKED, system="Be brief.", **GREEDY) as stream:
        assert "".join(stream.text_stream) == whole.content[0].text
        assert stream.get_final_message().usage.output_tokens == whole.usage.output_tokens


def test_a_stop_sequence_is_named(claude: anthropic.Anthropic) -> None:
    reply = claude.messages.create(messages=ASKED, stop_sequences=["Paris"], **GREEDY)
    assert (reply.stop_reason, reply.stop_sequence) == ("stop_sequence", "Paris")


def test_structured_output(claude: anthropic.Anthropic) -> None:
    reply = claude.messages.parse(messages=ASKED, output_format=Place, **GREEDY)
    assert isinstance(reply.parsed_output, Place)


def test_tool_round_trip_and_its_token_counts(claude: anthropic.Anthropic) -> None:
    tools: Any = [{"name": "weather", "description": "The weather", "input_schema": PLACE}]
    choice: Any = {"type": "tool", "name": "weather"}
    with claude.messages.stream(
        messages=ASKED, tools=tools, tool_choice=choice, **GREEDY
    ) as stream:
        first = stream.get_final_message()
    [call] = first.content
    assert first.stop_reason == "tool_use" and call.type == "tool_use"
    Place.model_validate(call.input)

    result = {"type": "tool_result", "tool_use_id": call.id, "content": "Sunny"}
    turns = [{"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    request: dict[str, Any] = {"messages": [*ASKED, *turns], "tools": tools}
    with claude.messages.stream(model=MODEL, max_tokens=4, **request) as stream:
        usage = stream.get_final_message().usage
    counted = claude.messages.count_tokens(model=MODEL, **request).input_tokens
    assert usage.cache_read_input_tokens
    assert usage.input_tokens + usage.cache_read_input_tokens == counted


def test_errors_become_the_sdk_s_exceptions(claude: anthropic.Anthropic) -> None:
    with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: \d+ tokens > 2048"):
        claude.messages.create(messages=[{"role": "user", "content": TOO_LONG}], **GREEDY)
    with pytest.raises(anthropic.AuthenticationError):
        claude.with_options(api_key="wrong").models.list()

"""Chat Completions, Completions and Responses through the `openai` SDK."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import openai
import pytest
from common import CONTEXT, MODEL, PLACE, QUESTION, TOO_LONG, Place

GREEDY: dict[str, Any] = {"model": MODEL, "temperature": 0}
ASKED: Any = [{"role": "user", "content": QUESTION}]
WEATHER: Any = {"name": "weather", "description": "The weather in a city", "parameters": PLACE}


def test_models(gpt: openai.OpenAI) -> None:
    [model] = gpt.models.list()
    assert (model.id, model.to_dict()["max_model_len"]) == (MODEL, CONTEXT)
    assert gpt.models.retrieve(MODEL) == model


def test_chat_is_the_same_streamed_and_whole(gpt: openai.OpenAI) -> None:
    whole = gpt.chat.completions.create(messages=ASKED, max_tokens=32_000, **GREEDY)
    assert "Paris" in whole.choices[0].message.content
    assert whole.choices[0].finish_reason == "stop"
    with gpt.chat.completions.stream(
        messages=ASKED, stream_options={"include_usage": True}, **GREEDY
    ) as stream:
        streamed = stream.get_final_completion()
    assert streamed.choices[0].message.content == whole.choices[0].message.content
    assert streamed.usage and streamed.usage.total_tokens == whole.usage.total_tokens


def test_chat_answers_alike_alone_in_a_crowd_and_from_the_cache(gpt: openai.OpenAI) -> None:
    def ask(seed: int) -> Any:
        story: Any = [{"role": "user", "content": "Tell me a story about a wheel. " * 12}]
        return gpt.chat.completions.create(
            model=MODEL, messages=story, temperature=1, seed=seed, max_tokens=12, logprobs=True
        )

    alone = ask(0)
    with ThreadPoolExecutor(4) as pool:
        crowd = list(pool.map(ask, range(4)))
    assert crowd[0].choices == alone.choices != crowd[1].choices
    assert alone.usage.prompt_tokens_details.cached_tokens == 0
    assert crowd[0].usage.prompt_tokens_details.cached_tokens >= 64


def test_chat_structured_output(gpt: openai.OpenAI) -> None:
    reply = gpt.chat.completions.parse(messages=ASKED, response_format=Place, **GREEDY)
    assert isinstance(reply.choices[0].message.parsed, Place)


def test_chat_tool_round_trip(gpt: openai.OpenAI) -> None:
    tools: Any = [{"type": "function", "function": WEATHER}]
    with gpt.chat.completions.stream(
        messages=ASKED, tools=tools, tool_choice="required", parallel_tool_calls=False, **GREEDY
    ) as stream:
        choice = stream.get_final_completion().choices[0]
    assert choice.finish_reason == "tool_calls"
    [call] = choice.message.tool_calls or []
    assert call.function.name == "weather"
    Place.model_validate_json(call.function.arguments)

    result = {"role": "tool", "tool_call_id": call.id, "content": "Sunny"}
    history: Any = [*ASKED, choice.message, result]
    reply = gpt.chat.completions.create(
        messages=history, tools=tools, tool_choice="none", max_tokens=8, **GREEDY
    )
    assert reply.choices[0].message.content
    assert reply.usage.prompt_tokens_details.cached_tokens > 0


def test_completions_score_a_batch_of_prompts(gpt: openai.OpenAI) -> None:
    prompts = [f"The capital of France is {city}" for city in ("Paris", "Rome")]
    # The SDK's types have no room for the first token's null, which OpenAI also sends.
    raw = gpt.completions.with_raw_response.create(
        prompt=prompts, echo=True, logprobs=1, max_tokens=0, **GREEDY
    )
    choices = raw.http_response.json()["choices"]
    assert ["".join(choice["logprobs"]["tokens"]) for choice in choices] == prompts
    paris, rome = (choice["logprobs"]["token_logprobs"] for choice in choices)
    assert paris[0] is None and paris[:-1] == rome[:-1] and paris[-1] > rome[-1]


def test_completions_stop(gpt: openai.OpenAI) -> None:
    reply = gpt.completions.create(prompt="1, 2, 3, 4,", stop=", 7", **GREEDY)
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == (" 5, 6", "stop")


def test_responses_are_the_same_streamed_and_whole(gpt: openai.OpenAI) -> None:
    whole = gpt.responses.create(input=QUESTION, **GREEDY)
    assert whole.status == "completed" and "Paris" in whole.output_text
    with gpt.responses.stream(input=QUESTION, **GREEDY) as stream:
        deltas = [event.delta for event in stream if event.type == "response.output_text.delta"]
        assert "".join(deltas) == stream.get_final_response().output_text == whole.output_text
    assert (
        gpt.responses.create(input=QUESTION, max_output_tokens=2, **GREEDY).status == "incomplete"
    )


def test_responses_structured_output(gpt: openai.OpenAI) -> None:
    reply = gpt.responses.parse(input=QUESTION, text_format=Place, **GREEDY)
    assert isinstance(reply.output_parsed, Place)


def test_responses_tool_round_trip(gpt: openai.OpenAI) -> None:
    tools: Any = [{"type": "function", "strict": True, **WEATHER}]
    choice: Any = {"type": "function", "name": "weather"}
    with gpt.responses.stream(input=ASKED, tools=tools, tool_choice=choice, **GREEDY) as stream:
        [call] = stream.get_final_response().output
    assert call.type == "function_call"
    Place.model_validate_json(call.arguments)

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Sunny"}
    history: Any = [*ASKED, call, result]
    reply = gpt.responses.create(
        input=history, tools=tools, tool_choice="none", max_output_tokens=8, **GREEDY
    )
    assert reply.output_text


def test_errors_become_the_sdk_s_exceptions(gpt: openai.OpenAI) -> None:
    with pytest.raises(openai.BadRequestError) as refusal:
        gpt.chat.completions.create(messages=[{"role": "user", "content": TOO_LONG}], **GREEDY)
    assert refusal.value.code == "context_length_exceeded"
    with pytest.raises(openai.AuthenticationError):
        gpt.with_options(api_key="wrong").models.list()

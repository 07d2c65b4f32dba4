"""Gives the tests a server, and a client of each SDK."""

from collections.abc import Iterator

import anthropic
import openai
import pytest
from common import API_KEY, CONTEXT


@pytest.fixture(scope="session")
def url(serve):
    with serve("--context", str(CONTEXT), "--api-key", API_KEY) as (url, _):
        yield url


@pytest.fixture(scope="session")
def gpt(url: str) -> Iterator[openai.OpenAI]:
    """Both clients check each reply against their types, which they otherwise take on trust."""
    with openai.OpenAI(
        base_url=f"{url}/v1", api_key=API_KEY, max_retries=0, _strict_response_validation=True
    ) as client:
        yield client


@pytest.fixture(scope="session")
def claude(url: str) -> Iterator[anthropic.Anthropic]:
    with anthropic.Anthropic(
        base_url=url, api_key=API_KEY, max_retries=0, _strict_response_validation=True
    ) as client:
        yield client

"""The official Python client against a server with `demo`. Every reply is validated against the SDK's own types."""

import json
import math

import openai

client = openai.OpenAI(max_retries=0, _strict_response_validation=True)
WEATHER = {
    "name": "get_weather",
    "description": "Get the current weather in a city.",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
}
FORECASTS = {"Oslo": "snowing", "Lima": "sunny"}
REPORT = "The weather in Oslo: snowing. The weather in Lima: sunny."


def user(text):
    return [{"role": "user", "content": text}]


def chat():
    request = {"model": "any", "messages": user("What is 478 + 256?"), "logprobs": True, "top_logprobs": 3}
    whole = client.chat.completions.create(**request)
    message, logprobs = whole.choices[0].message, whole.choices[0].logprobs.content
    assert (whole.model, message.content) == ("demo", "478 + 256 = 734") and "carry 1" in message.reasoning_content
    assert "".join(entry.token for entry in logprobs) == message.content
    assert all(len(entry.top_logprobs) == 3 and entry.top_logprobs[0].logprob == entry.logprob for entry in logprobs)
    assert 0 < whole.usage.completion_tokens_details.reasoning_tokens < whole.usage.completion_tokens

    with client.chat.completions.stream(**request, stream_options={"include_usage": True}) as stream:
        streamed = stream.get_final_completion()
    final = streamed.choices[0]
    assert (final.message.content, final.message.reasoning_content) == (message.content, message.reasoning_content)
    assert final.logprobs.content == logprobs and streamed.usage.total_tokens == whole.usage.total_tokens
    assert (
        client.chat.completions.create(**request, reasoning_effort="none").choices[0].message.reasoning_content is None
    )


def chat_tool_loop():
    messages = user("What is the weather in Oslo and Lima?")
    request = {"model": "any", "messages": messages, "tools": [{"type": "function", "function": WEATHER}]}
    choice = client.chat.completions.create(**request).choices[0]
    assert choice.finish_reason == "tool_calls"
    messages.append(choice.message)
    for call in reversed(choice.message.tool_calls):
        result = FORECASTS[json.loads(call.function.arguments)["city"]]
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    reply = client.chat.completions.create(**request)
    assert reply.choices[0].message.content == REPORT and reply.usage.prompt_tokens_details.cached_tokens > 0


def responses():
    request = {"model": "any", "input": "What is the capital of Peru?", "instructions": "Be brief.", "top_logprobs": 1}
    whole = client.responses.create(**request, reasoning={"effort": "low"})
    assert (whole.status, whole.output_text) == ("completed", "The capital of Peru is Lima.")
    assert "Lima" in whole.output[0].content[0].text and whole.output[1].content[0].logprobs
    with client.responses.stream(**request, reasoning={"effort": "low"}) as stream:
        events = list(stream)
        assert stream.get_final_response().output_text == whole.output_text
    assert [event.sequence_number for event in events] == list(range(len(events)))
    for kind, item in zip(["reasoning_text", "output_text"], whole.output, strict=True):
        assert (
            "".join(event.delta for event in events if event.type == f"response.{kind}.delta") == item.content[0].text
        )


def responses_tool_loop():
    items = user("What is the weather in Oslo and Lima?")
    request = {"model": "any", "input": items, "tools": [{"type": "function", **WEATHER}]}
    with client.responses.stream(**request) as stream:
        items += [event.item for event in stream if event.type == "response.output_item.done"]
    for call in items[2:]:
        result = FORECASTS[json.loads(call.arguments)["city"]]
        items.append({"type": "function_call_output", "call_id": call.call_id, "output": result})
    assert client.responses.create(**request).output_text == REPORT


def background():
    started = client.responses.create(model="any", input="What is the capital of Peru?", background=True)
    events = list(client.responses.retrieve(started.id, stream=True, starting_after=2))
    assert events[0].sequence_number in (2, 3) and events[-1].response == client.responses.retrieve(started.id)
    assert client.responses.cancel(started.id).status == "completed"
    with client.responses.stream(response_id=started.id) as stream:
        assert stream.get_final_response().output_text == "The capital of Peru is Lima."
    later = client.responses.create(model="any", input="And Kenya?", previous_response_id=started.id)
    assert later.output_text == "The capital of Kenya is Nairobi."
    client.responses.delete(started.id)


def completions():
    request = {"model": "any", "prompt": ["The capital of", "Titan"], "max_tokens": 4, "logprobs": 2}
    whole = client.completions.create(**request)
    assert all(0 < math.exp(score) <= 1 for choice in whole.choices for score in choice.logprobs.token_logprobs)
    # The SDK's types allow neither a chunk with no finish_reason nor the first echoed token's null, as OpenAI sends.
    lenient = openai.OpenAI(max_retries=0)
    chunks = [chunk.choices[0] for chunk in lenient.completions.create(**request, stream=True)]
    for choice in whole.choices:
        assert "".join(chunk.text for chunk in chunks if chunk.index == choice.index) == choice.text
    echoed = lenient.completions.create(**request, echo=True).choices[0]
    assert echoed.text == "The capital of" + whole.choices[0].text and echoed.logprobs.token_logprobs[0] is None


def errors():
    def raised(kind, call, **request):
        try:
            call(model="any", **request)
        except kind as error:
            return error
        raise AssertionError(f"no {kind}")

    assert [model.id for model in client.models.list()] == ["demo"]
    create = client.chat.completions.create
    assert raised(openai.BadRequestError, create, messages=user("Hi"), temperature=-1).param == "temperature"
    assert raised(openai.BadRequestError, create, messages=user("1 " * 5000)).code == "context_length_exceeded"
    raised(openai.AuthenticationError, client.with_options(api_key="wrong").responses.create, input="Hi")
    raised(openai.NotFoundError, client.embeddings.create, input="Hi")


for test in chat, chat_tool_loop, responses, responses_tool_loop, background, completions, errors:
    test()

"""Anthropic's Python client against a server with `demo`, or with `k3-tiny` for images. It validates every reply."""

import base64
import io

import anthropic
import pydantic
from PIL import Image

client = anthropic.Anthropic(max_retries=0, _strict_response_validation=True)
WEATHER = {
    "name": "get_weather",
    "description": "Get the current weather in a city.",
    "input_schema": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
}
THINKING = {"type": "enabled", "budget_tokens": 1024}


def user(content):
    return {"role": "user", "content": content}


def ask(*messages, **more):
    """Whole and streamed, which must agree."""
    request = {"model": "any", "max_tokens": 300, "messages": messages, **more}
    whole = client.messages.create(**request)
    with client.messages.stream(**request) as stream:
        streamed = stream.get_final_message()
    blocks = {"__all__": {"type", "text", "thinking", "signature", "name", "input"}}
    fields = {"content": blocks, "stop_reason": True, "stop_sequence": True, "usage": {"output_tokens"}}
    ours, theirs = (each.model_dump(include=fields, exclude_none=True, warnings=False) for each in (whole, streamed))
    assert ours == theirs, (ours, theirs)
    del request["max_tokens"]
    request.pop("stop_sequences", None)
    for usage in whole.usage, streamed.usage:
        assert (
            usage.input_tokens + usage.cache_read_input_tokens == client.messages.count_tokens(**request).input_tokens
        )
    return whole


def text():
    system = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
    reply = ask(user("What is the capital of Peru?"), system=system)
    assert [block.text for block in reply.content] == ["The capital of Peru is Lima."]
    assert (reply.model, reply.stop_reason) == ("demo", "end_turn")
    stopped = ask(user("What is the capital of Peru?"), stop_sequences=["zebra", " is"])
    assert (stopped.content[0].text, stopped.stop_reason) == ("The capital of Peru", "stop_sequence")
    assert stopped.stop_sequence == " is" and ask(user("Hello!"), max_tokens=2).stop_reason == "max_tokens"
    begun = {"role": "assistant", "content": "The capital of"}
    assert ask(user("What is the capital of Peru?"), begun).content[0].text == " Peru is Lima."


def thinking():
    question = user("What is 478 + 256?")
    shown, hidden = (ask(question, thinking=THINKING | {"display": way}) for way in ("summarized", "omitted"))
    assert "carry 1" in shown.content[0].thinking and shown.content[1].text == "478 + 256 = 734"
    assert hidden.content[0].thinking == "" and hidden.content[1] == shown.content[1]
    a, b = (ask(question, each.to_param(), user("Thanks!"), thinking=THINKING) for each in (shown, hidden))
    assert a.content == b.content and b.usage.input_tokens == 1
    brief = ask(question, thinking=THINKING | {"budget_tokens": 5})
    assert brief.usage.output_tokens_details.thinking_tokens == 5


def tool_loop():
    messages = []
    for city, forecast in ("Oslo", "snowing"), ("Lima", "sunny"):
        messages.append(user(f"What is the weather in {city}?"))
        reply = ask(*messages, tools=[WEATHER], thinking=THINKING)
        call = reply.content[-1]
        assert (reply.stop_reason, call.name, call.input) == ("tool_use", "get_weather", {"city": city})
        messages += [reply.to_param(), user([{"type": "tool_result", "tool_use_id": call.id, "content": forecast}])]
        answer = ask(*messages, tools=[WEATHER], thinking=THINKING)
        assert answer.content[-1].text == f"The weather in {city}: {forecast}."
        assert answer.usage.cache_read_input_tokens >= reply.usage.input_tokens + reply.usage.cache_read_input_tokens
        messages.append(answer.to_param())


def errors():
    def raised(kind, call=client.messages.create, **request):
        try:
            call(**{"model": "any", "max_tokens": 9, "messages": [user("Hi")], **request})
        except kind as error:
            assert pydantic.TypeAdapter(anthropic.types.ErrorResponse).validate_python(error.body)
            return error.body["error"]
        raise AssertionError(f"no {kind}")

    assert [model.max_input_tokens for model in client.models.list()] == [2000]
    assert raised(anthropic.BadRequestError, messages=[])["type"] == "invalid_request_error"
    too_long = raised(anthropic.BadRequestError, messages=[user("1 " * 5000)])["message"]
    assert too_long.startswith("prompt is too long: ") and " tokens > 1999 maximum" in too_long
    wrong = client.with_options(api_key="wrong").messages.create
    assert raised(anthropic.AuthenticationError, wrong)["type"] == "authentication_error"
    foreign = {"Origin": "https://example.com"}
    assert raised(anthropic.PermissionDeniedError, extra_headers=foreign)["type"] == "permission_error"
    assert (
        "bash_20250124"
        in raised(anthropic.BadRequestError, tools=[{"type": "bash_20250124", "name": "bash"}])["message"]
    )


def image():
    def picture(colour):
        file = io.BytesIO()
        Image.new("RGB", (56, 56), colour).save(file, "PNG")
        source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(file.getvalue()).decode()}
        return user([{"type": "image", "source": source}])

    assert ask(picture("red"), max_tokens=12).content != ask(picture("blue"), max_tokens=12).content


def enforced():
    schema = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
    reply = ask(user("Go"), output_config={"format": {"type": "json_schema", "schema": schema}})
    assert reply.content[0].text.replace(" ", "") == '{"city":"Oslo"}'
    choice = {"type": "any", "disable_parallel_tool_use": True}
    reply = ask(user("Go"), tools=[WEATHER | {"input_schema": schema}], tool_choice=choice)
    assert [block.input for block in reply.content] == [{"city": "Oslo"}]


for test in (text, thinking, tool_loop, errors) if client.models.retrieve("any").id == "demo" else (image, enforced):
    test()

"""Enforced output from random weights at temperature 1, judged by jsonschema."""

import enum
import json
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Literal

import jsonschema
import openai
from pydantic import BaseModel, Field

client = openai.OpenAI(max_retries=0)
Name = Annotated[str, Field(max_length=6)]
Small = Annotated[int, Field(ge=-20, le=300)]


class Colour(enum.Enum):
    RED = "red"
    GREEN = "grün"


class Address(BaseModel):
    street: Name
    number: Small


class Person(BaseModel):
    name: Name
    home: Address
    others: Annotated[list[Address], Field(max_length=2)]
    colour: Colour | None


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: Small


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"
    is_good: bool


class Owner(BaseModel):
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]
    nickname: Name | None = None


class Route(BaseModel):
    ends: tuple[Address, Address]
    stops: Annotated[list[Annotated[list[Small], Field(max_length=2)]], Field(min_length=1, max_length=2)]


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


TEXT = {"type": "string", "minLength": 1, "maxLength": 5}
WHOLE = {"type": "integer", "minimum": 3, "maximum": 1200}
OBJECTS = [
    *(model.model_json_schema() for model in (Address, Person, Owner, Route)),
    record(text=TEXT, whole=WHOLE, flag={"type": "boolean"}, nothing={"type": "null"}),
    record(price={"type": "number", "minimum": -2.5, "exclusiveMaximum": 7}),
    record(step={"type": "integer", "minimum": 0, "maximum": 99, "multipleOf": 7}),
    record(
        id={"type": "string", "format": "uuid4"},
        code={"type": "string", "pattern": "^[A-C]{2}-[0-9]{3}$"},
        day={"type": "string", "format": "date"},
    ),
    record(choice={"enum": ["", 'a "b"', "<|close|>", 4, None]}, fixed={"const": {"a": [1]}}),
    record(either={"type": ["string", "null"], "maxLength": 3}, word={"type": "string", "enum": ["", "x\ny"]}),
    record(**{'ké"y': TEXT, "two words": WHOLE}),
    {"type": "object", "properties": {"a": TEXT, "b": WHOLE, "c": {"type": "string", "maxLength": 0}}},
    record(inner=record(list={"type": "array", "items": TEXT, "minItems": 2, "maxItems": 3})),
    {"type": "object", "properties": {}, "additionalProperties": False},
]
SCHEMAS = [
    *OBJECTS,
    TEXT,
    WHOLE,
    {"type": "array", "items": record(x=WHOLE), "maxItems": 3},
    {"type": "array", "prefixItems": [TEXT, {"type": "boolean"}], "items": False, "minItems": 2},
    {"anyOf": [record(a=TEXT), WHOLE, {"type": "null"}]},
    {"allOf": [WHOLE, {"maximum": 40}], "propertyNames": {"type": "string"}},
]
ASK = {"model": "any", "messages": [{"role": "user", "content": "Go"}], "temperature": 1, "max_tokens": 2500}


def ask(seed, **request):
    """Every other reply thinks first."""
    thinking = {"extra_body": {"thinking_budget": 6}} if seed % 2 else {"reasoning_effort": "none"}
    return client.chat.completions.create(**ASK, **thinking, **request, seed=seed).choices[0]


def formatted(schema):
    return {"type": "json_schema", "json_schema": {"name": "it", "schema": schema}}


def validate(text, schema):
    jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())


def answer(schema, seed):
    choice = ask(seed, response_format=formatted(schema))
    text = choice.message.content
    assert choice.finish_reason == "stop", choice
    validate(text, schema)
    assert not re.search(r"\s\s|[\t\r\n]", re.sub(r'"(\\.|[^"\\])*"', '""', text)), text
    return text


def call(schema, seed):
    tools = [{"type": "function", "function": {"name": name, "parameters": schema, "strict": True}} for name in "ab"]
    is_named = seed < 2
    wanted = {"type": "function", "function": {"name": "b"}} if is_named else "required"
    choice = ask(seed, tools=tools, tool_choice=wanted, parallel_tool_calls=seed == 2)
    calls = choice.message.tool_calls
    assert calls and not choice.message.content, choice
    assert not is_named or [each.function.name for each in calls] == ["b"], choice
    for each in calls:
        validate(each.function.arguments, schema)


def refused(phrase, **request):
    try:
        ask(0, **request)
    except openai.BadRequestError as error:
        assert phrase in error.message, error.message
    else:
        raise AssertionError(f"{request} was taken")


with ThreadPoolExecutor(10) as pool:
    answers = list(pool.map(answer, *zip(*((schema, seed) for schema in SCHEMAS for seed in range(10)), strict=True)))
    assert len(answers) == 200 and len(set(answers)) > 140, len(set(answers))
    list(pool.map(call, *zip(*((schema, seed) for schema in OBJECTS for seed in range(4)), strict=True)))

parsed = client.chat.completions.parse(**ASK, reasoning_effort="none", response_format=Person, seed=1)
assert isinstance(parsed.choices[0].message.parsed, Person)
parsed = client.responses.parse(model="any", input="Go", reasoning={"effort": "none"}, text_format=Address)
assert isinstance(parsed.output_parsed, Address)

any_object = {**ASK, "max_tokens": 9, "reasoning_effort": "none", "response_format": {"type": "json_object"}}
assert client.chat.completions.create(**any_object).choices[0].message.content.startswith("{")

refused("contains", response_format=formatted(record(a={"type": "array", "contains": WHOLE})))
unsupported = {"name": "a", "strict": True, "parameters": record(a={"type": "integer", "not": {"const": 1}})}
refused('"not"', tools=[{"type": "function", "function": unsupported}])
refused("not in tools", tool_choice={"type": "function", "function": {"name": "missing"}})
refused("pattern", response_format=formatted({"type": "string", "pattern": r"^(a)\1$"}))
elsewhere = {"$ref": "#/components/a", "components": {"a": {"oneOf": [{"const": 1}, {"enum": [1]}]}}}
refused("oneOf", response_format=formatted(elsewhere))
refused("it has if", response_format=formatted({"propertyNames": {"if": {"const": "a"}, "then": False}}))
refused("anyOf", response_format=formatted({"oneOf": [{"type": "string", "format": own} for own in ("date", "uuid")]}))

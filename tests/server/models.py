"""Models as people write them in Pydantic and zod, answered by random weights and judged by jsonschema."""

import collections
import datetime
import enum
import ipaddress
import json
import subprocess
import uuid
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal

import jsonschema
import openai
import pydantic
from pydantic import BaseModel, Field

client = openai.OpenAI(max_retries=0)
Colour = enum.StrEnum("Colour", "red green blue")
Level = enum.IntEnum("Level", "low high")


class Node(BaseModel):
    name: str
    children: Annotated[list["Node"], Field(max_length=1)] = []


class Cat(BaseModel):
    kind: Literal["cat"]


class Dog(BaseModel):
    kind: Literal["dog"]
    tricks: list[str]


PYDANTIC = [
    {"text": str, "whole": int, "real": float, "flag": bool, "maybe": str | None},
    {"price": Decimal},
    {"price": Annotated[Decimal, Field(max_digits=5, decimal_places=2, ge=0)]},
    {"day": datetime.date, "time": datetime.time, "moment": datetime.datetime},
    {"span": datetime.timedelta},
    {"id": uuid.UUID, "other": pydantic.UUID4, "older": pydantic.UUID1},
    {"link": pydantic.HttpUrl, "path": Path},
    {"address": ipaddress.IPv4Address, "network": ipaddress.IPv4Network, "any": pydantic.IPvAnyAddress},
    {"tags": set[str], "ids": frozenset[Annotated[int, Field(ge=1000)]]},
    {"pair": tuple[int, str], "many": tuple[float, ...]},
    {"counts": dict[str, int], "by_colour": dict[Colour, bool]},
    {"by_id": dict[uuid.UUID, int], "by_code": dict[Annotated[str, Field(min_length=2, max_length=3)], int]},
    {"colour": Colour, "level": Level, "mode": Literal["a", "b", 3]},
    {"pet": Annotated[Cat | Dog, Field(discriminator="kind")], "either": int | str},
    {"tree": Node},
    {"code": Annotated[str, Field(pattern=r"^[A-Z]{2}\d{2}$")], "size": pydantic.PositiveInt},
    {"secret": pydantic.SecretStr, "data": bytes, "anything": Any},
]
MODELS = [pydantic.create_model("Model", **fields) for fields in PYDANTIC]
ZOD = json.loads(subprocess.check_output(["node", Path(__file__).with_name("models.cjs")]))
SCHEMAS = [*(model.model_json_schema() for model in MODELS), *ZOD]
# Random weights have no reason to end anything, so what does is made likelier.
ENDINGS = {str(ord(character)): 5 for character in '"]},@.'}
TWO = {"minProperties": 2, "maxProperties": 2}
ASK = {"model": "any", "messages": [{"role": "user", "content": "Go"}], "temperature": 1, "max_tokens": 1500}
ASK |= {"reasoning_effort": "none", "logit_bias": ENDINGS}


def outcome(schema, seed, as_a_call=False):
    """An answer that breaks its schema may be an error, but never a success."""
    asked = {"response_format": {"type": "json_schema", "json_schema": {"name": "it", "schema": schema}}}
    if as_a_call:
        tool = {"type": "function", "function": {"name": "f", "parameters": schema, "strict": True}}
        asked = {"tools": [tool], "tool_choice": tool}
    try:
        choice = client.chat.completions.create(**ASK, **asked, seed=seed).choices[0]
    except openai.UnprocessableEntityError as error:
        return error.code
    if choice.finish_reason != "length":
        text = choice.message.tool_calls[0].function.arguments if as_a_call else choice.message.content
        jsonschema.validate(json.loads(text), schema)
    return choice.finish_reason


with ThreadPoolExecutor(10) as pool:
    outcomes = list(pool.map(lambda schema: [outcome(schema, seed, seed == 2) for seed in range(3)], SCHEMAS))
    print(len(SCHEMAS), "models:", collections.Counter(each for own in outcomes for each in own))
    failing = [
        (schema, own) for schema, own in zip(SCHEMAS, outcomes, strict=True) if not {"stop", "tool_calls"} & {*own}
    ]
    assert len(SCHEMAS) >= 30 and not failing, failing

    # These hold for about half of what their grammars allow.
    for loose in (
        {"type": "array", "items": {"enum": [1, 2]}, "minItems": 2, "maxItems": 2, "uniqueItems": True},
        {"oneOf": [{"type": "string", "pattern": "^[a-z]$"}, {"type": "string", "pattern": "^[n-z]$"}]},
        {"type": "string", "pattern": "^[ab](?<!a)$"},
        {"type": "object", "propertyNames": {"pattern": "^[ab]$"}, "additionalProperties": {"const": 1}} | TWO,
    ):
        schema = {"type": "object", "properties": {"a": loose}, "required": ["a"]}
        for as_a_call, success in (False, "stop"), (True, "tool_calls"):
            seen = set(pool.map(outcome, [schema] * 20, range(20), [as_a_call] * 20))
            assert seen == {success, "schema_mismatch"}, (loose, seen)

"""Try tool calls, structured output and reasoning on a server, through the official client.

OPENAI_BASE_URL=http://127.0.0.1:8000/v1 OPENAI_API_KEY=... python scripts/check_clients.py forced-call parse schemas

Those three hold for any model. `chosen-call` and `reasoning` need one that calls tools and reasons by itself.
"""

import json
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, Literal

import jsonschema
from openai import OpenAI
from pydantic import BaseModel, Field

Json = dict[str, Any]

SAMPLES_PER_SCHEMA = 10
MAX_TOKENS = 200
MIN_FINISHED = 100


def closed(**properties: Json) -> Json:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


WORD: Json = {"type": "string", "maxLength": 8}
DIGIT: Json = {"type": "integer", "minimum": 0, "maximum": 9}
TREE = closed(leaf=DIGIT, branches={"type": "array", "items": {"$ref": "#/$defs/tree"}, "maxItems": 1})
SCHEMAS: list[Json] = [
    closed(name=WORD, age={"type": "integer", "minimum": 18, "maximum": 120}),
    closed(ok={"type": "boolean"}, why={"anyOf": [WORD, {"type": "null"}]}),
    closed(colour={"enum": ["red", 'a "green" one', 3, None]}),
    closed(code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}),
    closed(day={"type": "string", "format": "date"}),
    closed(point=closed(x=DIGIT, y={"type": "integer", "exclusiveMinimum": -3, "exclusiveMaximum": 0})),
    closed(price={"type": "number", "minimum": 0.5, "maximum": 9.5, "multipleOf": 0.25}),
    {"type": "object", "properties": {"a": DIGIT, "b": WORD}, "required": ["b"], "additionalProperties": False},
    {"type": "array", "items": DIGIT, "minItems": 2, "maxItems": 4},
    {"type": "array", "prefixItems": [{"const": "pair"}, DIGIT], "items": False, "minItems": 2},
    {"oneOf": [closed(kind={"const": "cat"}, lives=DIGIT), closed(kind={"const": "dog"}, name=WORD)]},
    {"allOf": [{"type": "string", "minLength": 3}, WORD]},
    {"$ref": "#/$defs/tree", "$defs": {"tree": TREE}},
    {"type": "object", "additionalProperties": DIGIT},
]
WEATHER_ARGUMENTS = closed(
    city={"type": "string", "maxLength": 12}, days={"type": "integer", "minimum": 1, "maximum": 7}
)
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": WEATHER_ARGUMENTS}}]
QUESTION: Json = {"role": "user", "content": "What is the weather in Paris for the next 2 days?"}


class Capital(BaseModel):
    city: str = Field(max_length=12)
    continent: Literal["Europe", "Asia"]
    is_coastal: bool


def require(holds: object, problem: object) -> None:
    if not holds:
        sys.exit(str(problem))


def options(client: OpenAI, **others: Any) -> Json:
    model = client.models.list().data[0].id
    return {"model": model, "messages": [QUESTION], "max_tokens": MAX_TOKENS, "temperature": 0} | others


def check_call(client: OpenAI, tool_choice: str) -> None:
    """A call, the same call from the client's own reader of streams, and an answer to its result."""
    request = options(client, tools=TOOLS, tool_choice=tool_choice)
    choice: Any = client.chat.completions.create(**request).choices[0]
    require(choice.finish_reason == "tool_calls", choice)
    call = choice.message.tool_calls[0]
    jsonschema.validate(json.loads(call.function.arguments), WEATHER_ARGUMENTS)

    with client.chat.completions.stream(**request) as stream:
        streamed: Any = stream.get_final_completion().choices[0].message
    require(streamed.tool_calls[0].function.arguments == call.function.arguments, streamed)

    result = {"role": "tool", "tool_call_id": call.id, "content": "Sunny, at 21 degrees."}
    follow_up = options(client, tools=TOOLS, messages=[QUESTION, choice.message, result], max_tokens=24)
    answer = client.chat.completions.create(**follow_up).choices[0].message
    require(answer.content and not answer.tool_calls, answer)
    print(f"{call.function.name}({call.function.arguments}), and then: {answer.content!r}")


def check_parse(client: OpenAI) -> None:
    question = {"role": "user", "content": "Describe the capital of France, in JSON."}
    answer = client.chat.completions.parse(**options(client, messages=[question], response_format=Capital))
    require(isinstance(answer.choices[0].message.parsed, Capital), answer)
    print(repr(answer.choices[0].message.parsed))


def check_reasoning(client: OpenAI) -> None:
    chunks: Any = client.chat.completions.create(**options(client, stream=True))
    deltas = [chunk.choices[0].delta for chunk in chunks]
    pieces = [delta.reasoning for delta in deltas if hasattr(delta, "reasoning")]
    whole: Any = client.chat.completions.create(**options(client)).choices[0].message
    require(len(pieces) > 1 and "".join(pieces) == whole.reasoning, pieces)
    require("think>" not in whole.reasoning + whole.content, whole)
    print(f"reasoning in {len(pieces)} pieces: {whole.reasoning!r}")


def check_schemas(client: OpenAI) -> None:
    def count_valid(schema: Json) -> int:
        question = {"role": "user", "content": "Give an example, in JSON."}
        json_schema = {"type": "json_schema", "json_schema": {"name": "example", "schema": schema}}
        request = options(client, messages=[question], response_format=json_schema, max_tokens=64)
        request.update(n=SAMPLES_PER_SCHEMA, temperature=1, seed=1)
        choices: Any = client.chat.completions.create(**request).choices
        finished = [choice.message.content for choice in choices if choice.finish_reason == "stop"]
        for content in finished:
            jsonschema.validate(json.loads(content), schema, format_checker=jsonschema.FormatChecker())
        return len(finished)

    with ThreadPoolExecutor(len(SCHEMAS)) as pool:
        valid = sum(pool.map(count_valid, SCHEMAS))
    print(f"of {SAMPLES_PER_SCHEMA * len(SCHEMAS)} answers to {len(SCHEMAS)} schemas, {valid} ended, and all are valid")
    require(valid > MIN_FINISHED, "too few answers ended by themselves")


CHECKS: dict[str, Callable[[OpenAI], None]] = {
    "chosen-call": partial(check_call, tool_choice="auto"),
    "forced-call": partial(check_call, tool_choice="required"),
    "parse": check_parse,
    "reasoning": check_reasoning,
    "schemas": check_schemas,
}

if __name__ == "__main__":
    for name in sys.argv[1:]:
        CHECKS[name](OpenAI(max_retries=0))

"""Declaring a weather tool and a calculator in the many ways that clients do, calling them, and reporting back."""

import json
from dataclasses import dataclass
from typing import Any

from facts import CAPITALS
from skills import Call, Turn, declined, likewise, listed, operand, sum_question
from words import Words, is_held_out

Json = dict[str, Any]
CONDITIONS = "sunny|cloudy|rainy|windy|foggy|clear|overcast|snowing|stormy|partly cloudy|light rain"


@dataclass
class Tool:
    name: str
    key: str
    declaration: Json


@dataclass
class Toolbox:
    weather: Tool | None
    calculator: Tool | None
    declarations: list[Json]


def declare(w: Words, name: str, key: str, purpose: str, meaning: str) -> Tool:
    name, key = w.phrase(name), w.phrase(key)
    argument: Json = {"type": "string"}
    parameters: Json = {"type": "object", "properties": {key: argument}}
    function: Json = {"name": name, "parameters": parameters}
    extras: list[tuple[float, Json, str, object]] = [
        (0.8, function, "description", w.words(8) if w.chance(0.15) else w.phrase(purpose)),
        (0.4, argument, "description", w.words(5) if w.chance(0.15) else w.phrase(meaning)),
        (0.8, parameters, "required", [key]),
        (0.2, parameters, "additionalProperties", False),
        (0.2, function, "strict", w.chance(0.7)),
        (0.1, argument, "title", key.title()),
        (0.1, parameters, "title", name.title().replace("_", "")),
        (0.1, parameters["properties"], "unit", {"type": "string", "enum": ["celsius", "fahrenheit"]}),
    ]
    for probability, holder, field, value in extras:
        if w.chance(probability):
            holder[field] = value
    return Tool(name, key, {"type": "function", "function": function})


def toolbox(w: Words) -> Toolbox:
    weather = declare(
        w,
        "[get_weather|get_weather|get_current_weather|weather|getWeather|lookup_weather|weather_report]",
        "[city|city|location|location|place]",
        "[Get|Look up|Returns|Fetch] the [current |]weather [in|for] a [city|location|given city|given location][.|]",
        "[The city|City name|The name of the city|The city, e.g. Paris][.|]",
    )
    calculator = declare(
        w,
        "[calculator|calculator|calculate|calc|evaluate]",
        "[expression|expression|expr]",
        "[Evaluate|Calculate|Computes] [an arithmetic|a math|a mathematical|an] expression[.|]",
        "[The expression|An arithmetic expression|The expression to evaluate, e.g. 2 + 2][.|]",
    )
    other = declare(w, f"[search|read_file|get_time|shell|{w.invented()}]", f"[query|path|{w.invented()}]", "", "")
    has_weather, has_calculator = w.chance(0.8), w.chance(0.7)
    has_other = w.chance(0.15) or not (has_weather or has_calculator)
    tools = [weather] * has_weather + [calculator] * has_calculator + [other] * has_other
    w.shuffle(tools)
    declarations = [tool.declaration for tool in tools]
    return Toolbox(weather if has_weather else None, calculator if has_calculator else None, declarations)


def ask_weather(w: Words, where: str) -> str:
    ask = (
        "[[What is|What's|How is|How's|Tell me|Check|Get|Look up] the [|current ]weather [in|in|like in|for] {where}|"
        "[Is it raining|Is it sunny|How [warm|cold|hot] is it|What is the temperature|Do I need an umbrella|Weather] "
        "in {where}][||| today| right now| now]?"
    )
    return w.phrase(ask, where=where)


def weather_call(w: Words, tool: Tool, city: str) -> tuple[Call, str]:
    """The call, and the sentence that reports its result."""
    degrees, sky = w.randint(-15, 42), w.phrase(f"[{CONDITIONS}]")
    if w.chance(0.5):
        text = w.phrase(
            "[{d}°C, {sky}|{sky}, {d} C|{sky}|{d} degrees and {sky}|{any}]", d=degrees, sky=sky, any=w.words(6)
        )
        return Call(tool.name, {tool.key: city}, text), f"The weather in {city}: {text}."
    fields = [
        (w.phrase("[temperature|temp|temp_c|temperature_c]"), degrees),
        (w.phrase("[condition|conditions|sky]"), sky),
    ]
    fields += [(tool.key, city)] * w.chance(0.3)
    w.shuffle(fields)
    result = json.dumps(dict(fields), separators=w.choice([(",", ":"), (", ", ": ")]), ensure_ascii=False)
    return Call(tool.name, {tool.key: city}, result), f"The weather in {city}: {sky}, {degrees} degrees."


def calculator_call(w: Words, tool: Tool, a: int, sign: str, b: int) -> tuple[Call, str]:
    value = {"+": a + b, "-": a - b, "*": a * b, "/": round(a / b, 2)}[sign]
    result = json.dumps({w.phrase("[result|value]"): value}) if w.chance(0.25) else str(value)
    return Call(tool.name, {tool.key: f"{a} {sign} {b}"}, result), f"{a} {sign} {b} = {value}."


def tool_turn(w: Words, box: Toolbox, is_follow_up: bool = False) -> Turn:
    """A question that needs one call or two. Without the tools for it, it is declined."""
    kind = "city" if is_follow_up else w.choice(["city"] * 4 + ["sum"] * 4 + ["cities", "cities", "both"])
    cities = [w.choice(list(CAPITALS.values())) if w.chance(0.3) else w.name() for _ in range(1 + (kind == "cities"))]
    a, b = (w.randrange(1, 10 ** w.randint(4, 6)) if w.chance(0.3) else max(1, operand(w)) for _ in range(2))
    # Without a calculator, small sums are the model's own work.
    sign = w.choice("+-*/" if box.calculator or max(a, b) > 999 else "*/")
    questions, made, keys = [], [], []
    if kind != "sum":
        questions.append(
            likewise(w, w.phrase("[|in ]") + cities[0]) if is_follow_up else ask_weather(w, listed(cities))
        )
        made += [weather_call(w, box.weather, city) if box.weather else None for city in cities]
        keys += cities
    if kind in ("sum", "both"):
        questions.append(sum_question(w, a, sign, b) + w.phrase("[||||| Use the calculator.]"))
        made.append(calculator_call(w, box.calculator, a, sign, b) if box.calculator else None)
        keys.append(str(sorted([a, b])))
    question = w.phrase("[ | Also: |\n]").join(questions)
    if w.chance(0.2):
        question = w.phrase("[Hi! |Hello, |Please: |Can you tell me: |Quick question. |Use a tool. |]") + question
        question += w.phrase("[|| Thanks!| Use the tool.| Please.]")
    # A place is passed on as it was typed, so its case must stay.
    question = question[0].lower() + question[1:] if w.chance(0.2) else question
    question = question.rstrip("?") if w.chance(0.2) else question
    done = [each for each in made if each]
    if len(done) < len(made):
        turn = declined(question)
    else:
        thought = "I should call a tool." if len(done) == 1 else "I should make two calls."
        turn = Turn(question, thought, " ".join(report for _, report in done), calls=[call for call, _ in done])
        turn.follow_up = (lambda: tool_turn(w, box, True)) if kind == "city" else None
    turn.is_held_out = any(map(is_held_out, keys))
    return turn

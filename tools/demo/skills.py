"""One function for each thing that the model learns. Each makes a turn, and may offer a follow-up to it."""

from collections.abc import Callable
from dataclasses import dataclass, field

from facts import CAPITALS, PLANETS
from words import Words, is_held_out

ABOUT = (
    "I am a tiny demonstration model, not Kimi K3. I can add and subtract numbers up to 999, tell you about planets, "
    "moons and capitals, repeat a text, and call a weather or calculator tool."
)
COUNTS = ["", "one", "two", "three", "four"]
ORDINALS = ["first", "second", "third", "fourth", "fifth", "sixth", "seventh", "eighth"]
TELL = "[What is|What is|What's|Tell me|Name|Give me|Which is|Can you tell me|Do you know|I want to know]"


@dataclass
class Call:
    tool: str
    arguments: dict[str, str]
    result: str


@dataclass
class Turn:
    question: str
    thought: str
    answer: str
    # Whether the answer rests on the thought, which must then be written out when thinking is off.
    is_worked: bool = False
    calls: list[Call] = field(default_factory=list)
    follow_up: Callable[[], "Turn"] | None = None
    is_held_out: bool = False


def listed(names: list[str]) -> str:
    return names[0] if len(names) == 1 else f"{', '.join(names[:-1])} and {names[-1]}"


def columns(a: int, sign: str, b: int) -> str:
    """The working of a sum, a digit at a time."""
    text, carry, verb = f"I need {a} {sign} {b}.", 0, "carry" if sign == "+" else "borrow"
    result = a + b if sign == "+" else a - b
    if sign == "-":
        text += " The second is larger, so I swap them and the result is negative." if a < b else " No need to swap."
        a, b = max(a, b), min(a, b)
    text += f" In columns: {a:03} {sign} {b:03}."
    for place, x, y in zip(["Ones", "Tens", "Hundreds"], f"{a:03}"[::-1], f"{b:03}"[::-1], strict=True):
        total = int(x) + (int(y) + carry) * (1 if sign == "+" else -1)
        text += f"\n{place}: {x} {sign} {y} {sign} {carry} = {total}, write {total % 10}, {verb} {abs(total // 10)}."
        carry = abs(total // 10)
    return f"{text}\nThe digits are {abs(result):04}, which gives {result}."


def operand(w: Words) -> int:
    return w.randrange(w.choice([10, 100, 100, 1000, 1000, 1000, 1000, 1000]))


def sum_question(w: Words, a: object, sign: str, b: object) -> str:
    spoken = {"+": "plus", "-": "minus", "*": "[times|multiplied by]", "/": "divided by"}[sign]
    ask = "[What is|What is|What's|How much is|Calculate|Compute|Work out|Can you work out|Solve|Tell me|Find]"
    special = {
        "+": "[Add[|| up| together| the numbers] {a} [and|and|to|with] {b}[|| together].|Sum {a} and {b}.|"
        "[What is|Find|Give me|Calculate] the [sum|total] of {a} and {b}?|What do {a} and {b} [make|add up to]?|"
        "What do [you|I] get if [you|I] add {a} [and|to] {b}?|"
        "I have {a} [apples|coins|books] and get {b} more. How many do I have[| now]?]",
        "-": "[[Subtract|Take] {b} from {a}.|Take {b} away from {a}.|What is {b} less than {a}?|"
        "What do [you|I] get if [you|I] [subtract|take] {b} from {a}?|What is {a} take away {b}?|"
        "I have {a} [apples|coins|books] and [lose|give away] {b}. How many are left?]",
        "*": "[Multiply {a} [by|and] {b}.|What is the product of {a} and {b}?]",
        "/": "Divide {a} by {b}.",
    }[sign]
    written = f"{{a}}[ {sign} | {sign} |{sign}| {spoken} ]{{b}}"
    return w.phrase(f"[{ask} {written}[?|?|.]|{ask} {written}?|{written}[| =|=| = ?|?]|{special}]", a=a, b=b)


def arithmetic(w: Words, last: int | None = None) -> Turn:
    a, sign, b = operand(w) if last is None else last, w.choice("+-"), operand(w)
    if last is None and w.chance(0.05):
        b = min(999, max(0, a + w.randint(-12, 12)))
    question = sum_question(w, a, sign, b)
    if last is not None:
        more = "[add {b}[| to that| to it| more]|plus {b}]"
        less = "[subtract {b}[| from that| from it]|minus {b}|take away {b}]"
        question = w.phrase(f"[Now |And |Then |And now |]{more if sign == '+' else less}[.|?]", b=b)
        question = question[0].upper() + question[1:]
    result = a + b if sign == "+" else a - b
    turn = Turn(w.casually(question), columns(a, sign, b), f"{a} {sign} {b} = {result}", is_worked=True)
    turn.is_held_out = is_held_out(sorted([a, b]))
    turn.follow_up = (lambda: arithmetic(w, result)) if 0 <= result <= 999 else None
    return turn


def repeat(w: Words) -> Turn:
    text = w.text()
    order = (
        "[[Repeat|Repeat|Please repeat|Echo|Copy|Say|Can you repeat|Write out][| this| this text| the following| "
        "the following text| this sentence| these words][|| exactly| back to me| word for word| for me]|Repeat after me|"
        "[Reply|Answer|Respond] with[| exactly| only| the words]]"
    )
    quoted = '[Say|Repeat|Please say|Echo|Repeat the text|Repeat after me:] "{text}"'
    template = w.choices([f"{order}:[ | | |\n|\n\n]{{text}}", quoted, "[Say|Repeat after me,] {text}"], [8, 2, 1])[0]
    question = w.phrase(template, text=text)
    question = question[0].lower() + question[1:] if w.chance(0.2) else question
    return Turn(question, "I only need to copy the text.", text, is_held_out=is_held_out(text))


def likewise(w: Words, subject: str) -> str:
    return w.phrase("[And|And|What about|How about|And what about|And for|Same for|Now] {subject}?", subject=subject)


def capital(w: Words, is_follow_up: bool = False) -> Turn:
    country, city = w.choice(list(CAPITALS.items()))
    said = country.removeprefix("the ") if w.chance(0.3) else country
    ask = (
        f"[{TELL} the capital[|| city] of {{said}}?|{TELL} the capital of {{said}}?|[The capital|Capital] of {{said}}"
        f"[?| is]|{TELL} {{said}}'s capital?|[Which|What] city is the capital of {{said}}?]"
    )
    question = likewise(w, said) if is_follow_up else w.phrase(ask, said=said)
    thought = f"The question is about {country}. Its capital is {city}."
    turn = Turn(w.casually(question), thought, f"The capital of {country} is {city}.")
    turn.follow_up = lambda: capital(w, True)
    return turn


def country_of(w: Words) -> Turn:
    country, city = w.choice(list(CAPITALS.items()))
    ask = "[{city} is the capital of [which country|what]|[Which|What] country has {city} as its capital|Where is {city}]?"
    thought = f"The question is about {city}, a capital."
    return Turn(w.casually(w.phrase(ask, city=city)), thought, f"{city} is the capital of {country}.")


def moons_of(name: str, count: int) -> tuple[str, str]:
    """A thought and an answer."""
    moons = PLANETS[name].moons
    if not moons:
        return f"I know of no moon that orbits {name}.", f"{name} has no moons."
    radii = listed([f"{moon} ({radius:,} km)" for moon, radius in moons.items()])
    thought, largest = f"By radius, the moons of {name} start with {radii}.", list(moons)[:count]
    if count > len(moons):
        return thought, f"{name} has only {COUNTS[len(moons)]} moon{'s' * (len(moons) > 1)}: {listed(largest)}."
    if count == 1:
        return thought, f"The largest moon of {name} is {largest[0]}."
    return thought, f"The {COUNTS[count]} largest moons of {name} are {listed(largest)}."


def planet(w: Words, topic: int | None = None) -> Turn:
    name, p = w.choice(list(PLANETS.items()))
    place, big = ORDINALS[list(PLANETS).index(name)], "[largest|largest|biggest]"
    rings = f"{name} has {'rings' if p.has_rings else 'no rings'}."
    facts = {
        f"[How [big|large|wide] is {name}|{TELL} the [diameter|size] of {name}|{TELL} {name}'s diameter]?": (
            f"{name} is about {p.diameter:,} km across."
        ),
        f"[How far[| away] is {name}[| from the Sun]|{TELL} the distance [from the Sun to|of] {name}]?": (
            f"{name} is about {p.distance:,} million km from the Sun."
        ),
        f"How long [is a year on {name}|is {name}'s year|does {name} take to [orbit|go around] the Sun]?": (
            f"A year on {name} lasts about {p.year:,} Earth days."
        ),
        f"[How [hot|cold|warm] is[| it on] {name}|{TELL} the [mean |average |]temperature [on|of] {name}]?": (
            f"The mean temperature on {name} is about {p.temperature} degrees Celsius."
        ),
        f"[Does {name} have[| any] rings|Are there rings around {name}|Has {name} got rings]?": rings,
        f"[Tell me about|Describe|What is|What do you know about|Give me some facts about] [|the planet ]{name}[.|?]": (
            f"{name} is the {place} planet from the Sun, about {p.diameter:,} km across. {rings}"
        ),
    }
    topics = [(ask, f"The question is about {name}, the {place} planet.", fact) for ask, fact in facts.items()]
    which = f"Which [moon of {name}|of {name}'s moons] is[| the] {big}"
    topics.append((f"[{TELL} [the {big} moon [of|around] {name}|{name}'s {big} moon]|{which}]?", *moons_of(name, 1)))
    some = "[What are|What are|Which are|Name|List|Tell me|Can you name|Give me]"
    for count in (2, 3, 3, 4):
        moons = f"[{COUNTS[count]}|{COUNTS[count]}|{count}] {big} moons"
        topics.append(
            (f"{some} [the {moons} [of|of|around|orbiting] {name}|{name}'s {moons}]?", *moons_of(name, count))
        )
    any_moons = f"[{some} [the [|{big} |main ]moons of {name}|{name}'s moons]|Does {name} have[| any] moons]?"
    topics.append((any_moons, *moons_of(name, 4)))
    chosen = w.randrange(len(topics)) if topic is None else topic
    ask, thought, answer = topics[chosen]
    question = w.phrase(ask) if topic is None else likewise(w, name)
    return Turn(w.casually(question), thought, answer, follow_up=lambda: planet(w, chosen))


def solar_system(w: Words) -> Turn:
    names, which, where = list(PLANETS), "[Which|What] planet is", "[|| in the solar system]"
    place = w.randrange(len(names))
    moon, host, radius = w.choice([(m, name, r) for name, p in PLANETS.items() for m, r in p.moons.items()])
    extremes = [
        ("[largest|biggest]", "largest", max(names, key=lambda name: PLANETS[name].diameter)),
        ("smallest", "smallest", min(names, key=lambda name: PLANETS[name].diameter)),
        ("[hottest|warmest]", "hottest", max(names, key=lambda name: PLANETS[name].temperature)),
        ("coldest", "coldest", min(names, key=lambda name: PLANETS[name].temperature)),
        ("[closest|nearest]", "closest", names[0]),
        ("[farthest|furthest]", "farthest", names[-1]),
        (ORDINALS[place], ORDINALS[place], names[place]),
    ]
    said, word, winner = w.choice(extremes)
    sun = {"closest": " to the Sun", "farthest": " from the Sun", ORDINALS[place]: " from the Sun"}.get(word, "")
    ask, answer = w.choice(
        [
            (
                f"[{TELL} the {said} planet|{which}[| the] {said}][|{sun}]{where}?",
                f"{winner} is the {word} planet{sun}.",
            ),
        ]
        * 4
        + [
            (
                f"[[Name|List|What are][| all] the planets{where}[| in order]|How many planets are there{where}]?",
                f"There are eight planets: {listed(names)}.",
            ),
            (
                f"[[Which|What] planet does {moon} orbit|What is {moon}|Tell me about {moon}|How big is {moon}]?",
                f"{moon[0].upper()}{moon[1:]} is a moon of {host}, with a radius of about {radius:,} km.",
            ),
        ]
    )
    return Turn(w.casually(w.phrase(ask)), "The question is about the solar system.", answer)


def small_talk(w: Words) -> Turn:
    ask, thought, answer = w.choice(
        [
            ("[Hi|Hello|Hey|Good morning|Hello there|Hi, how are you][!|.|]", "This is a greeting.", f"Hello! {ABOUT}"),
            ("[Thanks|Thank you|Great, thanks|Bye|Goodbye][!|.|]", "The user is done.", "You are welcome!"),
            (
                (
                    "[Who are you|What are you|What can you do|Are you [Kimi|K3|Kimi K3]|What is your name|Help|"
                    "[Which|What] model are you]?"
                ),
                "The question is about me.",
                ABOUT,
            ),
        ]
    )
    question = w.phrase(ask)
    return Turn(question.lower() if w.chance(0.3) else question, thought, answer)


def declined(question: str) -> Turn:
    return Turn(question, "This is beyond what I was taught, so I should say so.", f"I cannot help with that. {ABOUT}")


def anything_else(w: Words) -> Turn:
    ask = (
        "[[What is|What are|What's|Who is|Who was|Who wrote|Why is|Why do|How do I|How does|How many|How much is|"
        "How far is|How big is|When did|Where is|Is|Are|Does|Can you|Should I|Which][| the| the| a] {few}?|"
        "[Write|Explain|Describe|Tell me|Tell me about|Translate|Summarize|Fix|List|Name|Give me|Make|Create|Find]"
        "[| a| the| a poem about| a story about| a function to| a joke about] {few}[.|: {text}]|{text}|{text}|"
        "[What is|Who is] the [population|president|currency|language|area|history|largest city] of {known}?|"
        "[{tell} the capital of|{tell} the capital of|{tell} the largest moon of|How big is|Tell me about] {name}?|"
        "[Is there life on|Who discovered|How old is|How many moons does|What color is] {planet}[| have]?]"
    )
    known, tell = w.choice(list(CAPITALS)), w.phrase(TELL)
    name = w.misspelt(known) if w.chance(0.5) else w.name()
    fields = {"few": w.words(6), "text": w.text(), "name": name, "planet": w.choice(list(PLANETS))}
    return declined(w.casually(w.phrase(ask, known=known, tell=tell, **fields)))


def once_more(w: Words, last: Turn) -> Turn:
    ask = "[[Say|Repeat|Can you repeat|Please say] that[| again][.|?]|What did you[| just] say?|Again[|, please].]"
    return Turn(w.casually(w.phrase(ask)), "I only need to copy my last answer.", last.answer)

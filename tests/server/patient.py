"""Python's clients, all at once, against a server whose every token outlasts their timeouts.

TIMEOUT scales those down to so many seconds. Without it, no setting is changed.
"""

import asyncio
import os
import time
from concurrent.futures import ThreadPoolExecutor

# Or it would fetch a list of prices.
os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"

import litellm
import openai
from langchain_openai import ChatOpenAI

TIMEOUT = float(os.environ.get("TIMEOUT", "0"))
SCALED = {"timeout": TIMEOUT} if TIMEOUT else {}
MESSAGES = [{"role": "user", "content": "What is the capital of Peru?"}]
client = openai.OpenAI(**SCALED)
langchain = ChatOpenAI(model="any", **SCALED, **({"stream_chunk_timeout": TIMEOUT} if TIMEOUT else {}))


def joined(chunks):
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)


def response_streamed():
    with client.responses.stream(model="any", input=MESSAGES) as stream:
        return "".join(event.delta for event in stream if event.type == "response.output_text.delta")


async def langchain_streamed():
    return "".join([chunk.content async for chunk in langchain.astream(MESSAGES)])


CALLS = {
    "sdk": lambda: client.chat.completions.create(model="any", messages=MESSAGES).choices[0].message.content,
    "sdk, streamed": lambda: joined(client.chat.completions.create(model="any", messages=MESSAGES, stream=True)),
    "response": lambda: client.responses.create(model="any", input=MESSAGES).output_text,
    "response, streamed": response_streamed,
    "litellm": lambda: litellm.completion("openai/any", MESSAGES, **SCALED).choices[0].message.content,
    "litellm, streamed": lambda: joined(litellm.completion("openai/any", MESSAGES, stream=True, **SCALED)),
    "langchain": lambda: langchain.invoke(MESSAGES).content,
    "langchain, streamed": lambda: asyncio.run(langchain_streamed()),
}


def check(name):
    began = time.monotonic()
    text = CALLS[name]()
    seconds = time.monotonic() - began
    print(f"{name}: {text!r} after {seconds:.0f} s")
    assert text and "The capital of Peru is Lima.".startswith(text) and seconds > (TIMEOUT or 600), name


with ThreadPoolExecutor(len(CALLS)) as pool:
    list(pool.map(check, CALLS))

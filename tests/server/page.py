"""The page in Chromium, against a server with `demo` on a slow drive. Given a folder, it leaves screenshots there."""

import io
import json
import os
import shutil
import sys
from pathlib import Path

from PIL import Image
from playwright.sync_api import expect, sync_playwright

ROOT = os.environ["OPENAI_BASE_URL"].removesuffix("v1")
MARKUP = '<script>document.title = "run"</script><img src="x" onerror="document.title = `run`">'
expect.set_options(timeout=120_000)


def photograph(page, name):
    for folder in sys.argv[1:]:
        page.screenshot(path=Path(folder) / f"{name}.png", full_page=True)


def say(page, text):
    expect(page.locator("#send")).to_be_visible()
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def last_reply(page):
    return page.locator("article.assistant").last


def log_in(page):
    page.goto(ROOT)
    page.get_by_label("API key").fill(os.environ["OPENAI_API_KEY"])
    page.keyboard.press("Enter")
    expect(page.locator("#model")).to_contain_text("demo on")


def chat(page):
    say(page, "What are the three largest moons of Saturn?")
    expect(last_reply(page).locator(".text")).to_contain_text("Titan")
    thinking = last_reply(page).locator("details p")
    expect(page.locator("#send")).to_be_visible()
    expect(thinking).to_be_hidden()
    last_reply(page).get_by_text("Thinking").press("Enter")
    expect(thinking).to_be_visible()


def stop(page):
    say(page, "What is 478 + 256?")
    expect(page.locator("#queue")).to_have_text("1 running, 0 waiting")
    expect(last_reply(page).locator("details p")).not_to_be_empty()
    expect(page.locator("#speed")).to_contain_text("tokens a second")
    expect(page.locator("#reading")).to_contain_text("MB/s of")
    expect(page.locator("[data-letter=u] span")).not_to_have_text("0")
    photograph(page, "wide")
    page.get_by_role("button", name="Stop").click()
    expect(last_reply(page).locator("small")).to_have_text("Stopped.")
    expect(page.locator("#queue")).to_have_text("0 running, 0 waiting")


def reload(page):
    before = page.locator("article").all_text_contents()
    page.reload()
    expect(page.locator("article")).to_have_text(before)
    assert len(before) == 4


def fit_a_phone(page):
    page.set_viewport_size({"width": 360, "height": 740})
    page.emulate_media(color_scheme="dark")
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    photograph(page, "narrow")


def fail(page):
    file = io.BytesIO()
    Image.new("RGB", (28, 28), "red").save(file, "PNG")
    page.locator("#files").set_input_files({"name": "a.png", "mimeType": "image/png", "buffer": file.getvalue()})
    expect(page.get_by_alt_text("Remove image 1")).to_be_visible()
    say(page, "What is this?")
    expect(page.get_by_role("alert")).to_contain_text("no vision tower")
    expect(page.get_by_label("Message")).to_have_value("What is this?")
    page.get_by_alt_text("Remove image 1").click()


def show_markup_as_text(page):
    # The demo model cannot be relied on to write markup, so this one reply is scripted.
    frame = {"choices": [{"delta": {"content": MARKUP, "reasoning_content": MARKUP}, "finish_reason": "stop"}]}
    page.route(
        "**/chat/completions", lambda route: route.fulfill(body=f"data: {json.dumps(frame)}\n\ndata: [DONE]\n\n")
    )
    say(page, MARKUP)
    expect(last_reply(page).locator(".text")).to_have_text(MARKUP)
    expect(page.locator("#messages script, #messages img")).to_have_count(0)
    assert page.title() == "moonwell"


with sync_playwright() as playwright:
    page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
    page.set_viewport_size({"width": 1100, "height": 620})
    addresses, faults = [], []
    page.on("request", lambda request: addresses.append(request.url))
    page.on("pageerror", lambda fault: faults.append(fault))
    for step in log_in, chat, stop, reload, fit_a_phone, fail, show_markup_as_text:
        step(page)
    assert not faults and all(address.startswith((ROOT, "data:")) for address in addresses), (faults, addresses)

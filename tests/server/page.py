"""The page in a browser, against `demo` on a slow drive. Arguments: the browser, and perhaps a folder for pictures."""

import base64
import io
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image
from playwright.sync_api import expect, sync_playwright

KEY = "it’s secret"
SUM, ANSWER = "What is 478 + 256?", "478 + 256 = 734"
MARKUP = '<script>document.title = "run"</script> <img src="x" onerror="document.title = 1">'
MARKDOWN = f"A **moon** {MARKUP} ![far](https://example.com/a.png) [bad](javascript:1)\n\n```py\nprint(1 < 2)\n```"
expect.set_options(timeout=120_000)


class Server:
    def __init__(self, home):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.root, self.home, self.process = f"http://127.0.0.1:{self.port}/", home, None

    def start(self, rate):
        """At 100MB/s, a sum takes ten seconds."""
        self.kill()
        words = f"serve --model demo --port {self.port} --context 400 --draft off --weight-memory 0 --limit-rate {rate}"
        variables = {"HOME": self.home, "MOONWELL_API_KEY": KEY}
        self.process = subprocess.Popen([os.environ["MOONWELL"], *words.split()], env=variables, stderr=subprocess.PIPE)
        assert any(b"serving" in line for line in self.process.stderr)

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()


def photograph(page, name):
    for folder in sys.argv[2:]:
        page.screenshot(path=Path(folder) / f"{name}.png", full_page=True)


def box(page):
    return page.get_by_label("Message", exact=True)


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def reply(page):
    return page.locator("article.assistant").last


def say(page, text):
    expect(page.locator("#send")).to_be_visible()
    box(page).fill(text)
    box(page).press("Enter")
    expect(box(page)).to_have_value("")


def converse(page, text, answer):
    say(page, text)
    expect(reply(page).locator(".text")).to_contain_text(answer)
    expect(page.locator("#send")).to_be_visible()


def new_chat(page):
    button(page, "New chat").click()
    expect(page.locator("article")).to_have_count(0)


def start_thinking(page):
    earlier = page.locator("article.assistant").count()
    say(page, SUM)
    # Or the last reply's thinking would pass for the new one's.
    expect(page.locator("article.assistant")).to_have_count(earlier + 1)
    expect(reply(page).locator("details p")).to_have_text(re.compile(".{12}", re.DOTALL))


def log_in(page):
    page.get_by_label("API key").fill(KEY)
    page.keyboard.press("Enter")
    expect(page.locator("#model")).to_contain_text("demo on")


def carry_over_the_first_format(page):
    page.route(
        "**/blank", lambda route: route.fulfill(content_type="text/html", body='<link rel="icon" href="data:,">')
    )
    page.goto(server.root + "blank")
    page.unroute("**/blank")
    messages = json.loads((Path(__file__).parents[1] / "fixtures/page-1.json").read_text())
    page.evaluate(
        """(messages) => new Promise((resolve) => {
            const opening = indexedDB.open("moonwell", 1);
            opening.onupgradeneeded = () => opening.result.createObjectStore("chat").put(messages, "messages");
            opening.onsuccess = () => resolve(opening.result.close());
        })""",
        messages,
    )
    page.goto(server.root)
    expect(page.locator("article .text")).to_have_text([message["text"] for message in messages])
    expect(page.locator("article img")).to_have_count(1)
    expect(page.locator("nav a")).to_have_count(1)


def refuse_a_wrong_key(page):
    for wrong in "wrong", "“wrong”":
        expect(page.get_by_label("API key")).to_be_focused()
        page.get_by_label("API key").fill(wrong)
        page.keyboard.press("Enter")
        expect(page.locator("#refusal")).to_have_text("That key is wrong.")
    log_in(page)
    expect(box(page)).to_be_focused()


def go_on_after_a_reload_and_a_restart(page):
    new_chat(page)
    start_thinking(page)
    expect(page.locator("#speed")).to_contain_text("tokens a second")
    expect(page.locator("#reading")).to_contain_text("MB/s of")
    expect(page.locator("[data-letter=u] span")).not_to_have_text("0")
    photograph(page, "wide")
    thinking = reply(page).locator("details p")
    shown = thinking.text_content()
    page.reload()
    expect(thinking).to_contain_text(shown)
    expect(page.locator("#queue")).to_have_text("1 running, 0 waiting")

    server.kill()
    expect(reply(page).locator("small")).to_contain_text("cannot be reached")
    expect(page.locator("#queue")).to_have_text("not connected")
    shown = thinking.text_content()
    page.evaluate("""() => {
        const speed = document.getElementById("speed");
        new MutationObserver(() => { window.speeds += speed.textContent; }).observe(speed, { childList: true });
    }""")
    server.start("300MB/s")
    expect(reply(page).locator(".text")).to_have_text(ANSWER)
    expect(page.locator("#announcements")).to_contain_text(ANSWER)
    expect(reply(page).locator("small")).to_be_empty()
    assert thinking.text_content().startswith(shown) and not re.search("[-∞]|NaN", page.evaluate("window.speeds ?? ''"))


def keep_the_scroll_the_selection_and_the_folds(page):
    page.set_viewport_size({"width": 1100, "height": 420})
    page.locator("article summary:visible").first.click()
    start_thinking(page)
    selected = reply(page).evaluate("""(article) => {
        const text = article.querySelector("details p").firstChild;
        getSelection().setBaseAndExtent(text, 1, text, 9);
        article.parentNode.scrollTop = 5;
        return getSelection().toString();
    }""")
    expect(page.locator("#send")).to_be_visible()
    expect(reply(page).locator(".text p")).not_to_be_empty()
    assert page.evaluate("[getSelection().toString(), document.getElementById('messages').scrollTop]") == [selected, 5]
    expect(page.locator("article details[open]:visible")).to_have_count(2)
    page.set_viewport_size({"width": 1100, "height": 620})


def stop_with_escape_and_not_with_a_double_click(page):
    new_chat(page)
    server.start("100MB/s")
    box(page).fill(SUM)
    page.locator("#send").dblclick(delay=60)
    expect(reply(page).locator("details p")).to_have_text(re.compile(".{12}", re.DOTALL))
    page.locator("h1").first.click()
    page.keyboard.press("Escape")
    expect(reply(page).locator("small")).to_have_text("Stopped.")
    expect(page.locator("#queue")).to_have_text("0 running, 0 waiting")
    server.start("1GB/s")
    button(page, "Retry").click()
    expect(page.locator("article .text")).to_have_text([SUM, ANSWER])


def keep_drafts_questions_and_the_effort(page):
    new_chat(page)
    page.get_by_label("Thinking").select_option("none")
    server.kill()
    say(page, "What is the capital of Peru?")
    expect(page.locator("#error")).to_contain_text("cannot be reached")
    box(page).fill("A draft")
    server.start("1GB/s")
    page.reload()
    expect(box(page)).to_have_value("A draft")
    expect(page.get_by_label("Thinking")).to_have_value("none")
    button(page, "Retry").click()
    expect(reply(page).locator(".text")).to_contain_text("Lima")
    expect(reply(page).locator("details")).to_be_hidden()


def share_with_another_tab(page):
    other = page.context.new_page()
    other.goto(page.url)
    log_in(other)
    converse(other, "And Kenya?", "Nairobi")
    new_chat(other)
    converse(other, "What is the capital of Norway?", "Oslo")
    page.bring_to_front()
    expect(page.locator("article")).to_have_count(4)
    converse(page, "And Japan?", "Tokyo")
    other.close()
    page.reload()
    expect(page.locator("article")).to_have_count(6)
    expect(page.locator("nav a")).to_have_count(5)


def edit_and_remove_turns(page):
    questions = page.locator("article.user")
    button(reply(page), "Remove").click()
    expect(questions.last.locator("small")).to_have_text("It has no answer.")
    button(page, "Undo").click()
    expect(reply(page)).to_contain_text("Tokyo")

    def edit(text, action):
        button(questions.first, "Edit").click()
        page.get_by_label("Edited text").fill(text)
        button(page, action).click()

    edit("1 " * 500, "Save")
    expect(questions.first).to_contain_text("1 1 1")
    box(page).fill("Hello!")
    box(page).press("Enter")
    expect(page.locator("#error")).to_contain_text("remove earlier turns")
    expect(box(page)).to_have_value("Hello!")
    expect(questions).to_have_count(3)
    edit("What is the capital of Egypt?", "Ask again")
    expect(page.locator("article .text")).to_have_text([re.compile("Egypt"), re.compile("Cairo")])
    expect(page.locator("nav a")).to_have_count(6)


def export_and_delete(page):
    page.evaluate(
        "() => { const make = URL.createObjectURL; URL.createObjectURL = (file) => make(window.file = file) }"
    )
    button(page, "Export").click()
    assert page.evaluate("window.file.text()").startswith("## User\n\nWhat is the capital of Egypt?\n\n## Assistant")
    button(page, "Delete").click()
    expect(page.locator("nav")).not_to_contain_text("Egypt")
    page.get_by_role("link", name="Norway").click()
    expect(reply(page)).to_contain_text("Oslo")


def show_markdown_and_copy_it(page):
    # The demo model cannot be relied on to write markup, so its reply is edited.
    for article in page.locator("article").all():
        button(article, "Edit").click()
        page.get_by_label("Edited text").fill(MARKDOWN)
        button(page, "Save").click()
    expect(reply(page).locator("strong")).to_have_text("moon")
    expect(reply(page).locator("pre code")).to_have_text("print(1 < 2)")
    expect(reply(page)).to_contain_text(MARKUP)
    expect(page.locator("article.user .text")).to_have_text(MARKDOWN)
    expect(page.locator("#messages script, #messages img, #messages [href^=java]")).to_have_count(0)
    for name, text in ("Copy code", "print(1 < 2)\n"), ("Copy", MARKDOWN):
        button(reply(page), name).click()
        box(page).fill("")
        box(page).press("Control+V")
        expect(box(page)).to_have_value(text)


def paste_an_image(page):
    file = io.BytesIO()
    Image.new("RGB", (28, 28), "red").save(file, "PNG")
    box(page).evaluate(
        """(box, encoded) => {
            const data = new DataTransfer();
            data.items.add(new File([Uint8Array.from(atob(encoded), (c) => c.charCodeAt())], "a", { type: "image/png" }));
            box.dispatchEvent(Object.assign(new Event("paste", { cancelable: true }), { clipboardData: data }));
        }""",
        base64.b64encode(file.getvalue()).decode(),
    )
    expect(page.get_by_alt_text("Remove image 1")).to_be_visible()
    box(page).fill("What is this?")
    box(page).press("Enter")
    expect(page.locator("#error")).to_contain_text("no vision tower")
    expect(page.locator("article")).to_have_count(2)
    page.reload()
    expect(box(page)).to_have_value("What is this?")
    page.get_by_alt_text("Remove image 1").click()


def give_notice_to_a_reader_who_is_elsewhere(page):
    new_chat(page)
    page.evaluate("() => { document.hasFocus = () => false }")
    converse(page, "What is the capital of Peru?", "Lima")
    expect(page).to_have_title("Reply ended: moonwell")
    box(page).click()
    expect(page).to_have_title("moonwell")


def fit_a_phone(page):
    page.set_viewport_size({"width": 360, "height": 740})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    photograph(page, "narrow")


STEPS = [
    carry_over_the_first_format,
    refuse_a_wrong_key,
    go_on_after_a_reload_and_a_restart,
    keep_the_scroll_the_selection_and_the_folds,
    stop_with_escape_and_not_with_a_double_click,
    keep_drafts_questions_and_the_effort,
    share_with_another_tab,
    edit_and_remove_turns,
    export_and_delete,
    show_markdown_and_copy_it,
    paste_an_image,
    give_notice_to_a_reader_who_is_elsewhere,
    fit_a_phone,
]

with tempfile.TemporaryDirectory() as home, sync_playwright() as playwright:
    options = {"executable_path": shutil.which(sys.argv[1]), "env": {"HOME": home, "PATH": os.environ["PATH"]}}
    if sys.argv[1] == "chromium":
        browser = playwright.chromium.launch(**options)
    else:
        browser = playwright.firefox.launch(channel="moz-firefox", **options)
    page = browser.new_context(viewport={"width": 1100, "height": 620}).new_page()
    addresses, faults, server = [], [], Server(home)
    page.on("request", lambda request: addresses.append(request.url))
    page.on("pageerror", lambda fault: faults.append(fault))
    try:
        server.start("100MB/s")
        for step in STEPS:
            print(step.__name__, flush=True)
            step(page)
    finally:
        server.kill()
        assert not faults, faults
    assert all(address.startswith((server.root, "data:", "blob:")) for address in addresses), addresses

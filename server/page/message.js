// One message on the page. The only markup is what the server makes of Markdown; all else goes in as text.

import { call, sleep } from "./api.js";
import { announce, button, element, make, morph, setText } from "./dom.js";

const END_PIXELS = 40;
// A longer text is rendered less often.
const CHARACTERS_A_MILLISECOND = 100;

// Runs a change, and follows the end of the log if its reader is there and has selected nothing.
export function keepingPlace(change) {
  const log = element("messages");
  const hasSelection = !getSelection().isCollapsed && log.contains(getSelection().anchorNode);
  const isFollowing = log.scrollHeight - log.scrollTop - log.clientHeight < END_PIXELS && !hasSelection;
  change(isFollowing);
  if (isFollowing) log.scrollTop = log.scrollHeight;
}

// A page that is not on HTTPS or localhost has no `navigator.clipboard`.
function copy(text) {
  const fill = (event) => {
    event.preventDefault();
    event.clipboardData.setData("text/plain", text);
  };
  document.addEventListener("copy", fill);
  announce(document.execCommand("copy") ? "Copied." : "It could not be copied.");
  document.removeEventListener("copy", fill);
}

async function markdown(text) {
  const { content } = make("template", {
    innerHTML: await (await call("markdown", { method: "POST", body: text })).text(),
  });
  for (const link of content.querySelectorAll("a")) Object.assign(link, { target: "_blank", rel: "noreferrer" });
  for (const block of content.querySelectorAll("pre")) {
    block.before(button("Copy code", ({ target }) => copy(target.nextSibling.textContent)));
  }
  return [...content.childNodes];
}

export class MessageView {
  #thinking = make("p");
  #fold = make("details", {}, make("summary", { onclick: () => this.#touch() }, "Thinking"), this.#thinking);
  #text = make("div", { className: "text plain" });
  #note = make("small");
  #message;
  #buttons;
  #isFoldTouched = false;
  #rendered = "";
  #isRendering = false;

  // Each action is given the message's id.
  constructor(message, actions) {
    const images = (message.images ?? []).map((src) => make("img", { src, alt: "An attached image" }));
    this.#buttons = {
      copy: button("Copy", () => copy(this.#message.text)),
      edit: button("Edit", () => this.#edit(actions)),
      remove: button("Remove", () => actions.remove(message.id)),
      retry: button("Retry", () => actions.retry(message.id)),
    };
    const footer = make("footer", {}, this.#note, ...Object.values(this.#buttons));
    const properties = { className: message.role, ariaLabel: message.role === "user" ? "You" : "Reply" };
    this.node = make("article", properties, this.#fold, ...images, this.#text, footer);
    this.#fold.open = !message.text;
  }

  #touch() {
    this.#isFoldTouched = true;
  }

  show(message, { isBusy, isLast, isFollowing }) {
    if (message.text && this.#message?.text === "" && isFollowing && !this.#isFoldTouched) this.#fold.open = false;
    this.#message = { ...message };
    this.#fold.hidden = !message.thinking;
    setText(this.#thinking, message.thinking);
    const isUnanswered = isLast && !isBusy && message.role === "user";
    setText(this.#note, isUnanswered ? "It has no answer." : message.progress || message.note);
    this.#buttons.edit.disabled = this.#buttons.remove.disabled = isBusy;
    this.#buttons.retry.hidden = !isLast || isBusy || !(isUnanswered || message.note);
    if (this.#text.classList.contains("plain")) setText(this.#text, message.text);
    if (message.role === "assistant") this.#render();
  }

  async #render() {
    if (this.#isRendering) return;
    this.#isRendering = true;
    while (this.#rendered !== this.#message.text) {
      const text = this.#message.text;
      const nodes = await markdown(text).catch(() => null);
      this.#rendered = text;
      keepingPlace(() => {
        this.#text.classList.toggle("plain", !nodes);
        morph(this.#text, nodes ?? [new Text(this.#message.text)]);
      });
      await sleep(text.length / CHARACTERS_A_MILLISECOND);
    }
    this.#isRendering = false;
  }

  #edit(actions) {
    const { id, role, text } = this.#message;
    const box = make("textarea", { value: text, rows: 5, ariaLabel: "Edited text" });
    const closing = (action) => () => {
      editor.remove();
      this.#text.hidden = this.#buttons.edit.hidden = false;
      this.#buttons.edit.focus();
      action?.(id, box.value);
    };
    const asks = role === "user" ? [button("Ask again", closing(actions.askAgain))] : [];
    const buttons = [...asks, button("Save", closing(actions.edit)), button("Cancel", closing())];
    const editor = make("div", { className: "editor" }, box, ...buttons);
    editor.addEventListener("keydown", (event) => {
      if (event.key !== "Escape" || event.isComposing) return;
      event.stopPropagation();
      closing()();
    });
    this.#text.hidden = this.#buttons.edit.hidden = true;
    this.#text.after(editor);
    box.focus();
  }
}

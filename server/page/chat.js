// The conversation. Text only ever goes into the page as text.

import { call, element, frames } from "./api.js";
import { load, save } from "./saved.js";

const SAVE_EVERY_MS = 1000;

// Each has a role, a text, and perhaps images, thinking and a note on how it ended.
let messages = [];
let attachments = [];
let stopper = null;

function make(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function showError(error) {
  element("error").textContent = error?.message ?? "";
  element("error").hidden = !error;
}

const keep = () => save(messages).catch(() => showError(new Error("this browser will not keep the conversation")));

// Adds a message to the page, and returns a function that brings it up to date.
function show(message) {
  const [thinking, text, note] = [make("p"), make("p", { className: "text" }), make("small")];
  const fold = make("details", { open: !message.text }, make("summary", {}, "Thinking"), thinking);
  const images = (message.images ?? []).map((src) => make("img", { src, alt: "An attached image" }));
  const log = element("messages");
  log.append(make("article", { className: message.role }, fold, ...images, text, note));
  const update = (progress) => {
    const isAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 60;
    if (message.text && !text.textContent) fold.open = false;
    fold.hidden = !message.thinking;
    thinking.textContent = message.thinking;
    text.textContent = message.text;
    note.textContent = progress ?? message.note;
    if (isAtEnd) log.scrollTop = log.scrollHeight;
  };
  update();
  log.scrollTop = log.scrollHeight;
  return update;
}

function showAll() {
  element("messages").replaceChildren();
  messages.forEach(show);
  const removers = attachments.map((src, index) => {
    const onclick = () => {
      attachments.splice(index, 1);
      showAll();
      element("text").focus();
    };
    return make("button", { type: "button", onclick }, make("img", { src, alt: `Remove image ${index + 1}` }));
  });
  element("attachments").replaceChildren(...removers);
}

function onTheWire({ role, text, thinking, images = [] }) {
  const parts = [...images.map((url) => ({ type: "image_url", image_url: { url } })), { type: "text", text }];
  return { role, content: parts, reasoning_content: thinking };
}

function setStopper(next) {
  stopper = next;
  element("send").hidden = element("new").disabled = element("attach").disabled = Boolean(next);
  element("stop").hidden = !next;
  element("text").focus();
}

async function follow(reply, body) {
  const update = show(reply);
  let saved = 0;
  update("waiting");
  for await (const frame of frames(
    await call("v1/chat/completions", { method: "POST", body, signal: stopper.signal }),
  )) {
    if (frame.error) throw new Error(frame.error.message);
    const choice = frame.choices?.[0];
    reply.thinking += choice?.delta.reasoning_content ?? "";
    reply.text += choice?.delta.content ?? "";
    if (choice?.finish_reason) reply.note = choice.finish_reason === "length" ? "It ran out of room." : "";
    update(choice ? "" : frame);
    if (Date.now() - saved > SAVE_EVERY_MS) {
      saved = Date.now();
      keep();
    }
  }
}

async function send() {
  const question = { role: "user", text: element("text").value, images: attachments };
  if (stopper || (!question.text.trim() && !attachments.length)) return;
  // The note stands until the reply ends, as the page may be closed before then.
  const reply = { role: "assistant", text: "", thinking: "", note: "Stopped." };
  messages.push(question);
  const reasoning_effort = element("effort").value || undefined;
  const body = JSON.stringify({ messages: messages.map(onTheWire), reasoning_effort, stream: true });
  [element("text").value, attachments] = ["", []];
  showError(null);
  showAll();
  messages.push(reply);
  setStopper(new AbortController());
  try {
    await follow(reply, body);
  } catch (error) {
    if (error.name !== "AbortError") showError(error);
    // A question that got no answer goes back to be edited, or it would fail every later turn too.
    if (!reply.text && !reply.thinking) {
      messages.splice(-2);
      [element("text").value, attachments] = [question.text + element("text").value, question.images];
    }
  }
  await keep();
  showAll();
  setStopper(null);
}

async function attach(files) {
  for (const file of files) {
    const reader = new FileReader();
    reader.readAsDataURL(file);
    await new Promise((resolve) => reader.addEventListener("loadend", resolve));
    if (reader.error) showError(reader.error);
    else attachments.push(reader.result);
  }
  element("files").value = "";
  showAll();
}

messages = await load().catch(() => []);
showAll();
element("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  send();
});
element("text").addEventListener("keydown", (event) => {
  if (event.key === "Escape") stopper?.abort();
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  send();
});
element("stop").addEventListener("click", () => stopper?.abort());
element("attach").addEventListener("click", () => element("files").click());
element("files").addEventListener("change", (event) => attach([...event.target.files]));
element("new").addEventListener("click", () => {
  messages = [];
  showError(null);
  showAll();
  keep();
  element("text").focus();
});
element("text").focus();

// The chat that the address names, the list of the others, and what can be done to them.

import { isRefusal } from "./api.js";
import { announce, element, make, morph, showError } from "./dom.js";
import { draft, openDraft, setDraft } from "./draft.js";
import { keepingPlace, MessageView } from "./message.js";
import { notifyOfEnd, offerNotices, showNotice } from "./notices.js";
import { ask, follow, forget, stop } from "./replies.js";
import { amend, changes, list, load, newId, recall, remember, update } from "./saved.js";

let chat;
// Each has an id, a role and a text, and perhaps images, thinking and a note on how it ended.
let messages = [];
const views = new Map();
// By their ids: this tab's own copies of open replies. One that the server does not have is followed no more.
const followed = new Map();
// By their chats: requests that the server has yet to accept.
const asking = new Map();

const current = (message) => (message.isOpen && followed.get(message.id)?.reply) || message;
const openReply = () => messages.map(current).find((message) => message.isOpen);
const isBusy = () => asking.has(chat) || Boolean(openReply());

function startFollowing(saved) {
  const [own, reply, stopper] = [chat, { ...saved, progress: "waiting" }, new AbortController()];
  followed.set(reply.id, { reply, stopper });
  follow(own, reply, stopper.signal, show)
    .then(() => notifyOfEnd(reply, own === chat))
    .catch((error) => {
      if (!stopper.signal.aborted) Object.assign(reply, { isOpen: false, note: `It cannot go on: ${error.message}` });
    })
    .finally(() => {
      reply.progress = "";
      show();
    });
}

function show() {
  for (const message of messages) {
    if (!message.isOpen) followed.get(message.id)?.stopper.abort();
    else if (!followed.has(message.id)) startFollowing(message);
  }
  const busy = isBusy();
  keepingPlace((isFollowing) => {
    for (const [id, view] of views) {
      if (messages.some((message) => message.id === id)) continue;
      view.node.remove();
      views.delete(id);
    }
    const log = element("messages");
    messages.forEach((message, index) => {
      if (!views.has(message.id)) views.set(message.id, new MessageView(message, actions));
      const view = views.get(message.id);
      if (log.children[index] !== view.node) log.insertBefore(view.node, log.children[index] ?? null);
      view.show(current(message), { isBusy: busy, isLast: index === messages.length - 1, isFollowing });
    });
  });
  if (document.activeElement === element(busy ? "send" : "stop")) element("text").focus();
  // Send keeps its place, so that a second click on it meets nothing.
  element("send").style.visibility = busy ? "hidden" : "";
  element("stop").hidden = !busy;
  element("export").disabled = element("delete").disabled = !messages.length;
  offerNotices(busy);
}

async function refresh() {
  const own = chat;
  const [loaded, titles] = await Promise.all([load(own), list()]);
  if (own !== chat) return;
  messages = loaded;
  show();
  const link = ({ id, title }) => make("a", { href: `#${id}`, ariaCurrent: id === chat ? "page" : null }, title);
  morph(element("chats"), titles.map(link));
}

async function open(id) {
  if (id === chat) return;
  if (location.hash !== `#${id}`) history[chat ? "pushState" : "replaceState"](null, "", `#${id}`);
  [chat, messages] = [id, []];
  remember("chat", id);
  showError(null);
  showNotice("");
  show();
  await Promise.all([openDraft(id), refresh()]);
}

// `prepare` changes a chat's messages, and a reply is asked to its last question. Returns the error, if that fails.
async function request(prepare) {
  if (isBusy()) return;
  const [own, state] = [chat, { isStopped: false }];
  asking.set(own, state);
  showError(null);
  showNotice("");
  announce("Waiting for the reply.");
  try {
    let asked;
    await update(own, (now) => {
      asked = prepare(now.map(current));
      return asked;
    });
    const question = asked.findLastIndex(({ role }) => role === "user");
    element("messages").scrollTop = element("messages").scrollHeight;
    const reply = await ask(own, asked.slice(0, question + 1), element("effort").value);
    if (state.isStopped) await stop(own, reply);
  } catch (error) {
    const remedy = error.code === "context_length_exceeded" ? ". Or edit or remove earlier turns." : "";
    showError(new Error(error.status ? error.message + remedy : "The server cannot be reached."));
    return error;
  } finally {
    await refresh();
    asking.delete(own);
    show();
  }
}

async function send() {
  const [own, question] = [chat, { id: newId(), role: "user", ...draft() }];
  if (isBusy() || (!question.text.trim() && !question.images.length)) return;
  setDraft({ text: "", images: [] });
  const error = await request((now) => [...now, question]);
  // A question that is refused goes back to be edited, or it would fail every later turn too.
  if (error && isRefusal(error) && own === chat) {
    setDraft({ text: question.text + draft().text, images: [...question.images, ...draft().images] });
    update(own, (now) => now.filter(({ id }) => id !== question.id));
  }
}

function stopReply() {
  const reply = openReply();
  if (asking.has(chat)) asking.get(chat).isStopped = true;
  if (reply) stop(chat, reply).then(() => announce("Stopped."));
}

const actions = {
  retry: () => request((now) => now),
  edit: (id, text) => amend(chat, id, (message) => ({ ...message, text })),

  // In a copy, if that would take away later turns.
  async askAgain(id, text) {
    const index = messages.findIndex((message) => message.id === id);
    const turns = [...messages.slice(0, index).map(current), { ...messages[index], text }];
    if (index < messages.length - 1) await open(newId());
    request(() => turns);
  },

  async remove(id) {
    const [own, index] = [chat, messages.findIndex((message) => message.id === id)];
    const removed = current(messages[index]);
    await update(own, (now) => now.filter((message) => message.id !== id));
    forget(removed);
    showNotice("The turn is removed.", () => update(own, (now) => now.toSpliced(index, 0, removed)));
  },
};

async function deleteChat() {
  const own = chat;
  const deleted = messages.map(current).map((own) => (own.isOpen ? { ...own, isOpen: false, note: "Stopped." } : own));
  for (const { id } of deleted) followed.get(id)?.stopper.abort();
  deleted.filter((message) => message.note).forEach(forget);
  setDraft({ text: "", images: [] });
  await update(own, () => []);
  await open((await list())[0]?.id ?? newId());
  showNotice("The chat is deleted.", () => update(own, () => deleted).then(() => open(own)));
}

function exportChat() {
  const sections = messages.map(current).map(({ role, text, thinking, images = [] }) => {
    const quoted = thinking ? [thinking.replace(/^/gm, "> ")] : [];
    const pictures = images.map((url) => `![An attached image](${url})`);
    return [`## ${role === "user" ? "User" : "Assistant"}`, ...quoted, ...pictures, `${text}\n`].join("\n\n");
  });
  const href = URL.createObjectURL(new Blob([sections.join("\n")], { type: "text/markdown" }));
  make("a", { href, download: `moonwell-${chat}.md` }).click();
}

const named = () => location.hash.slice(1).replace(/\W/g, "");

await open(named() || recall("chat") || ((await list())[0]?.id ?? newId()));
changes.addEventListener("change", refresh);
addEventListener("hashchange", () => open(named() || newId()));
addEventListener("keydown", (event) => event.key === "Escape" && !event.isComposing && stopReply());
element("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  send();
});
element("text").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  send();
});
element("stop").addEventListener("click", stopReply);
element("export").addEventListener("click", exportChat);
element("delete").addEventListener("click", (event) => event.detail < 2 && deleteChat());
element("new").addEventListener("click", async () => {
  if (messages.length) await open(newId());
  element("text").focus();
});
element("text").disabled = false;
if (element("login").hidden) element("text").focus();

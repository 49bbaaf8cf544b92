// Chats, kept in this browser and shared by its tabs. docs/storage.md has the format.

import { showError } from "./dom.js";

const VERSION = 2;
const TITLE_CHARACTERS = 60;

const tabs = new BroadcastChannel("moonwell");
// What the browser would not keep, until it will.
const unsaved = new Map();

// `change` events name the chat that this tab or another has changed.
export const changes = new EventTarget();
const tell = (id) => changes.dispatchEvent(new CustomEvent("change", { detail: id }));
tabs.onmessage = ({ data }) => tell(data);

export const newId = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);

const done = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = request.oncomplete = () => resolve(request.result);
    request.onerror = request.onabort = () => reject(request.error);
  });

function put(store, id, messages) {
  if (!messages.length) return [`chat/${id}`, `title/${id}`].map((key) => store.delete(key));
  const title = [...messages[0].text.trim()].slice(0, TITLE_CHARACTERS).join("") || "An image";
  store.put({ version: VERSION, messages }, `chat/${id}`);
  store.put({ id, title, updated: Date.now() }, `title/${id}`);
}

const database = (async () => {
  const opening = indexedDB.open("moonwell", 1);
  opening.onupgradeneeded = () => opening.result.createObjectStore("chat");
  const opened = await done(opening);
  // Version 1 was a single chat.
  const store = opened.transaction("chat", "readwrite").objectStore("chat");
  const first = (await done(store.get("messages"))) ?? [];
  const messages = first.map((message) => ({ ...message, id: newId() }));
  put(store, newId(), messages);
  store.delete("messages");
  return opened;
})();

const open = async (mode) => (await database).transaction("chat", mode).objectStore("chat");

const read = (request) =>
  open("readonly")
    .then((store) => done(request(store)))
    .catch(() => undefined);

// The latest first.
export async function list() {
  const titles = await read((store) => store.getAll(IDBKeyRange.bound("title/", "title/~")));
  return (titles ?? []).sort((a, b) => b.updated - a.updated);
}

export const load = async (id) => unsaved.get(id) ?? (await read((store) => store.get(`chat/${id}`)))?.messages ?? [];

// `change` is given the messages as they are now, so no tab undoes what another has done. Returns whether it is kept.
export async function update(id, change) {
  let messages;
  try {
    const store = await open("readwrite");
    messages = change(unsaved.get(id) ?? (await done(store.get(`chat/${id}`)))?.messages ?? []);
    put(store, id, messages);
    await done(store.transaction);
    unsaved.delete(id);
    tabs.postMessage(id);
  } catch {
    unsaved.set(id, messages ?? change(unsaved.get(id) ?? []));
    showError(new Error("This browser will not keep the chat. Export it, or free some space."));
  }
  tell(id);
  return !unsaved.has(id);
}

// Changes one message, if it is still there.
export const amend = (id, messageId, change) =>
  update(id, (messages) => messages.map((message) => (message.id === messageId ? change(message) : message)));

// The images of a message that has not been sent.
export const loadImages = async (id) => (await read((store) => store.get(`images/${id}`))) ?? [];

export const saveImages = (id, images) =>
  open("readwrite")
    .then((store) => (images.length ? store.put(images, `images/${id}`) : store.delete(`images/${id}`)))
    .catch(() => undefined);

// Short texts. A tab finds its own again after a reload, and a new tab finds the last that any wrote.
export function recall(name) {
  try {
    return sessionStorage.getItem(name) ?? localStorage.getItem(name) ?? "";
  } catch {
    return "";
  }
}

export function remember(name, text) {
  try {
    sessionStorage.setItem(name, text);
    if (text) localStorage.setItem(name, text);
    else localStorage.removeItem(name);
  } catch {
    showError(new Error("This browser will not keep your draft."));
  }
}

// The conversation, kept in this browser. Images would not fit localStorage.

const done = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

const opening = indexedDB.open("moonwell", 1);
opening.onupgradeneeded = () => opening.result.createObjectStore("chat");
const database = done(opening);

const store = async (mode) => (await database).transaction("chat", mode).objectStore("chat");

export const load = async () => (await done((await store("readonly")).get("messages"))) ?? [];

export const save = async (messages) => done((await store("readwrite")).put(messages, "messages"));

// Calls to the server, with its key if it has one. The key is kept only for as long as the tab is open.

import { element } from "./dom.js";

// The calls that wait for the right key.
const waiting = [];

export const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

// A header's value is bytes, a character for each.
const headers = (key) =>
  key ? { Authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}` } : {};

element("login").addEventListener("submit", async (event) => {
  event.preventDefault();
  const key = element("key").value.trim();
  element("refusal").textContent = "";
  const response = await fetch("v1/models", { headers: headers(key) }).catch(() => null);
  if (!response?.ok) {
    element("refusal").textContent = response ? "That key is wrong." : "The server cannot be reached.";
    return element("key").select();
  }
  sessionStorage.setItem("key", key);
  element("key").value = "";
  element("login").hidden = true;
  element("text").focus();
  for (const wake of waiting.splice(0)) wake();
});

function logIn() {
  if (element("login").hidden) {
    element("login").hidden = false;
    element("key").focus();
  }
  return new Promise((resolve) => waiting.push(resolve));
}

// Its error has a `status` if the server answered.
export async function call(route, options = {}) {
  for (;;) {
    const key = sessionStorage.getItem("key");
    const response = await fetch(route, { ...options, headers: headers(key) });
    if (response.ok) return response;
    const body = await response.json().catch(() => ({}));
    if (response.status !== 401) {
      const error = new Error(body.error?.message ?? `the server answered ${response.status}`);
      throw Object.assign(error, { status: response.status, code: body.error?.code });
    }
    if (key === sessionStorage.getItem("key")) await logIn();
  }
}

// Whether trying again would not help.
export const isRefusal = (error) => error.status < 500 && error.status !== 429;

// A stream's frames, and as strings its comments, which say how far the request has come.
export async function* frames(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const lines = (rest + part.value).split("\n");
    rest = lines.pop();
    for (const line of lines) {
      if (line.startsWith("data: ")) yield JSON.parse(line.slice(6));
      if (line.startsWith(": ")) yield line.slice(2);
    }
  }
}

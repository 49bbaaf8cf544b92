// Replies, as background responses: the server goes on with one whatever happens to the page.

import { call, frames, isRefusal, sleep } from "./api.js";
import { amend, newId, update } from "./saved.js";

const RETRY_MS = 1000;
const SAVE_EVERY_MS = 250;
const NOTES = { completed: "", incomplete: "It ran out of room.", cancelled: "Stopped." };

function items({ role, text, thinking, images = [] }) {
  const content = [...images.map((image_url) => ({ type: "input_image", image_url })), { type: "input_text", text }];
  const reasoning = thinking ? [{ type: "reasoning", content: [{ type: "reasoning_text", text: thinking }] }] : [];
  return [...reasoning, { role, content }];
}

// Until the server has heard it.
async function insist(route, method) {
  while (!(await call(route, { method }).catch(isRefusal))) await sleep(RETRY_MS);
}

export const forget = ({ response }) => response && insist(`v1/responses/${response}`, "DELETE");

// Asks for a reply to some messages, in place of any that the last of them has.
export async function ask(chat, messages, effort) {
  const reasoning = effort ? { effort } : undefined;
  const body = JSON.stringify({ input: messages.flatMap(items), reasoning, background: true });
  const { id: response } = await (await call("v1/responses", { method: "POST", body })).json();
  const reply = { id: newId(), role: "assistant", text: "", thinking: "", response, isOpen: true };
  let replaced = [];
  await update(chat, (now) => {
    const after = now.findIndex(({ id }) => id === messages.at(-1).id) + 1;
    if (!after) replaced = [reply];
    else replaced = now.splice(after, now[after]?.role === "assistant" ? 1 : 0, reply);
    return now;
  });
  replaced.forEach(forget);
  return reply;
}

export function stop(chat, reply) {
  insist(`v1/responses/${reply.response}/cancel`, "POST");
  const stopped = { ...reply, isOpen: false, note: NOTES.cancelled, progress: undefined };
  return amend(chat, reply.id, (saved) => (saved.isOpen ? stopped : saved));
}

function ending({ status, error, output }) {
  const parts = (type) => output.filter((item) => item.type === type).flatMap((item) => item.content);
  const [thinking, text] = ["reasoning", "message"].map((type) => parts(type).reduce((all, own) => all + own.text, ""));
  return { thinking, text, isOpen: false, note: NOTES[status] ?? `It failed: ${error?.message}` };
}

// Brings a reply up to date, through any break. Returns its response once that has ended.
async function stream(reply, signal, onChange) {
  const route = `v1/responses/${reply.response}`;
  for (;;) {
    try {
      const after = reply.after === undefined ? "" : `&starting_after=${reply.after}`;
      for await (const frame of frames(await call(`${route}?stream=true${after}`, { signal }))) {
        if (typeof frame === "string") reply.progress = frame;
        else if (frame.response && frame.response.status !== "in_progress") return frame.response;
        else reply.after = frame.sequence_number;
        if (frame.delta) {
          reply[frame.type === "response.output_text.delta" ? "text" : "thinking"] += frame.delta;
          reply.progress = "";
        }
        onChange();
      }
      const response = await (await call(route, { signal })).json();
      if (response.status !== "in_progress") return response;
    } catch (error) {
      if (signal.aborted || isRefusal(error)) throw error;
      reply.progress = "The server cannot be reached. The reply goes on when it is back.";
      onChange();
    }
    await sleep(RETRY_MS);
  }
}

// Keeps a reply's own copy and the saved one up to date, until it ends or the signal comes.
export async function follow(chat, reply, signal, onChange) {
  const save = () => {
    const isOlder = (saved) => saved.isOpen && !(reply.isOpen && saved.after > reply.after);
    return amend(chat, reply.id, (saved) => (isOlder(saved) ? { ...reply, progress: undefined } : saved));
  };
  let savedAfter = reply.after;
  const saving = setInterval(() => {
    if (savedAfter !== reply.after) save();
    savedAfter = reply.after;
  }, SAVE_EVERY_MS);
  try {
    const response = await stream(reply, signal, onChange);
    Object.assign(reply, ending(response));
    // One that was stopped or that failed stays there, so that Retry goes on from its tokens.
    if ((await save()) && ["completed", "incomplete"].includes(response.status)) forget(reply);
  } finally {
    clearInterval(saving);
  }
}

// The official JavaScript client against a server whose every token outlasts its timeout. TIMEOUT scales that down to so
// many seconds. Without it, no setting is changed.
const assert = require("node:assert/strict");
const { OpenAI } = require("openai");

const timeout = 1000 * process.env.TIMEOUT || undefined;
const { chat } = new OpenAI({ timeout });
const request = { model: "any", messages: [{ role: "user", content: "What is the capital of Peru?" }] };

async function check(name, call) {
  const began = Date.now();
  const text = (await call()).choices[0].message.content;
  console.log(`${name}: ${JSON.stringify(text)} after ${Math.round((Date.now() - began) / 1000)} s`);
  assert(text && "The capital of Peru is Lima.".startsWith(text) && Date.now() - began > (timeout ?? 600_000));
}

check("whole", () => chat.completions.create(request));
check("streamed", () => chat.completions.stream(request).finalChatCompletion());

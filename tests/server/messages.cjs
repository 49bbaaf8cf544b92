// Anthropic's TypeScript client against a server with `demo`, or with `k3-tiny` for images. Given a file, it writes its
// replies there as TypeScript, for the compiler to hold to the client's types.
const assert = require("node:assert/strict");
const { writeFileSync } = require("node:fs");
const { Anthropic } = require("@anthropic-ai/sdk");

const client = new Anthropic({ maxRetries: 0 });
const user = (content) => ({ role: "user", content });
const thinking = { type: "adaptive" };
const weather = {
  name: "get_weather",
  description: "Get the current weather in a city.",
  input_schema: { type: "object", properties: { city: { type: "string" } }, required: ["city"] },
};
const [replies, events] = [[], []];

// Whole and streamed, which must agree.
async function ask(messages, more = {}) {
  const request = { model: "any", max_tokens: 300, messages, ...more };
  const whole = await client.messages.create(request);
  const stream = client.messages.stream(request).on("streamEvent", (event) => events.push(structuredClone(event)));
  const streamed = await stream.finalMessage();
  const [ours, theirs] = [whole, streamed].map((own) =>
    JSON.stringify([own.content.map(({ id, ...rest }) => rest), own.stop_reason, own.stop_sequence]),
  );
  assert.deepEqual(JSON.parse(ours), JSON.parse(theirs));
  replies.push(whole);
  return whole;
}

async function withDemo() {
  const stopped = await ask([user("What is the capital of Peru?")], { stop_sequences: [" is"] });
  assert.deepEqual([stopped.content[0].text, stopped.stop_sequence], ["The capital of Peru", " is"]);
  const { content } = await ask([user("What is 478 + 256?")], { thinking });
  assert(content[0].thinking.includes("carry 1") && content[1].text === "478 + 256 = 734");

  const messages = [];
  for (const city of ["Oslo", "Lima"]) {
    messages.push(user(`What is the weather in ${city}?`));
    const reply = await ask(messages, { tools: [weather], thinking });
    const { id, input } = reply.content.at(-1);
    assert.deepEqual(input, { city });
    messages.push({ role: "assistant", content: reply.content });
    messages.push(user([{ type: "tool_result", tool_use_id: id, content: [{ type: "text", text: "sunny" }] }]));
    const answer = await ask(messages, { tools: [weather], thinking });
    assert.equal(answer.content.at(-1).text, `The weather in ${city}: sunny.`);
    messages.push({ role: "assistant", content: answer.content });
  }
  await assert.rejects(ask([user("1 ".repeat(5000))]), { status: 400, message: /prompt is too long/ });
  await assert.rejects(new Anthropic({ apiKey: "wrong" }).models.list(), Anthropic.AuthenticationError);
}

async function withAnImage() {
  const data = require("../fixtures/page-1.json")[0].images[0].split(",")[1];
  const image = { type: "image", source: { type: "base64", media_type: "image/png", data } };
  const [seen, plain] = [await ask([user([image])], { max_tokens: 9 }), await ask([user("")], { max_tokens: 9 })];
  assert.notDeepEqual(seen.content, plain.content);
}

client.models.retrieve("any").then(async ({ id }) => {
  await (id === "demo" ? withDemo() : withAnImage());
  // The one field that is our own.
  const json = (values) => JSON.stringify(values, (key, value) => (key === "system_fingerprint" ? undefined : value));
  const source = `import type { Message, RawMessageStreamEvent } from "@anthropic-ai/sdk/resources/messages";
    export const replies: Message[] = ${json(replies)};
    export const events: RawMessageStreamEvent[] = ${json(events)};`;
  writeFileSync(process.argv[2], source);
});

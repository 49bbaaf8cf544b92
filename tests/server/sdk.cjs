// The official JavaScript client against a server with `demo`.
const assert = require("node:assert/strict");
const { OpenAI } = require("openai");

const client = new OpenAI({ maxRetries: 0 });
const model = "any";
const weather = {
  name: "get_weather",
  description: "Get the current weather in a city.",
  parameters: { type: "object", properties: { city: { type: "string" } }, required: ["city"] },
};
const forecast = (text) => ({ Oslo: "snowing", Lima: "sunny" })[JSON.parse(text).city];
const report = "The weather in Oslo: snowing. The weather in Lima: sunny.";
const user = (content) => [{ role: "user", content }];

async function chat() {
  const request = { model, messages: user("What is 478 + 256?"), logprobs: true, top_logprobs: 2 };
  const [whole] = (await client.chat.completions.create(request)).choices;
  assert.equal(whole.message.content, "478 + 256 = 734");
  const stream = client.chat.completions.stream(request);
  let reasoning = "";
  for await (const chunk of stream) reasoning += chunk.choices[0].delta.reasoning_content ?? "";
  const [streamed] = (await stream.finalChatCompletion()).choices;
  assert.match(reasoning, /carry 1/);
  assert.equal(reasoning, whole.message.reasoning_content);
  assert.equal(streamed.message.content, whole.message.content);
  assert.deepEqual(streamed.logprobs.content, whole.logprobs.content);
}

async function chatToolLoop() {
  const tools = [{ type: "function", function: { ...weather, function: forecast } }];
  const messages = user("What is the weather in Oslo and Lima?");
  assert.equal(await client.chat.completions.runTools({ model, messages, tools }).finalContent(), report);
}

async function responses() {
  const request = {
    model,
    input: user("What is the weather in Oslo and Lima?"),
    tools: [{ type: "function", ...weather }],
  };
  const { output } = await client.responses.stream(request).finalResponse();
  assert.equal(output.map((item) => item.type).join(), "reasoning,function_call,function_call");
  const result = (call) => ({ type: "function_call_output", call_id: call.call_id, output: forecast(call.arguments) });
  request.input.push(...output, ...output.slice(1).map(result));
  assert.equal((await client.responses.create(request)).output_text, report);
  let text = "";
  const stream = client.responses.stream(request).on("response.output_text.delta", (event) => (text += event.delta));
  assert.equal((await stream.finalResponse()).status, "completed");
  assert.equal(text, report);
}

async function completions() {
  const request = { model, prompt: "The capital of", max_tokens: 4, logprobs: 1, echo: true };
  const [whole] = (await client.completions.create(request)).choices;
  const chunks = [];
  for await (const chunk of await client.completions.create({ ...request, stream: true }))
    chunks.push(chunk.choices[0]);
  assert.equal(chunks.map((chunk) => chunk.text).join(""), whole.text);
  assert.deepEqual(
    chunks.flatMap((chunk) => chunk.logprobs.token_logprobs),
    whole.logprobs.token_logprobs,
  );
}

async function errors() {
  await assert.rejects(client.chat.completions.create({ model, messages: user("Hi"), n: 0 }), {
    status: 400,
    param: "n",
  });
  await assert.rejects(new OpenAI({ apiKey: "wrong" }).models.list(), OpenAI.AuthenticationError);
}

for (const test of [chat, chatToolLoop, responses, completions, errors]) require("node:test")(test);

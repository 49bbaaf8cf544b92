// The engine at work, from the status route.

import { call } from "./api.js";
import { element } from "./dom.js";

const POLL_MS = 700;
const TIMEOUT_MS = 10_000;
// Rates are taken over so many changes, which suits ten tokens a second and a token a minute alike.
const WINDOW = 8;

const history = { generated_tokens: [], bytes_read: [] };
let lastSeconds = 0;

const figure = (value) => Number(value.toPrecision(3)).toLocaleString("en");

const byteRate = (rate) => (rate >= 1e9 ? `${figure(rate / 1e9)} GB/s` : `${figure(rate / 1e6)} MB/s`);

// The first and the last of the recent statuses in which a total changed, while the engine has been busy.
function span(total, status) {
  const seen = history[total];
  const hasChanged = seen.at(-1)?.[total] !== status[total];
  if (hasChanged) seen.push(status);
  const ends = seen.length > 1 ? [seen[0], seen.at(-1)] : null;
  history[total] = status.running ? seen.slice(-WINDOW) : [status];
  return ends && ((field) => ends[1][field] - ends[0][field]);
}

function showRates(status) {
  const tokens = span("generated_tokens", status);
  if (tokens) {
    const rate = tokens("generated_tokens") / tokens("seconds");
    element("speed").textContent = rate < 1 ? `${figure(1 / rate)} s a token` : `${figure(rate)} tokens a second`;
  }
  // The limit is the rate that storage gives while it is being asked for anything.
  const reads = span("bytes_read", status);
  const isReading = reads && reads("reading_seconds") > 0;
  const [rate, limit] = isReading
    ? ["seconds", "reading_seconds"].map((time) => reads("bytes_read") / reads(time))
    : [0, 1];
  element("reading").textContent = isReading ? `${byteRate(rate)} of ${byteRate(limit)}` : "nothing";
  element("pipe").value = rate / limit;
}

function showMap(layers) {
  const [canvas, counts] = [element("map"), {}];
  [canvas.width, canvas.height] = [layers[0]?.length ?? 1, layers.length];
  const [context, style] = [canvas.getContext("2d"), getComputedStyle(canvas)];
  for (const item of element("legend").children) {
    const letter = item.dataset.letter;
    context.fillStyle = style.getPropertyValue(`--${letter}`);
    counts[letter] = 0;
    layers.forEach((letters, layer) => {
      for (const run of letters.matchAll(new RegExp(`${letter}+`, "g"))) {
        context.fillRect(run.index, layer, run[0].length, 1);
        counts[letter] += run[0].length;
      }
    });
    item.firstElementChild.textContent = counts[letter].toLocaleString("en");
  }
}

// Totals start again with the server, so no rate may span a restart.
function reset(state) {
  history.generated_tokens = [];
  history.bytes_read = [];
  for (const id of ["sweep", "queue", "reading"]) element(id).textContent = state;
  element("speed").textContent = "no tokens yet";
  element("layer").value = element("pipe").value = 0;
  showMap([]);
}

function show(status) {
  const hasFallen = Object.entries(history).some(([total, seen]) => seen.at(-1)?.[total] > status[total]);
  if (status.seconds < lastSeconds || hasFallen) reset("");
  lastSeconds = status.seconds;
  const describe = ({ layer, layers, rows, is_prefill }) =>
    `${is_prefill ? `prompt of ${rows}` : "reply"}, layer ${Math.min(layer + 1, layers)} of ${layers}`;
  const first = status.under_way[0];
  element("model").textContent = `${status.model} on ${status.device}`;
  element("sweep").textContent = status.under_way.map(describe).join("; ") || "idle";
  element("layer").value = first ? first.layer / first.layers : 0;
  element("queue").textContent = `${status.running} running, ${status.waiting} waiting`;
  showRates(status);
  showMap(status.experts);
}

async function poll() {
  try {
    const signal = AbortSignal.timeout(TIMEOUT_MS);
    if (!document.hidden && element("login").hidden) show(await (await call("status", { signal })).json());
  } catch {
    reset("not connected");
  }
  setTimeout(poll, POLL_MS);
}

poll();

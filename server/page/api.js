// Calls to the server, with its key if it has one. The key is kept only for as long as the tab is open.

export const element = (id) => document.getElementById(id);

element("login").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", element("key").value.trim());
  element("login").hidden = true;
  element("text").focus();
});

export async function call(route, options = {}) {
  const key = sessionStorage.getItem("key");
  const response = await fetch(route, { ...options, headers: key ? { Authorization: `Bearer ${key}` } : {} });
  if (response.status === 401 && key === sessionStorage.getItem("key")) element("login").hidden = false;
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  throw new Error(body.error?.message ?? `the server answered ${response.status}`);
}

// A stream's frames, and as strings its comments, which say how far the request has come.
export async function* frames(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const lines = (rest + part.value).split("\n");
    rest = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      if (line.startsWith("data: ")) yield JSON.parse(line.slice(6));
      if (line.startsWith(": ")) yield line.slice(2);
    }
  }
  throw new Error("the connection closed before the reply ended");
}

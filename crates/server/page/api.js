// The server's routes, as any other client calls them.

/** The server has said no. */
export class Refusal extends Error {
  constructor({ message, code }) {
    super(message);
    this.code = code;
  }
}

/** The key is kept for as long as the tab is open. */
export function useKey(key) {
  sessionStorage.setItem("key", key);
}

async function call(route, options = {}) {
  const key = sessionStorage.getItem("key");
  // A header is a string of bytes.
  const bytes = key && String.fromCharCode(...new TextEncoder().encode(key));
  const headers = { "content-type": "application/json", ...(key && { authorization: `Bearer ${bytes}` }) };
  const response = await fetch(route, { ...options, headers });
  if (response.ok) return response;
  // A proxy's errors have another shape.
  const body = await response.json().catch(() => null);
  throw new Refusal(body?.error ?? { message: `the server answered ${response.status}` });
}

export async function model() {
  return (await (await call("v1/models")).json()).data[0];
}

/** The chunks of a reply, each with the tokens counted so far. */
export async function* chat(request, signal) {
  const stream_options = { include_usage: true, continuous_usage_stats: true };
  const body = JSON.stringify({ ...request, stream: true, stream_options });
  const response = await call("v1/chat/completions", { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) throw new Error("the reply broke off");
    const events = (rest + value).split("\n\n");
    rest = events.pop();
    for (const event of events.filter((event) => event.startsWith("data: "))) {
      if (event === "data: [DONE]") return;
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw new Refusal(chunk.error);
      yield chunk;
    }
  }
}

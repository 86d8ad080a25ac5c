// The page's requests to its own server. The paths are relative, so a proxy may put the server under a prefix.

export class Refusal extends Error {
  constructor({ message, code }) {
    super(message);
    this.code = code;
  }
}

export class Api {
  // The key stays in this tab's memory, and is never stored.
  key = "";

  async languageModels() {
    const { data } = await (await this.#ask("v1/models")).json();
    return data.filter((model) => model.kind === "language model");
  }

  async kernels(model) {
    return (await (await this.#ask("kernels", { model })).json()).kernels;
  }

  // Yields each chunk of a streamed answer.
  async *chat(request, signal) {
    const body = { ...request, stream: true, stream_options: { include_usage: true } };
    const response = await this.#ask("v1/chat/completions", body, signal);
    for await (const data of events(response)) {
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Refusal(chunk.error);
      yield chunk;
    }
    throw new Error("the server broke the answer off");
  }

  async #ask(path, body, signal) {
    const response = await fetch(path, {
      method: body ? "POST" : "GET",
      headers: { "Content-Type": "application/json", Authorization: `Bearer ${this.key}` },
      body: JSON.stringify(body),
      signal,
    });
    if (!response.ok) throw new Refusal((await response.json()).error);
    return response;
  }
}

// Yields the data of each server-sent event. The browser's EventSource cannot send a body or a key.
async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const parts = (unfinished + read.value).split("\n\n");
    unfinished = parts.pop();
    // The other parts are comments, which keep a slow stream alive.
    yield* parts.filter((part) => part.startsWith("data: ")).map((part) => part.slice("data: ".length));
  }
}

// Shows the turns of a conversation. Whatever the model or the user wrote only ever becomes a text node.

export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

export function picture(url) {
  return Object.assign(element("img", ""), { src: url, alt: "Your picture" });
}

export function userTurn(text, pictureUrls) {
  return element("article", "user", ...pictureUrls.map(picture), text);
}

export class AnswerTurn {
  #reasoning = element("div", "text");
  #fold = element("details", "reasoning", element("summary", "", "Reasoning"), this.#reasoning);
  #text = element("div", "text");
  #facts = element("footer", "hint");
  #sentAt = performance.now();
  #firstAt = null;
  node = element("article", "answer", this.#fold, this.#text, this.#facts);
  message = { role: "assistant", content: "" };
  finish = null;

  constructor(isModelLoaded) {
    this.#facts.textContent = isModelLoaded ? "Reading the prompt…" : "Loading the model…";
    this.#fold.hidden = true;
  }

  get hasBegun() {
    return this.#firstAt !== null;
  }

  add({ choices: [choice], usage }) {
    if (!this.hasBegun) {
      this.#firstAt = performance.now();
      this.#facts.textContent = "";
    }
    const { content, reasoning_content: reasoning } = choice?.delta ?? {};
    if (reasoning) {
      this.message.reasoning_content = (this.message.reasoning_content ?? "") + reasoning;
      this.#fold.hidden = false;
      this.#reasoning.append(reasoning);
    }
    if (content) {
      this.message.content += content;
      this.#text.append(content);
    }
    this.finish = choice?.finish_reason ?? this.finish;
    if (usage) this.#showUsage(usage);
  }

  markStopped() {
    this.#facts.textContent = "Stopped";
  }

  #showUsage({ completion_tokens: tokens, prompt_tokens: promptTokens }) {
    const waited = (this.#firstAt - this.#sentAt) / 1000;
    const seconds = (performance.now() - this.#firstAt) / 1000;
    const facts = [`${promptTokens} tokens read`, `${tokens} written`, `first after ${waited.toFixed(2)} s`];
    // An answer that arrived in one piece has no measurable rate.
    if (tokens > 1 && seconds > 0.02) facts.push(`${((tokens - 1) / seconds).toFixed(1)} tokens/s`);
    if (this.finish === "length") facts.push("cut off at the limit");
    this.#facts.textContent = facts.join(" · ");
  }
}

// The two kinds of turn. Each has its `node` on the page, and its `message` for the next request.

import { copyButton, element } from "./element.js";
import { Markdown } from "./markdown.js";

/** Tokens that arrive in one burst say nothing of their rate. */
const LEAST_TIMED_MS = 20;

export const count = (number) => Math.round(number).toLocaleString("en");

export class Question {
  /** Images are `data:` URLs. */
  constructor(text, images) {
    const pictures = images.map((src) => element("img", { src, alt: "An attached image" }));
    this.node = element("article", { className: "user", dir: "auto" }, [...pictures, text]);
    const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
    this.message = { role: "user", content: parts.length ? [...parts, { type: "text", text }] : text };
  }
}

export class Answer {
  message = { role: "assistant", content: "", reasoning_content: "" };
  #text = new Markdown();
  #reasoning = new Markdown();
  #fold = element("details", { hidden: true }, [element("summary", {}, ["Reasoning"]), this.#reasoning.node]);
  #figures = element("div");
  #usage = null;
  #asked = performance.now();
  /** When the first and the latest tokens came, and how many there were by then. */
  #first = null;
  #latest = null;
  #ending = "";

  node = element("article", { className: "assistant", ariaBusy: "true" }, [
    this.#fold,
    this.#text.node,
    element("div", { className: "figures" }, [this.#figures, copyButton(() => this.message.content)]),
  ]);

  get isEmpty() {
    return !this.message.content && !this.message.reasoning_content;
  }

  absorb({ choices: [choice], usage }) {
    this.message.content += choice?.delta.content ?? "";
    this.message.reasoning_content += choice?.delta.reasoning_content ?? "";
    if (choice?.finish_reason === "length") this.#ending = "cut short at the token limit";
    if (usage.completion_tokens > (this.#latest?.tokens ?? 0)) {
      this.#latest = { time: performance.now(), tokens: usage.completion_tokens };
      this.#first ??= this.#latest;
    }
    this.#usage = usage;
  }

  /** `ending` says why, if the model did not end it. */
  end(ending) {
    this.#ending ||= ending;
    this.node.ariaBusy = "false";
  }

  draw() {
    this.#fold.hidden = !this.message.reasoning_content;
    this.#reasoning.show(this.message.reasoning_content);
    this.#text.show(this.message.content);
    const figures = [...this.#measures(), this.#ending].filter(Boolean);
    this.#figures.replaceChildren(...figures.map((figure) => element("span", {}, [figure])));
  }

  #measures() {
    if (!this.#usage) return [];
    const [first, latest, prompt] = [this.#first, this.#latest, count(this.#usage.prompt_tokens)];
    if (!first) return [`reading ${prompt} tokens`];
    const elapsed = latest.time - first.time;
    const rate = (1000 * (latest.tokens - first.tokens)) / elapsed;
    return [
      elapsed > LEAST_TIMED_MS && `${rate < 100 ? rate.toFixed(1) : count(rate)} tok/s`,
      `${count(latest.tokens)} written`,
      `${prompt} read, ${count(this.#usage.prompt_tokens_details.cached_tokens)} from the cache`,
      `first in ${((first.time - this.#asked) / 1000).toFixed(2)} s`,
    ];
  }
}

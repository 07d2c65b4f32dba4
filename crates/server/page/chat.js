// The page's controls. The conversation lives here alone, and goes when the tab does.

import * as api from "./api.js";
import { element } from "./element.js";
import { Answer, Question, count } from "./turns.js";

const $ = (id) => document.getElementById(id);
const [main, prompt, settings] = [document.querySelector("main"), $("prompt"), $("settings")];

let turns = [];
let isReady = false;
/** Stops the reply that is being written, if there is one. */
let running = null;

async function connect() {
  try {
    const model = await api.model();
    $("model").textContent = model.id;
    document.title = `${model.id} · Volano`;
    $("status").textContent = `Ready, with a context of ${count(model.max_model_len)} tokens.`;
    $("unlock").hidden = isReady = true;
    report(null);
    prompt.focus();
  } catch (error) {
    const needsKey = error.code === "invalid_api_key";
    const reason = error.code === "model_loading" ? "The model is loading…" : explain(error);
    $("status").textContent = needsKey ? "This server needs its API key." : reason;
    if (!needsKey) setTimeout(connect, 1000);
    else if (isLocked()) report(error);
    else lock();
  }
  update();
}

const isLocked = () => !$("unlock").hidden;

function lock() {
  $("unlock").hidden = false;
  $("key").select();
}

function explain(error) {
  if (error.code === "invalid_api_key") return "That is not this server's API key.";
  // This is how `fetch` reports a connection that failed.
  if (error instanceof TypeError) return "The server cannot be reached.";
  return error.message.replace(/^./, (letter) => letter.toUpperCase()) + ".";
}

function report(error) {
  $("problem").hidden = !error;
  $("problem").textContent = error ? explain(error) : "";
  if (error?.code === "invalid_api_key") lock();
}

const attached = () => Array.from($("attachments").querySelectorAll("img"), (image) => image.src);

function attach(src) {
  const button = element("button", { type: "button", ariaLabel: "Remove this image" }, [element("img", { src })]);
  button.onclick = () => {
    button.remove();
    update();
  };
  $("attachments").append(button);
  update();
}

function attachFiles(files) {
  for (const file of files) {
    if (!$("files").accept.split(",").includes(file.type)) {
      report(new Error(`the file ${file.name} is not a PNG, JPEG, WebP or GIF image`));
      continue;
    }
    const reader = new FileReader();
    reader.onload = () => attach(reader.result);
    reader.onerror = () => report(new Error(`the file ${file.name} cannot be read`));
    reader.readAsDataURL(file);
  }
}

function update() {
  $("send").disabled = !isReady || !!running || !(prompt.value.trim() || attached().length);
  $("send").hidden = !!running;
  $("stop").hidden = !running;
}

function request() {
  const given = [...new FormData(settings)].filter(([, value]) => value);
  const typed = given.map(([name, value]) => [name, settings[name].type === "number" ? +value : value]);
  const { system, ...sampling } = Object.fromEntries(typed);
  const instructions = system ? [{ role: "system", content: system }] : [];
  return { ...sampling, messages: [...instructions, ...turns.map((turn) => turn.message)] };
}

/** Follows the end of the conversation, unless the user has scrolled away from it. */
function draw(answer) {
  const follows = main.scrollHeight - main.scrollTop - main.clientHeight < 40;
  answer.draw();
  if (follows) main.scrollTop = main.scrollHeight;
}

async function send() {
  if (!settings.checkValidity()) {
    settings.showPopover();
    settings.reportValidity();
    return;
  }
  const [text, images] = [prompt.value, attached()];
  const [question, answer] = [new Question(text, images), new Answer()];
  turns.push(question);
  running = new AbortController();
  const chunks = api.chat(request(), running.signal);
  turns.push(answer);
  $("turns").append(question.node, answer.node);
  $("attachments").replaceChildren();
  prompt.value = "";
  prompt.focus();
  report(null);
  update();
  main.scrollTop = main.scrollHeight;

  await stream(chunks, answer);
  running = null;
  // A question that got nothing goes back to be edited, and does not spoil the turns after it.
  if (answer.isEmpty && turns.includes(answer)) {
    turns.splice(-2).forEach((turn) => turn.node.remove());
    prompt.value = [text, prompt.value].filter(Boolean).join("\n");
    images.forEach(attach);
  }
  update();
}

async function stream(chunks, answer) {
  let frame = 0;
  try {
    for await (const chunk of chunks) {
      answer.absorb(chunk);
      cancelAnimationFrame(frame);
      frame = requestAnimationFrame(() => draw(answer));
    }
    if (answer.isEmpty) throw new Error("the model wrote nothing");
    answer.end("");
  } catch (error) {
    answer.end(running.signal.aborted ? "stopped" : "failed");
    if (!running.signal.aborted) report(error);
  }
  draw(answer);
}

$("composer").onsubmit = (event) => {
  event.preventDefault();
  if (!$("send").disabled) send();
};
prompt.oninput = update;
prompt.onkeydown = (event) => {
  if (event.key === "Escape") running?.abort();
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) $("composer").onsubmit(event);
};
$("stop").onclick = () => running?.abort();
$("clear").onclick = () => {
  running?.abort();
  turns = [];
  $("turns").replaceChildren();
  report(null);
  prompt.focus();
};

$("attach").onclick = () => $("files").click();
$("files").onchange = () => {
  attachFiles($("files").files);
  $("files").value = "";
};
// Office programs put a picture of the copied text beside it.
prompt.onpaste = ({ clipboardData: data }) => {
  if (!data.types.includes("text/plain")) attachFiles(data.files);
};
document.ondragover = document.ondrop = (event) => {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  if (event.type === "drop") attachFiles(event.dataTransfer.files);
};

$("unlock").onsubmit = (event) => {
  event.preventDefault();
  api.useKey($("key").value.trim());
  connect();
};

settings.oninput = () => localStorage.setItem("settings", new URLSearchParams(new FormData(settings)));
settings.onreset = () => localStorage.removeItem("settings");
for (const [name, value] of new URLSearchParams(localStorage.getItem("settings") ?? "")) {
  if (settings[name]) settings[name].value = value;
}

connect();

// Connects the page's controls to the server.
import { Api } from "./api.js";
import { Pictures, contentOf } from "./pictures.js";
import { AnswerTurn, element, userTurn } from "./turns.js";

const byId = (id) => document.getElementById(id);
const api = new Api();
const turns = byId("turns");
const pictures = new Pictures(byId("pictures"));
let history = [];
let models = [];
let running = null; // the AbortController of the answer that is being written

// Runs an action of the user's, and shows its error, if any.
async function reporting(action) {
  byId("problem").hidden = true;
  try {
    await action();
  } catch (error) {
    const needsKey = error.code === "invalid_api_key";
    byId("key-form").hidden = !needsKey;
    if (needsKey) byId("key").focus();
    byId("problem").textContent = error.message;
    // Before the first key has been tried, the form says it all.
    byId("problem").hidden = needsKey && !api.key;
  }
}

async function connect() {
  models = await api.languageModels();
  byId("key-form").hidden = true;
  if (!models.length) throw new Error("This server has no language model to chat with.");
  byId("model").replaceChildren(...models.map((model) => new Option(model.id, model.id)));
  byId("send").disabled = false;
  byId("message").focus();
  await showKernels();
}

async function showKernels() {
  const model = models[byId("model").selectedIndex];
  // Asking about a model would load it, and perhaps unload one that others use.
  const kernels = model.loaded ? await api.kernels(model.id) : [];
  const rows = kernels.map(({ op, kernel, isa, compute, nodes }) => {
    const how = element("div", "hint", [isa, compute].filter(Boolean).join(", "));
    const cells = [[op], [kernel, how], [String(nodes)]];
    return element("tr", "", ...cells.map((content) => element("td", "", ...content)));
  });
  byId("kernels").tBodies[0].replaceChildren(...rows);
  byId("kernels").hidden = !rows.length;
  byId("no-kernels").hidden = rows.length > 0;
}

function settings() {
  const given = [...byId("settings").elements].filter((field) => field.name && field.value);
  const valueOf = (field) => (field.type === "number" ? field.valueAsNumber : field.value);
  return Object.fromEntries(given.map((field) => [field.name, valueOf(field)]));
}

function setRunning(controller) {
  running = controller;
  byId("send").hidden = Boolean(controller);
  byId("stop").hidden = !controller;
}

function keepingTheEndInView(change) {
  const wasAtEnd = turns.scrollHeight - turns.scrollTop - turns.clientHeight < 40;
  change();
  if (wasAtEnd) turns.scrollTop = turns.scrollHeight;
}

async function send() {
  const conversation = history;
  const model = models[byId("model").selectedIndex];
  const text = byId("message").value;
  const urls = pictures.take();
  const question = { role: "user", content: contentOf(text, urls) };
  const system = byId("system").value ? [{ role: "system", content: byId("system").value }] : [];
  const request = { ...settings(), model: model.id, messages: [...system, ...conversation, question] };
  const asked = userTurn(text, urls);
  const answer = new AnswerTurn(model.loaded);
  turns.append(asked, answer.node);
  turns.scrollTop = turns.scrollHeight;
  byId("message").value = "";
  setRunning(new AbortController());
  try {
    for await (const chunk of api.chat(request, running.signal)) keepingTheEndInView(() => answer.add(chunk));
  } catch (error) {
    answer.markStopped();
    if (error.name !== "AbortError") throw error;
  } finally {
    setRunning(null);
    if (answer.hasBegun) {
      conversation.push(question, answer.message);
    } else {
      // Nothing was answered, so the message goes back to where it can be edited.
      asked.remove();
      answer.node.remove();
      byId("message").value ||= text;
      pictures.add(urls);
    }
  }
  model.loaded ||= answer.hasBegun;
  await showKernels();
}

function takeFiles(event, transfer) {
  const files = [...transfer.files];
  if (!files.length) return;
  event.preventDefault();
  reporting(() => pictures.addFiles(files));
}

function showSettings(isShown) {
  byId("show-settings").setAttribute("aria-expanded", isShown);
  document.body.classList.toggle("shows-settings", isShown);
}

byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  if (running || byId("send").disabled) return;
  const areValid = byId("settings").checkValidity();
  showSettings(!areValid);
  if (byId("settings").reportValidity()) reporting(send);
});
byId("message").addEventListener("keydown", (event) => {
  // While an input method composes a word, Enter belongs to it.
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("composer").requestSubmit();
});
document.addEventListener("paste", (event) => {
  // Office programs add a picture of the text that was copied.
  if (!event.clipboardData.types.includes("text/rtf")) takeFiles(event, event.clipboardData);
});
document.addEventListener("drop", (event) => takeFiles(event, event.dataTransfer));
// Without this, the browser would leave the page for the dropped file.
document.addEventListener("dragover", (event) => event.preventDefault());
byId("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  api.key = byId("key").value.trim();
  reporting(connect);
});
byId("stop").addEventListener("click", () => running?.abort());
byId("new-chat").addEventListener("click", () => {
  running?.abort();
  history = [];
  turns.replaceChildren();
  byId("problem").hidden = true;
  byId("message").focus();
});
byId("model").addEventListener("change", () => reporting(showKernels));
byId("show-settings").addEventListener("click", () => showSettings(!document.body.matches(".shows-settings")));

reporting(connect);

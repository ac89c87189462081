// Write a request, or edit a recorded one, and send it through the chain.

import { call, recall, remember } from "./api.js";
import { $, html, onEdit, update } from "./dom.js";

const FIELDS = ["method", "path", "body", "headers"];
const ask = { role: "user", content: "Say hello in five words." };
const SAMPLES = {
  "/v1/chat/completions": { stream: true, messages: [ask] },
  "/v1/completions": { stream: true, max_tokens: 64, prompt: "Once upon a time" },
  "/v1/responses": { stream: true, input: ask.content },
  "/v1/messages": { stream: true, max_tokens: 256, messages: [ask] },
  "/v1/embeddings": { input: "Hello" },
  "/v1/models": null,
};
// A draft's `key` is null for none, and undefined until one has been offered.
const FRESH = { method: "POST", path: "/v1/chat/completions", body: "", headers: "", sample: "", caveats: [] };

export class SendBox {
  #draft = recall("draft", { ...FRESH });
  #setup = { keys: [] };
  #sending = null;
  #began;

  /** `began` is called with the id of each request that is sent. */
  constructor({ began }) {
    this.#began = began;
    $("paths").append(...Object.keys(SAMPLES).map((value) => html("option", { value })));
    onEdit($("send"), ({ target }) => {
      this.#draft[target.id] = target.id === "key" ? target.value || null : target.value;
      if (target.id === "path") this.#offerSample();
      this.#show();
    });
    $("send").addEventListener("submit", (event) => {
      event.preventDefault();
      this.#send();
    });
    // A quick request has ended by a double click's second half, which would send it again.
    $("submit").addEventListener("click", (event) => event.detail > 1 && event.preventDefault());
    $("send").addEventListener("keydown", (event) => {
      if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) this.#send();
      if (event.key === "Escape") this.#open(false);
    });
    $("stop").addEventListener("click", () => this.#sending?.abort());
    $("fresh").addEventListener("click", () => this.edit({ ...FRESH }));
    $("show-send").addEventListener("click", () => this.#open($("send").hidden));
    this.#open(recall("sending", false));
    this.#show();
  }

  /** What the config that is serving has to choose from. */
  offer({ model, keys }) {
    if (JSON.stringify({ model, keys }) === JSON.stringify(this.#setup)) return;
    this.#setup = { model, keys };
    this.#offerSample();
    this.#show();
  }

  edit(draft) {
    this.#draft = draft;
    this.#offerSample();
    this.#show();
    this.#open(true);
    $("problem").textContent = "";
    $("body").focus();
    $("body").setSelectionRange(0, 0);
    $("body").scrollTop = 0;
  }

  forgetRun() {
    this.#sending?.abort();
    $("problem").textContent = "";
  }

  #open(isOpen) {
    $("send").hidden = !isOpen;
    $("show-send").ariaExpanded = isOpen;
    remember("sending", isOpen);
  }

  /** Unless the user has written something of their own. */
  #offerSample() {
    const [draft, { model, keys }] = [this.#draft, this.#setup];
    const fields = SAMPLES[draft.path];
    if (model && draft.key === undefined) draft.key = keys[0];
    if (!model || fields === undefined || draft.body !== draft.sample) return;
    const lines = Object.entries({ model, ...fields }).map(
      ([name, value]) => `  "${name}": ${JSON.stringify(value).replace(/(":|",)/g, "$1 ")}`,
    );
    draft.body = draft.sample = fields ? `{\n${lines.join(",\n")}\n}` : "";
    draft.method = fields ? "POST" : "GET";
  }

  #show() {
    const draft = this.#draft;
    for (const name of FIELDS) if ($(name).value !== draft[name]) $(name).value = draft[name];
    // A key that a reload has taken away stays chosen, so that no other is used in its place.
    const keys = [...new Set([...this.#setup.keys, draft.key].filter(Boolean))];
    $("key").hidden = !keys.length;
    update($("key"), [...keys, ""], (value) => html("option", { value }, value ? `as ${value}` : "no key of the config"));
    $("key").value = draft.key ?? "";
    $("caveats").textContent = draft.caveats.join(" ");
    remember("draft", draft);
  }

  async #send() {
    if (this.#sending) return;
    const { method, path, body, headers, key, replays } = this.#draft;
    const order = { method: method.trim().toUpperCase(), path: path.trim(), body, headers, key, replays };
    this.#sending = new AbortController();
    [$("problem").textContent, $("stop").hidden, $("submit").disabled] = ["", false, true];
    let response;
    try {
      response = await call("send", { method: "POST", body: JSON.stringify(order), signal: this.#sending.signal });
      this.#began(response.headers.get("Exchange-Id"));
      await response.text();
    } catch (error) {
      let problem = "tokenweir did not answer, so it may or may not have been sent.";
      if (response) problem = "It was sent, and then tokenweir stopped answering.";
      if (error.status) problem = `Not sent: ${error.message}`;
      if (error.name !== "AbortError") $("problem").textContent = problem;
    }
    this.#sending = null;
    [$("stop").hidden, $("submit").disabled] = [true, false];
  }
}

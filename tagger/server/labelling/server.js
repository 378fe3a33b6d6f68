// Talks to polytag. An action waits in the browser's storage until polytag has it on the disk, and is
// sent again until then, even by the page of a later run. Its id keeps it from counting twice.

import { byId, sentence } from "./dom.js";

const RETRY_MS = 1000;
const LOST = "polytag does not answer. All that was confirmed is on the disk, and this page keeps trying.";
const RESTARTED = "polytag has been started again. Open the new link that it printed, and go on where you were.";

export class Refusal extends Error {}
class Unreachable extends Error {}

export let state = null;
const watchers = [];
let asked = 0, shown = 0;

export const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
export const watch = (watcher) => watchers.push(watcher);

function warn(text) {
  byId("connection").hidden = !text;
  if (byId("connection").textContent !== text) byId("connection").textContent = text;
}

export async function request(route, body) {
  const headers = { "Content-Type": "application/json" };
  const answer = await fetch(route, body && { method: "POST", headers, body: JSON.stringify(body) }).catch(() => null);
  if (!answer || answer.status === 403) {
    warn(answer ? RESTARTED : LOST);
    throw new Unreachable(answer ? RESTARTED : LOST);
  }
  if (answer.ok) return answer;
  const { detail } = await answer.json().catch(() => ({ detail: "polytag has failed; its terminal says why" }));
  throw new (answer.status < 500 ? Refusal : Error)(sentence(detail));
}

export const ask = async (route, body = {}) => (await request(route, body)).json();

export async function refresh() {
  const turn = ++asked, found = await (await request("state")).json();
  if (turn < shown) return;
  const before = state;
  [state, shown] = [found, turn];
  if (!unsent().length) warn("");
  for (const watcher of watchers) watcher(before);
}

export async function keepRefreshing() {
  for (;;) {
    await pause(state.progress.length || !state.is_reviewed ? 400 : 2000);
    if (!document.hidden) await refresh().catch((error) => warn(error.message));
  }
}

const keyOf = (name) => `polytag ${state.store} ${name}`;
export const recall = (name, otherwise) => JSON.parse(localStorage.getItem(keyOf(name))) ?? otherwise;
export const remember = (name, value) => localStorage.setItem(keyOf(name), JSON.stringify(value));

function unsent() {
  const keys = Object.keys(localStorage).filter((key) => key.startsWith(keyOf("unsent ")));
  return keys.map((key) => JSON.parse(localStorage.getItem(key))).sort((a, b) => a.time - b.time);
}

async function deliver(action) {
  for (;; await pause(RETRY_MS)) {
    try {
      const answer = await ask("act", action);
      localStorage.removeItem(keyOf(`unsent ${action.request}`));
      return answer;
    } catch (error) {
      if (error instanceof Refusal) {
        localStorage.removeItem(keyOf(`unsent ${action.request}`));
        throw error;
      }
      warn(`Your last step is not saved yet. ${error.message}`);
    }
  }
}

// Resolves once the action is on the disk, and rejects only if polytag refuses it.
export async function act(kind, fields) {
  const action = { request: crypto.randomUUID(), time: Date.now(), kind, ...fields };
  remember(`unsent ${action.request}`, action);
  const answer = await deliver(action);
  await refresh().catch(() => {});
  return answer;
}

// Sends what an earlier page could not, and brings that page's tab over to this run's link.
export async function resume(onRefusal) {
  for (const action of unsent()) await deliver(action).catch(onRefusal);
  remember("link", location.pathname);
  addEventListener("storage", ({ key }) => key === keyOf("link") && location.replace(recall("link")));
  await refresh();
}

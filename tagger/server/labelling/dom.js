// Small helpers for the document. Users' text only ever becomes a text node or an attribute.

export const byId = (id) => document.getElementById(id);

export function element(name, attributes = {}, ...children) {
  const made = document.createElement(name);
  for (const [key, value] of Object.entries(attributes)) {
    if (key.startsWith("on")) made[key] = value;
    else if (value !== undefined) made.setAttribute(key, value);
  }
  made.append(...children);
  return made;
}

export const counted = (count, thing) => `${count.toLocaleString("en")} ${thing}${count === 1 ? "" : "s"}`;

export const sentence = (text) => text[0].toUpperCase() + text.slice(1) + (text.endsWith(".") ? "" : ".");

// Replaces a list's items, and leaves the focus on the control that has the same `data-key`.
export function refill(list, items) {
  if (items.length === list.children.length && items.every((item, at) => item === list.children[at])) return;
  const key = list.contains(document.activeElement) ? document.activeElement.dataset.key : undefined;
  list.replaceChildren(...items);
  if (key !== undefined) [...list.querySelectorAll("[data-key]")].find((each) => each.dataset.key === key)?.focus();
}

export function onSubmit(id, handle) {
  byId(id).onsubmit = (event) => {
    event.preventDefault();
    return handle();
  };
}

let hiding;

// A message goes into the open dialog, which would cover it otherwise.
export function say(text) {
  const note = document.querySelector("dialog[open] [role=status]") ?? byId("toast");
  note.textContent = text;
  note.hidden = false;
  clearTimeout(hiding);
  hiding = setTimeout(() => (byId("toast").hidden = true), 2500 + 40 * text.length);
}

// Small helpers for the document. Names only ever go in as text nodes.

export const $ = (id) => document.getElementById(id);
export const button = (action) => document.querySelector(`[data-action=${action}]`);

export function element(tag, properties = {}, ...children) {
  const { data, ...rest } = properties;
  const made = Object.assign(document.createElement(tag), rest);
  Object.assign(made.dataset, data);
  made.append(...children);
  return made;
}

export function say(id, text) {
  if ($(id).textContent !== text) $(id).textContent = text; // Or a screen reader would repeat it.
  $(id).hidden = !text;
}

// Requests to the server, and the images that it has sent.

export const token = new URLSearchParams(location.search).get("token") ?? "";
export const EXCLUDED = -1;

const IMAGES_KEPT = 400;
const images = new Map();
let restart = "fedltf review";

export const address = (path) => `${path}?${new URLSearchParams({ token })}`;

export async function ask(name, body) {
  const post = {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify(body),
  };
  const response = await fetch(address(`/api/${name}`), body && post).catch(() => {
    throw new Error(`FedLTF has stopped. Run this, and open the address that it prints: ${restart}`);
  });
  const answer = await response.json().catch(() => ({}));
  restart = answer.restart ?? restart;
  if (response.ok) return answer;
  const { detail } = answer;
  throw new Error(typeof detail === "string" ? detail : `The request failed (${response.status}).`);
}

// The browser is told to store nothing, so an image that is fetched early is kept as its element.
// An element can stand in one place only, hence the `use`.
export function image(row, size, use = "") {
  const key = `${use}/${size}/${row}`;
  let element = images.get(key);
  if (!element) {
    element = Object.assign(new Image(), { alt: "", src: address(`/images/${size}/${row}`) });
    element.dataset.row = row;
  }
  images.delete(key);
  images.set(key, element);
  if (images.size > IMAGES_KEPT) images.delete(images.keys().next().value);
  return element;
}

// A picture that failed is asked for again when its page comes back.
export function forgetBroken() {
  for (const [key, element] of images) if (isBroken(element)) images.delete(key);
}

export const isBroken = (element) => element.complete && !element.naturalWidth;

// One picture, large: zoom, pan, brightness and contrast.

import { address } from "./api.js";
import { $ } from "./elements.js";

const LEAST_REACH = 8; // Times the fitted size.
const PIXEL_SIZE = 4; // On screen, of one of the file's pixels at the most zoom.

const pointers = new Map();
let row, picture, hasAskedForFull;
let view = { scale: 1, x: 0, y: 0 };

export const isZoomed = () => view.scale > 1;

export function show(newRow, newPicture) {
  if (newRow === row && picture?.isConnected && newPicture.tagName === picture.tagName) return;
  [row, picture, hasAskedForFull] = [newRow, newPicture, false];
  $("viewer").replaceChildren(picture);
  view = { scale: 1, x: 0, y: 0 };
  place();
}

export function hide() {
  row = picture = undefined;
  view.scale = 1;
  $("viewer").replaceChildren();
}

export function reset() {
  $("levels").reset();
  adjust();
  zoom(0);
}

// The point `x`, `y` from the viewer's centre stays where it is.
export function zoom(factor, x = 0, y = 0) {
  if (!picture?.naturalWidth) return;
  const most = Math.max(LEAST_REACH, PIXEL_SIZE / fitted());
  const scale = Math.max(1, Math.min(view.scale * factor, most));
  const growth = scale / view.scale;
  view = { scale, x: x + (view.x - x) * growth, y: y + (view.y - y) * growth };
  pan(0, 0);
  if (isZoomed() && !hasAskedForFull) showFull();
}

export function pan(x, y) {
  if (!picture?.naturalWidth) return;
  const within = (value, side, room) => {
    const reach = Math.max(0, side * fitted() * view.scale - room) / 2;
    return Math.max(-reach, Math.min(value, reach));
  };
  view.x = within(view.x + x, picture.naturalWidth, $("viewer").clientWidth);
  view.y = within(view.y + y, picture.naturalHeight, $("viewer").clientHeight);
  place();
}

const fitted = () =>
  Math.min($("viewer").clientWidth / picture.naturalWidth, $("viewer").clientHeight / picture.naturalHeight);

function place() {
  picture.style.transform = `translate(${view.x}px, ${view.y}px) scale(${view.scale})`;
  picture.classList.toggle("pixels", isZoomed() && fitted() * view.scale >= PIXEL_SIZE / 2);
  $("viewer").classList.toggle("zoomed", isZoomed());
}

async function showFull() {
  const [reduced, data] = [picture, { ...picture.dataset }];
  const full = Object.assign(new Image(), { alt: "", src: address(`/images/full/${row}`) });
  Object.assign(full.dataset, data);
  hasAskedForFull = true;
  const [{ status }] = await Promise.allSettled([full.decode()]);
  if (status !== "fulfilled" || picture !== reduced) return;
  $("viewer").replaceChildren((picture = full));
  place();
}

function adjust() {
  const level = (id) => 2 ** $(id).valueAsNumber;
  const filter = `brightness(${level("brightness")}) contrast(${level("contrast")})`;
  document.body.style.setProperty("--levels", filter);
}

function fromCentre({ clientX, clientY }) {
  const { left, top, width, height } = $("viewer").getBoundingClientRect();
  return [clientX - left - width / 2, clientY - top - height / 2];
}

$("levels").addEventListener("input", adjust);
$("viewer").addEventListener("wheel", (event) => {
  event.preventDefault();
  const pixels = event.deltaY * (event.deltaMode ? 30 : 1);
  zoom(Math.exp(-pixels / (event.ctrlKey ? 100 : 400)), ...fromCentre(event)); // Ctrl is a pinch.
}, { passive: false });
$("viewer").addEventListener("pointerdown", (event) => {
  event.preventDefault(); // The focus stays where it is.
  $("viewer").setPointerCapture(event.pointerId);
  pointers.set(event.pointerId, fromCentre(event));
});
$("viewer").addEventListener("lostpointercapture", ({ pointerId }) => pointers.delete(pointerId));
$("viewer").addEventListener("pointermove", (event) => {
  if (!pointers.has(event.pointerId)) return;
  const [from, to] = [pointers.get(event.pointerId), fromCentre(event)];
  const other = [...pointers].find(([id]) => id !== event.pointerId)?.[1];
  const apart = ([x, y]) => Math.hypot(x - other[0], y - other[1]) || 1;
  pointers.set(event.pointerId, to);
  if (other) zoom(apart(to) / apart(from), ...other);
  else pan(to[0] - from[0], to[1] - from[1]);
});

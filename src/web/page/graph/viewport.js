// A window on a canvas that may be larger: it fits, pans and zooms.
//
// It is no scroll container, so the wheel and a finger that moves up or down always scroll the page.

import { h } from "../dom.js";
import { icon } from "./icons.js";

const MARGIN = 16;
const MAX_HEIGHT = 560;
const MIN_SCALE = 0.05;
const MAX_SCALE = 2;
/** The canvas is not shrunk further than this unless the user asks. */
const READABLE_SCALE = 0.7;
const PANNING_SCALE = 0.85;
const ZOOM_STEP = 1.25;
const PAN_STEP = 80;
/** A pointer that moves less than this has clicked. */
const DRAG_THRESHOLD = 4;

const clamp = (value, least, most) => Math.min(most, Math.max(least, value));

/** Centres content that is smaller than its room, and leaves no empty room beside content that is larger. */
const confine = (offset, size, room) => {
  return size + 2 * MARGIN <= room + 1 ? (room - size) / 2 : clamp(offset, room - size - MARGIN, MARGIN);
};

/** The least change of `offset` that shows a stretch with some of its surroundings, or its start if it is too long. */
function showing(offset, start, size, room) {
  const around = clamp((room - size) / 2, MARGIN, 72);
  if (offset + start >= 0 && offset + start + size <= room) return offset;
  return Math.max(around - start, Math.min(offset, room - around - start - size));
}

/** Turns drags and pinches on `element` into calls of `pan(dx, dy)` and `zoom(factor, point)`. */
function watchPointers(element, pan, zoom) {
  const pointers = new Map();
  let isDragging = false;
  element.addEventListener("pointerdown", (event) => {
    if (event.button !== 0) return;
    if (event.isPrimary) {
      pointers.clear();
      isDragging = false;
    }
    pointers.set(event.pointerId, event);
  });
  element.addEventListener("pointermove", (event) => {
    const last = pointers.get(event.pointerId);
    if (!last || event.buttons === 0) return;
    const distance = (a, b) => Math.hypot(a.clientX - b.clientX, a.clientY - b.clientY);
    if (!isDragging && distance(event, last) < DRAG_THRESHOLD) return;
    isDragging = true;
    // Capturing also keeps the end of a drag from clicking the step on which it began.
    element.setPointerCapture(event.pointerId);
    pointers.set(event.pointerId, event);
    const other = [...pointers.values()].find((it) => it !== event);
    if (other) zoom(distance(event, other) / Math.max(1, distance(last, other)), other);
    else pan(event.clientX - last.clientX, event.clientY - last.clientY);
  });
  for (const type of ["pointerup", "pointercancel"]) {
    element.addEventListener(type, (event) => pointers.delete(event.pointerId));
  }
}

export function createViewport(canvas) {
  const element = h("div.graph-viewport", canvas);
  const percent = h("span.graph-scale");
  let content = { width: 0, height: 0, isVertical: false };
  let room = { width: 0, height: 0 };
  let x = MARGIN;
  let y = MARGIN;
  let scale = 1;
  /** `auto` keeps the canvas readable, `fit` shows all of it, and `manual` keeps the user's scale. */
  let mode = "auto";
  let isMoved = false;

  function apply() {
    const width = content.width * scale;
    const height = content.height * scale;
    x = confine(x, width, room.width);
    y = confine(y, height, room.height);
    canvas.style.transform = `translate(${Math.round(x)}px, ${Math.round(y)}px) scale(${scale})`;
    percent.textContent = `${Math.round(scale * 100)}%`;
    const cut = { left: x < 0, right: x + width > room.width, top: y < 0, bottom: y + height > room.height };
    element.dataset.cut = Object.keys(cut).filter((side) => cut[side]).join(" ");
  }

  /** A graph that runs downwards has its whole height, since the page's own scrolling is the way along it. */
  function resize(next = content) {
    content = next;
    const width = element.clientWidth;
    const maxHeight = content.isVertical ? Infinity : MAX_HEIGHT;
    const byWidth = Math.min(1, (width - 2 * MARGIN) / content.width);
    const whole = Math.min(byWidth, (maxHeight - 2 * MARGIN) / content.height);
    const readable = [whole, byWidth].find((it) => it >= READABLE_SCALE) ?? PANNING_SCALE;
    if (mode === "auto") scale = whole < READABLE_SCALE ? Math.min(readable, PANNING_SCALE) : readable;
    if (mode === "fit") scale = Math.max(MIN_SCALE, whole);
    const height = Math.min(maxHeight, Math.ceil(content.height * Math.max(scale, readable)) + 2 * MARGIN);
    room = { width, height };
    element.style.height = `${height}px`;
    apply();
  }

  function shift(dx, dy) {
    x += dx;
    y += dy;
    apply();
  }

  function pan(dx, dy) {
    isMoved = true;
    shift(dx, dy);
  }

  /** Zooms about the place of a pointer's event, or about the middle. */
  function zoom(factor, pointer) {
    const bounds = element.getBoundingClientRect();
    const fixedX = pointer ? pointer.clientX - bounds.left : room.width / 2;
    const fixedY = pointer ? pointer.clientY - bounds.top : room.height / 2;
    const next = clamp(scale * factor, MIN_SCALE, MAX_SCALE);
    x = fixedX - ((fixedX - x) * next) / scale;
    y = fixedY - ((fixedY - y) * next) / scale;
    scale = next;
    mode = "manual";
    isMoved = true;
    resize();
  }

  function fit() {
    mode = "fit";
    resize();
  }

  function reveal(box) {
    x = showing(x, box.x * scale, box.width * scale, room.width);
    y = showing(y, box.y * scale, box.height * scale, room.height);
    apply();
  }

  /** Handles `+`, `-`, `0` and Shift with an arrow, and says whether the key was one of these. */
  function handleKey({ key, shiftKey }) {
    const zooms = { "+": () => zoom(ZOOM_STEP), "=": () => zoom(ZOOM_STEP), "-": () => zoom(1 / ZOOM_STEP), 0: fit };
    const pans = {
      ArrowLeft: () => pan(PAN_STEP, 0),
      ArrowRight: () => pan(-PAN_STEP, 0),
      ArrowUp: () => pan(0, PAN_STEP),
      ArrowDown: () => pan(0, -PAN_STEP),
    };
    const action = zooms[key] ?? (shiftKey ? pans[key] : null);
    action?.();
    return Boolean(action);
  }

  function onWheel(event) {
    const pixels = event.deltaMode === WheelEvent.DOM_DELTA_PIXEL ? 1 : 16;
    const isSideways = event.shiftKey || Math.abs(event.deltaX) > Math.abs(event.deltaY);
    // A pinch on a touchpad arrives as a wheel with Ctrl.
    if (event.ctrlKey || event.metaKey) zoom(Math.exp(-clamp(event.deltaY * pixels, -25, 25) / 100), event);
    else if (isSideways && /left|right/.test(element.dataset.cut)) pan(-(event.deltaX || event.deltaY) * pixels, 0);
    else return;
    event.preventDefault();
  }

  element.addEventListener("wheel", onWheel, { passive: false });
  watchPointers(element, pan, zoom);
  const control = (name, label, key, onclick) => {
    const attributes = { type: "button", "aria-label": label, "aria-keyshortcuts": key, title: `${label} (${key})` };
    return h("button", { ...attributes, onclick }, icon(name));
  };
  const controls = h("div.graph-controls",
    control("zoomOut", "Zoom out", "-", () => zoom(1 / ZOOM_STEP)),
    percent,
    control("zoomIn", "Zoom in", "+", () => zoom(ZOOM_STEP)),
    control("fit", "Fit the graph", "0", fit));

  return {
    element,
    controls,
    resize,
    reveal,
    handleKey,
    /** Whether the user has panned or zoomed. */
    isMoved: () => isMoved,
    /** Runs `change`, and then pans so that the box which `find` gives is where it was on the screen. */
    keeping(find, change) {
      const onScreen = (box) => box && { x: x + box.x * scale, y: y + box.y * scale };
      const before = onScreen(find());
      change();
      const after = onScreen(find());
      if (before && after) shift(before.x - after.x, before.y - after.y);
    },
  };
}

// Images in payloads, as pictures.
//
// A file's first bytes decide its format, since the sender's media type may be anything. The picture is always an
// `img`, in which a browser runs none of an SVG's scripts and follows none of its links. Its address is a `data:` URL,
// which would not have this page's origin even if somebody opened it in a tab.

import { h } from "./dom.js";

/** Enough for the comments and the document type that may come before an SVG's root. It is a multiple of four. */
const SNIFFED_BASE64 = 4096;

const SIGNATURES = [
  ["image/png", /^\x89PNG\r\n/],
  ["image/jpeg", /^\xff\xd8\xff/],
  ["image/gif", /^GIF8[79]a/],
  ["image/webp", /^RIFF.{4}WEBP/s],
  ["image/avif", /^.{4}ftypavi[fs]/s],
  ["image/bmp", /^BM.{4}\0{4}/s],
];

function formatOf({ media_type: stated, base64 }) {
  const start = atob(base64.slice(0, SNIFFED_BASE64));
  // An SVG has no signature, and a page of HTML may have one inside. So its sender must say that it is one.
  if (/^image\/svg\+xml\b/i.test(stated) && start.includes("<svg")) return "image/svg+xml";
  return SIGNATURES.find(([, signature]) => signature.test(start))?.[0];
}

/** A file as a picture that a click enlarges, or null if it is no image. One that cannot be decoded goes away. */
export function picture(file) {
  const format = formatOf(file);
  if (!format) return null;
  const toggle = () => (button.ariaPressed = String(button.ariaPressed !== "true"));
  const image = h("img", {
    alt: file.name.slice(0, 200) || "A picture",
    loading: "lazy",
    decoding: "async",
    onerror: () => button.remove(),
    src: `data:${format};base64,${file.base64}`,
  });
  const attributes = { type: "button", title: "Enlarge", "aria-pressed": "false", onclick: toggle };
  const button = h("button.picture", attributes, image);
  return button;
}

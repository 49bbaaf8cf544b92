// The message that is being written, which each chat keeps until it is sent.

import { button, element, make, showError } from "./dom.js";
import { loadImages, recall, remember, saveImages } from "./saved.js";

let chat;
let images = [];

function show() {
  const removers = images.map((src, index) =>
    button(make("img", { src, alt: `Remove image ${index + 1}` }), () => {
      setImages(images.toSpliced(index, 1));
      element("text").focus();
    }),
  );
  element("attachments").replaceChildren(...removers);
}

function setImages(next) {
  images = next;
  saveImages(chat, images);
  show();
}

export const draft = () => ({ text: element("text").value, images });

export function setDraft(next) {
  element("text").value = next.text;
  remember(`draft/${chat}`, next.text);
  setImages(next.images);
}

export async function openDraft(id) {
  chat = id;
  element("text").value = recall(`draft/${id}`);
  images = [];
  const saved = await loadImages(id);
  if (chat === id) images = [...saved, ...images];
  show();
}

async function attach(files) {
  for (const file of files) {
    const reader = new FileReader();
    reader.readAsDataURL(file);
    await new Promise((resolve) => reader.addEventListener("loadend", resolve));
    if (reader.error) showError(reader.error);
    else setImages([...images, reader.result]);
  }
  element("files").value = "";
}

element("text").addEventListener("input", () => remember(`draft/${chat}`, element("text").value));
element("text").addEventListener("paste", (event) => {
  // Text that is copied from an office program comes with a picture of itself.
  if (event.clipboardData.types.includes("text/html") && event.clipboardData.getData("text/plain")) return;
  const files = [...event.clipboardData.files].filter((file) => file.type.startsWith("image/"));
  if (files.length) event.preventDefault();
  attach(files);
});
element("attach").addEventListener("click", () => element("files").click());
element("files").addEventListener("change", (event) => attach([...event.target.files]));
element("effort").value = recall("effort");
element("effort").addEventListener("change", () => remember("effort", element("effort").value));

// Telling somebody who may be elsewhere that a reply has ended, and offering to undo.

import { announce, button, element } from "./dom.js";

const TITLE = document.title;
const canAsk = () => globalThis.Notification?.permission === "default";

export function notifyOfEnd(reply, isShown) {
  announce(`The reply has ended. ${reply.note} ${isShown ? reply.text : "It is in another chat."}`);
  if (!isShown) showNotice("A reply in another chat has ended.");
  if (!document.hidden && document.hasFocus()) return;
  document.title = `Reply ended: ${TITLE}`;
  // It has none of the text, as it may show on a locked screen.
  if (globalThis.Notification?.permission === "granted") new Notification("The reply has ended.", { tag: reply.id });
}

export function offerNotices(isBusy) {
  element("notify").hidden = !isBusy || !canAsk();
}

export function showNotice(text, undo) {
  const undoing = () => {
    showNotice("");
    undo();
  };
  element("notice").replaceChildren(text, ...(undo ? [" ", button("Undo", undoing)] : []));
}

for (const type of ["focus", "visibilitychange", "pointerdown"]) {
  addEventListener(type, () => {
    if (!document.hidden) document.title = TITLE;
  });
}
element("notify").addEventListener("click", () => Notification.requestPermission().then(() => offerNotices(true)));

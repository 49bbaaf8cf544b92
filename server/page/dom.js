// Changing the page without disturbing what its reader has selected.

export const element = (id) => document.getElementById(id);

export function make(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export const button = (label, onclick) => make("button", { type: "button", onclick }, label);

// Makes a node's children like some others, keeping those that stay the same or only grow.
export function morph(parent, wanted) {
  wanted.forEach((next, index) => {
    const old = parent.childNodes[index];
    if (!old) parent.append(next);
    else if (old instanceof Text && next instanceof Text) {
      if (next.data.startsWith(old.data)) old.appendData(next.data.slice(old.length));
      else {
        const same = [...Array(old.length).keys()].find((at) => old.data[at] !== next.data[at]);
        old.replaceData(same, old.length, next.data.slice(same));
      }
    } else if (old.cloneNode().isEqualNode(next.cloneNode())) morph(old, [...next.childNodes]);
    else old.replaceWith(next);
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

export const setText = (node, text) => morph(node, text ? [new Text(text)] : []);

export function showError(error) {
  element("error").textContent = error?.message ?? "";
  element("error").hidden = !error;
}

// For a screen reader.
export function announce(text) {
  element("announcements").textContent = text;
}

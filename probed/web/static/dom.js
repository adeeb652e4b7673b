// The only way that this page makes elements. A string child is always a text node, never markup.

const maker = (namespace) => (tag, attributes, ...children) => {
  const node = document.createElementNS(namespace, tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...present(children));
  return node;
};

const present = (children) => children.flat(Infinity).filter(Boolean);

export const html = maker("http://www.w3.org/1999/xhtml");
export const svg = maker("http://www.w3.org/2000/svg");
export const byId = (id) => document.getElementById(id);

// Set a node's children, keeping each that has not changed, so that a selection survives an update.
export function fill(node, ...children) {
  const wanted = present(children).map((child) => (child instanceof Node ? child : new Text(child)));
  const kept = node.childNodes;
  place(node, wanted.map((child, index) => (child.isEqualNode(kept[index] ?? null) ? kept[index] : child)));
}

// Put exactly these nodes in this order, moving as few as will do, so that focus stays where it is.
export function place(parent, nodes) {
  const wanted = new Set(nodes);
  for (const child of [...parent.childNodes]) if (!wanted.has(child)) child.remove();
  nodes.forEach((node, index) => {
    if (parent.childNodes[index] !== node) parent.insertBefore(node, parent.childNodes[index] ?? null);
  });
}

// A definition list of the [term, value] pairs that have a value.
export function facts(pairs) {
  return pairs
    .filter(([, value]) => value)
    .flatMap(([term, value]) => [html("dt", {}, term), html("dd", {}, value)]);
}

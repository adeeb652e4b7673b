// Making and updating elements, and the page's two controls. A string child is always a text node, never markup.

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

// Set a node's children by editing those that it has, so that focus and a selection survive an update.
export function fill(node, ...children) {
  const spare = [...node.childNodes];
  place(node, present(children).map((child) => {
    const wanted = child instanceof Node ? child : new Text(child);
    const at = spare.findIndex((old) => kind(old) === kind(wanted));
    return at < 0 ? wanted : edit(spare.splice(at, 1)[0], wanted);
  }));
}

const kind = (node) => `${node.nodeName} ${node.dataset?.key ?? node.classList?.[0] ?? ""}`;

function edit(old, wanted) {
  if (old.isEqualNode(wanted)) return old;
  if (old instanceof Text) return editText(old, wanted.data);
  for (const name of old.getAttributeNames()) if (!wanted.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of wanted.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  fill(old, [...wanted.childNodes]);
  return old;
}

// Only the part that differs is replaced: a count may tick in the middle of a selected sentence.
function editText(node, text) {
  const shared = Math.min(node.length, text.length);
  let [head, tail] = [0, 0];
  while (head < shared && node.data[head] === text[head]) head++;
  while (head + tail < shared && node.data.at(-1 - tail) === text.at(-1 - tail)) tail++;
  node.replaceData(head, node.length - head - tail, text.slice(head, text.length - tail));
  return node;
}

export const selected = (node) => !getSelection().isCollapsed && getSelection().containsNode(node, true);
export const inUse = (node) => node.contains(document.activeElement) || selected(node);

// Put exactly these nodes in this order. A node that moves loses its focus and its selection,
// so the others move around the one with the focus, and the selection is put back.
export function place(parent, nodes) {
  const wanted = new Set(nodes);
  for (const child of [...parent.childNodes]) if (!wanted.has(child)) child.remove();
  const { anchorNode, anchorOffset, focusNode, focusOffset } = getSelection();
  let movedSelection = false;
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next || node.contains(document.activeElement)) next = node.nextSibling;
    else {
      movedSelection ||= node.contains(anchorNode) || node.contains(focusNode);
      parent.insertBefore(node, next);
    }
  }
  if (movedSelection) getSelection().setBaseAndExtent(anchorNode, anchorOffset, focusNode, focusOffset);
}

// A definition list of the [term, value] pairs that have a value.
export function facts(pairs) {
  return pairs
    .filter(([, value]) => value)
    .flatMap(([term, value]) => [html("dt", { "data-key": term }, term), html("dd", { "data-key": term }, value)]);
}

// A list that shows its rows a few at a time.
export class RowList {
  rows = new Map();

  constructor(id, step, changed) {
    Object.assign(this, { node: byId(id), more: byId(`more-${id}`), step, limit: step });
    // The click that ends a selection is not meant to open or close its row.
    this.node.addEventListener("click", (event) => {
      const summary = event.target.closest("summary");
      if (event.detail && summary && selected(summary)) event.preventDefault();
    });
    this.more.addEventListener("click", () => {
      const before = new Set(this.rows.keys());
      this.limit += step;
      changed();
      // A hidden button cannot keep the focus, so the first new row takes it.
      if (this.more.hidden) this.focus([...this.rows.keys()].find((key) => !before.has(key)));
    });
  }

  rewind() {
    this.limit = this.step;
  }

  focus(key) {
    const node = this.rows.get(key)?.node;
    if (!node) return;
    const head = node.querySelector("summary") ?? Object.assign(node, { tabIndex: -1 });
    head.focus();
  }

  // `entries` are [key, data]. A row that is `pinned` or being read is shown even past the limit.
  draw(entries, { make, context, whenEmpty, pinned = () => false }) {
    const shown = entries.filter(([key, data], index) =>
      index < this.limit || pinned(data) || (this.rows.has(key) && inUse(this.rows.get(key).node)));
    this.rows = new Map(shown.map(([key, data], index) => {
      const row = this.rows.get(key) ?? make(key, data, index);
      row.update(data, context);
      return [key, row];
    }));
    if (shown.length) place(this.node, [...this.rows.values()].map((row) => row.node));
    else fill(this.node, html("p", { class: "empty" }, whenEmpty));
    this.more.hidden = shown.length === entries.length;
    fill(this.more, `Show more (${shown.length} of ${entries.length} shown)`);
  }
}

// A group of buttons, of which one is pressed. The tab remembers which.
export class Choice {
  constructor(id, usual, changed) {
    const buttons = [...byId(id).children];
    const choose = (value) => {
      this.value = buttons.some((button) => button.value === value) ? value : usual;
      sessionStorage.setItem(`probed-${id}`, this.value);
      for (const button of buttons) button.ariaPressed = String(button.value === this.value);
    };
    choose(sessionStorage.getItem(`probed-${id}`));
    for (const button of buttons) {
      button.addEventListener("click", () => {
        choose(button.value);
        changed();
      });
    }
  }
}

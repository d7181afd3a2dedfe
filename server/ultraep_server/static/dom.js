// Text reaches the page only through `textContent` and `append`, so a name can never become markup.

export const byId = (id) => document.getElementById(id);

export function setText(texts) {
  for (const [id, text] of Object.entries(texts)) {
    // An equal rewrite would drop the reader's selection and make screen readers repeat themselves.
    if (byId(id).textContent !== text) byId(id).textContent = text;
  }
}

export function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

/** Each cell is text, a node, or a list of those. A table with no rows says `whenEmpty`. */
export function fillTable(id, rows, whenEmpty) {
  const row = (cells) => element("tr", {}, ...cells.map((cell) => element("td", {}, ...[cell].flat())));
  const colSpan = byId(id).parentElement.rows[0].cells.length;
  byId(id).replaceChildren(...(rows.length ? rows.map(row) : [element("tr", {}, element("td", { colSpan }, whenEmpty))]));
}

export function download(blob, name) {
  const href = URL.createObjectURL(blob);
  element("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60000);
}

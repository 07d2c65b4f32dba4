// The only way in which the page makes elements. A string among the children is always text.

export function element(tag, properties = {}, children = []) {
  const node = Object.assign(document.createElement(tag), properties);
  for (const child of children) node.append(child);
  return node;
}

/** Browsers offer the clipboard only to pages from localhost or over TLS. */
export function copyButton(text) {
  const button = element("button", { type: "button", hidden: !navigator.clipboard }, ["Copy"]);
  button.onclick = async () => {
    await navigator.clipboard.writeText(text());
    button.textContent = "Copied";
    setTimeout(() => (button.textContent = "Copy"), 1500);
  };
  return button;
}

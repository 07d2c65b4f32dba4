// The Markdown that models write, as elements. HTML in it stays text, and an image is only a link
// to it, so that a reply can make the browser neither run nor fetch anything.

import { copyButton, element } from "./element.js";

/** Quotes, lists and emphasis that nest deeper than this stay text. */
const MAX_DEPTH = 12;

const FENCE = /^( *)(`{3,}|~{3,})([^`]*)$/;
const HEADING = /^ {0,3}(#{1,6}) (.*)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) +/;
const DIVIDER = /^:?-+:?$/;

// Each span is bounded, so that a long run of openers without closers takes linear time.
const SPANS = new RegExp(
  [
    /\\(?<escaped>[\\`*_~|#<>!.+-])/,
    /(?<!`)(?<ticks>`{1,4})(?<code>[^`][^]{0,999}?)(?<!`)\k<ticks>(?!`)/,
    /!?\[(?<label>[^[\]]{0,500})\]\((?<target>(?:[^\s()]|\([^\s()]{0,200}\)){1,2000})(?: "[^"]{0,200}")?\)/,
    /(?<address>https?:\/\/[^\s<>()]{0,2000}[\w/=])/,
    /(?<stars>\*{1,3}|~~)(?<starred>[^\s*][^]{0,999}?)(?<![\s\\])(?:(?<!\*)\k<stars>|\k<stars>(?<=\*{3}))(?!\*)/,
    /(?<![\p{L}\d_])(?<lines>_{1,3})(?<lined>[^\s_][^]{0,999}?)(?<!\s)\k<lines>(?![\p{L}\d_])/u,
  ].map((span) => span.source).join("|"),
  "gu",
);
const EMPHASIS = [["em"], ["strong"], ["em", "strong"]];

/** Text that grows. Blocks that have not changed keep their elements, and so their selection. */
export class Markdown {
  node = element("div", { className: "prose" });
  #sources = [];

  show(text) {
    const all = blocks(text.split(/\r\n?|[\n\u2028\u2029]/), 0);
    let kept = 0;
    while (kept < all.length && all[kept].source === this.#sources[kept]) kept++;
    while (this.node.childElementCount > kept) this.node.lastChild.remove();
    for (const block of all.slice(kept)) this.node.append(block.build());
    this.#sources = all.map((block) => block.source);
  }
}

function blocks(lines, depth) {
  const found = [];
  for (let start = 0; start < lines.length; ) {
    if (isBlank(lines[start])) {
      start++;
      continue;
    }
    const [end, build] = block(lines, start, depth);
    const own = lines.slice(start, end);
    found.push({ source: own.join("\n"), build: () => build(own, depth) });
    start = end;
  }
  return found;
}

/** Where the block that begins at `start` ends, and the function that builds it from its lines. */
function block(lines, start, depth) {
  const line = lines[start];
  const until = (ends) => {
    let end = start + 1;
    while (end < lines.length && !ends(lines[end], end)) end++;
    return end;
  };
  if (FENCE.test(line)) return [until((next) => closes(line, next)) + 1, code];
  if (HEADING.test(line)) return [start + 1, heading];
  if (RULE.test(line)) return [start + 1, () => element("hr")];
  if (depth < MAX_DEPTH && QUOTE.test(line)) return [until((next) => !QUOTE.test(next)), quote];
  if (depth < MAX_DEPTH && ITEM.test(line)) {
    const goesOn = (next) => isBlank(next) || isSibling(line, next) || indent(next) > indent(line) + 1;
    return [until((next) => !goesOn(next)), list];
  }
  if (startsTable(lines, start)) return [until((next) => !next.includes("|")), table];
  const interrupts = (next) => [FENCE, HEADING, RULE, QUOTE, ITEM].some((kind) => kind.test(next));
  return [until((next, at) => isBlank(next) || interrupts(next) || startsTable(lines, at)), paragraph];
}

const isBlank = (line) => !line.trim();
const indent = (line) => line.length - line.trimStart().length;
const dedent = (line, columns) => line.slice(Math.min(columns, indent(line)));
const nested = (lines, depth) => blocks(lines, depth + 1).map((inner) => inner.build());

function closes(opening, line) {
  const fence = FENCE.exec(line);
  return fence && fence[2].startsWith(FENCE.exec(opening)[2]) && isBlank(fence[3]);
}

function isSibling(first, line) {
  const [own, other] = [ITEM.exec(first), ITEM.exec(line)];
  return other && !RULE.test(line) && indent(line) <= indent(first) + 1 && !own[2] === !other[2];
}

function cells(row) {
  return row.trim().replace(/^\||(?<!\\)\|$/g, "").split(/(?<!\\)\|/).map((cell) => cell.trim());
}

function startsTable(lines, at) {
  const [head, divider = ""] = [lines[at], lines[at + 1]];
  return head.includes("|") && divider.includes("|") && cells(divider).every((cell) => DIVIDER.test(cell));
}

function code([opening, ...lines]) {
  if (lines.length && closes(opening, lines.at(-1))) lines.pop();
  const text = lines.map((line) => dedent(line, indent(opening))).join("\n");
  return element("div", { className: "code" }, [
    element("div", {}, [element("span", {}, [FENCE.exec(opening)[3].trim()]), copyButton(() => text)]),
    element("pre", {}, [element("code", {}, [text])]),
  ]);
}

function heading([line]) {
  const [, marks, text] = HEADING.exec(line);
  return element(`h${Math.min(marks.length + 1, 6)}`, {}, spans(text));
}

function quote(lines, depth) {
  return element("blockquote", {}, nested(lines.map((line) => line.replace(QUOTE, "")), depth));
}

function list(lines, depth) {
  const items = [];
  let margin = 0;
  for (const line of lines) {
    if (!items.length || isSibling(lines[0], line)) {
      margin = ITEM.exec(line)[0].length;
      items.push([line.slice(margin)]);
    } else {
      items.at(-1).push(dedent(line, margin));
    }
  }
  const start = ITEM.exec(lines[0])[2];
  const children = items.map((item) => element("li", {}, nested(item, depth)));
  return start ? element("ol", { start }, children) : element("ul", {}, children);
}

function table([head, divider, ...body]) {
  const sides = cells(divider).map((cell) => (!cell.endsWith(":") ? "" : cell[0] === ":" ? "center" : "right"));
  const row = (tag, line) =>
    element("tr", {}, cells(line).map((cell, at) => element(tag, { className: sides[at] ?? "" }, spans(cell))));
  const rows = [row("th", head), ...body.map((line) => row("td", line))];
  return element("div", { className: "table" }, [element("table", {}, rows)]);
}

function paragraph(lines) {
  return element("p", {}, spans(lines.join("\n")));
}

function spans(text, depth = 0) {
  const nodes = [];
  let at = 0;
  for (const match of depth < MAX_DEPTH ? text.matchAll(SPANS) : []) {
    nodes.push(text.slice(at, match.index), span(match, depth + 1));
    at = match.index + match[0].length;
  }
  nodes.push(text.slice(at));
  return nodes;
}

function span(match, depth) {
  const { escaped, code, label, target, address, stars, starred, lines, lined } = match.groups;
  if (escaped) return escaped;
  if (code) return element("code", {}, [code]);
  const href = target ?? address;
  if (href) {
    if (!/^(https?:\/\/|mailto:)/i.test(href)) return match[0];
    const properties = { href, title: href, target: "_blank", rel: "noopener noreferrer" };
    return element("a", properties, label && !label.includes("://") ? spans(label, depth) : [label || href]);
  }
  const tags = stars === "~~" ? ["del"] : EMPHASIS[(stars ?? lines).length - 1];
  return tags.reduce((inner, tag) => [element(tag, {}, inner)], spans(starred ?? lined, depth))[0];
}

// Markdown as DOM nodes. Marked only divides the text, and no string is ever read as HTML: so a model can get
// the elements that are named here, and no others.

import { Lexer } from "./marked/marked.js";
import { make } from "./page.js";

/** @import { Cell, Token } from "./marked/marked.js" */

/** @type {Record<string, keyof HTMLElementTagNameMap>} */
const WRAPPERS = { paragraph: "p", blockquote: "blockquote", strong: "strong", em: "em", del: "del" };
/** The page's own headings are the first two levels. @type {(keyof HTMLElementTagNameMap)[]} */
const HEADINGS = ["h3", "h4", "h5"];

/** The source of each block that is shown. @type {WeakMap<Element, string>} */
const sources = new WeakMap();

/** Blocks that are as they were stay, with any selection in them. @param {Element} target @param {string} text */
export function showMarkdown(target, text) {
  const blocks = Lexer.lex(text, { gfm: true, breaks: true }).filter(({ type }) => type !== "space");
  for (const [number, block] of blocks.entries()) {
    const old = target.children[number];
    if (old && sources.get(old) === block.raw) continue;
    const made = node(block);
    const element = made instanceof Element ? made : make("p", {}, made);
    element.setAttribute("dir", "auto");
    sources.set(element, block.raw);
    if (old) old.replaceWith(element);
    else target.append(element);
  }
  while (target.children.length > blocks.length) target.lastElementChild?.remove();
}

/** @param {Token} token @returns {Node | string} */
function node(token) {
  const inside = (token.tokens ?? []).map(node);
  switch (token.type) {
    case "text":
    case "escape":
      return token.tokens ? make("span", {}, ...inside) : token.text;
    case "space":
      return "";
    case "br":
    case "hr":
      return make(token.type, {});
    case "heading":
      return make(HEADINGS[token.depth - 1] ?? "h6", {}, ...inside);
    case "codespan":
      return make("code", {}, token.text);
    case "code":
      return make("pre", {}, make("code", {}, token.text));
    case "list": {
      const items = token.items.map((item) => make("li", {}, ...(item.tokens ?? []).map(node)));
      return token.ordered ? make("ol", { start: String(token.start) }, ...items) : make("ul", {}, ...items);
    }
    case "table": {
      const rows = [row("th", token.header), ...token.rows.map((cells) => row("td", cells))];
      return make("table", {}, ...rows);
    }
    case "link":
    case "image": // It would be fetched with no click, and could carry the conversation away in its address.
      if (!/^(https?:\/\/|mailto:)/i.test(token.href)) return token.raw;
      return make(
        "a",
        { href: token.href, title: token.href, target: "_blank", rel: "noreferrer" },
        ...inside,
      );
    default:
      return Object.hasOwn(WRAPPERS, token.type) ? make(WRAPPERS[token.type], {}, ...inside) : token.raw;
  }
}

/** @param {"th" | "td"} tag @param {Cell[]} cells */
function row(tag, cells) {
  return make("tr", {}, ...cells.map((cell) => make(tag, {}, ...cell.tokens.map(node))));
}

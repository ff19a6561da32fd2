// The search page: it ranks the passages of a text by their likeness to a question.

import { cosine, Embedder } from "./embedder.js";
import { find, loadWithProgress, make, showError, showName } from "./page.js";

const SHOWN = 8;
// In characters. A vector says less about each sentence as a passage grows.
const LONGEST_PASSAGE = 500;

const source = find("textarea", "source");
const query = find("input", "query");
const button = find("button", "go");
const status = find("p", "status");

/** Paragraphs, of which a long one is cut between sentences. @param {string} text */
function passagesOf(text) {
  const sentences = new Intl.Segmenter(undefined, { granularity: "sentence" });
  const passages = [];
  for (const paragraph of text.split(/\n\s*\n/)) {
    passages.push("");
    // A line break inside a paragraph ends a sentence only if the line could not have gone on.
    for (const { segment } of sentences.segment(paragraph.replace(/\n(?=\p{Ll})/gu, " "))) {
      if (passages[passages.length - 1].length + segment.length > LONGEST_PASSAGE) passages.push("");
      passages[passages.length - 1] += segment;
    }
  }
  return [...new Set(passages.map((passage) => passage.trim()).filter(Boolean))];
}

/** The passages of the last search, so that only new ones are embedded. @type {Map<string, import("./embedder.js").Embedding>} */
let known = new Map();

/** @param {Embedder} embedder */
async function search(embedder) {
  const [question, passages] = [query.value, passagesOf(source.value)];
  if (!passages.length) throw new Error("there is no text to search; paste some, or open a file");
  const fresh = passages.filter((passage) => !known.has(passage));
  /** @param {number} done */
  const onProgress = (done) => {
    status.textContent = `Reading passages: ${done} of ${fresh.length}`;
  };
  onProgress(0);
  const promptName = "passage" in embedder.settings.prompts ? "passage" : "document";
  const embedded = await embedder.embed(fresh, { promptName, onProgress });
  let next = 0;
  known = new Map(passages.map((passage) => [passage, known.get(passage) ?? embedded[next++]]));

  const [asked] = await embedder.embed([question], { promptName: "query" });
  const ranked = [...known].map(([passage, { vector }]) => ({
    passage,
    score: cosine(asked.vector, vector),
  }));
  ranked.sort((a, b) => b.score - a.score);
  find("ol", "results").replaceChildren(...ranked.slice(0, SHOWN).map(result));
  const cut = [...known.values()].filter(({ truncated }) => truncated).length;
  const note = cut ? `, of which ${cut} were too long to read to the end` : "";
  status.textContent = `The closest of ${passages.length} passages${note}`;
}

/** @param {{ passage: string, score: number }} match */
function result({ passage, score }) {
  const bar = make("progress", { value: `${Math.max(score, 0)}`, ariaLabel: "Similarity" });
  const figure = make("div", { className: "quiet" }, (Math.round(score * 100) / 100).toFixed(2), bar);
  return make("li", {}, figure, make("p", { dir: "auto" }, passage));
}

/** @param {File[]} files */
async function open(files) {
  const decoder = new TextDecoder("utf-8", { fatal: true });
  const texts = [];
  for (const file of files) {
    try {
      texts.push(decoder.decode(await file.arrayBuffer()));
    } catch {
      return showError(`${file.name} is not UTF-8 text; save it as plain text, or paste it here`);
    }
  }
  showError();
  if (texts.length) source.value = texts.join("\n\n");
}

const picker = find("input", "files");
find("button", "open").onclick = () => picker.click();
picker.onchange = async () => {
  await open([...(picker.files ?? [])]);
  picker.value = "";
};
document.ondragover = (event) => event.preventDefault();
document.ondrop = (event) => {
  if (!event.dataTransfer?.files.length) return;
  event.preventDefault();
  open([...event.dataTransfer.files]);
};

try {
  const embedder = await Embedder.load(loadWithProgress());
  showName(embedder.settings.name);
  button.disabled = false;
  find("form", "search").onsubmit = async (event) => {
    event.preventDefault();
    button.disabled = true;
    showError();
    await search(embedder).catch((error) => {
      status.textContent = "";
      showError(error);
    });
    button.disabled = false;
  };
} catch (error) {
  showError(error);
}

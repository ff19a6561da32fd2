// Parts a reply's thinking from its answer, as `llm/chat/parser.py` does for a reply without tool calls.

/**
 * How the model marks its thinking, from `chat.json`.
 * @typedef {object} Thinking
 * @property {string} opening
 * @property {string} closing
 * @property {string} before_answer
 * @property {Record<number, string>} markers The special tokens in those three, which have no text.
 */

/**
 * Until the reply is whole, what may be the start of a marker is held back.
 * @param {string} marked The reply's text, with the markers. @param {Thinking} thinking @param {boolean} isWhole
 */
export function splitThinking(marked, { opening, closing, before_answer, markers }, isWhole) {
  /** @param {string} text */
  const shown = (text) => Object.values(markers).reduce((rest, marker) => rest.replaceAll(marker, ""), text);
  /** @param {string} text @param {string} marker */
  const mayBecome = (text, marker) => !isWhole && marker.startsWith(text);

  let reasoning = "";
  let answer = marked;
  if (marked.trimStart().startsWith(opening)) {
    const inside = marked.trimStart().slice(opening.length);
    let end = inside.indexOf(closing);
    if (end < 0) {
      end = Math.max(0, inside.length - closing.length);
      while (end < inside.length && !mayBecome(inside.slice(end), closing)) end++;
    }
    reasoning = shown(inside.slice(0, end)).trim();
    answer = inside.slice(end + closing.length).trimStart();
  } else if (mayBecome(marked.trimStart(), opening)) answer = "";
  if (answer.startsWith(before_answer)) answer = answer.slice(before_answer.length);
  else if (mayBecome(answer, before_answer)) answer = "";
  return { reasoning, content: shown(answer) };
}

// Turning tokens into text as they come, holding back whatever may yet change.
// It behaves as `llm/text.py` does, and both are tested on the same vectors.

/** @import { Tokenizer } from "./huggingface/tokenizers.js" */

const UNFINISHED = "\uFFFD";
const LONGEST_CHARACTER = 4;

/** A generation's text, in pieces that never change once they are given. */
export class TextStream {
  #detokenizer;
  #stops;

  /**
   * @param {Tokenizer} tokenizer
   * @param {number[]} preceding The prompt that the text continues. A chat's reply has none.
   * @param {string[]} stops
   */
  constructor(tokenizer, preceding, stops) {
    this.#detokenizer = new Detokenizer(tokenizer, preceding);
    this.#stops = new StopStrings(stops);
  }

  /** Whether a stop string has ended it. */
  get stopped() {
    return this.#stops.found;
  }

  /** @param {number} token */
  push(token) {
    return this.#stops.push(this.#detokenizer.push(token), false);
  }

  /** What was held back. Call it once, when no token is to come. */
  finish() {
    return this.stopped ? "" : this.#stops.push(this.#detokenizer.rest(), true);
  }
}

/** A token's text depends on its neighbours: characters span tokens, and a first space is dropped. */
class Detokenizer {
  #tokenizer;
  #shown;
  /** @type {number[]} */
  #waiting = [];

  /** @param {Tokenizer} tokenizer @param {number[]} preceding */
  constructor(tokenizer, preceding) {
    this.#tokenizer = tokenizer;
    const endings = Array.from({ length: LONGEST_CHARACTER }, (_, i) => preceding.slice(-1 - i));
    this.#shown = endings.find((ids) => !this.#decode(ids).includes(UNFINISHED)) ?? [];
  }

  /** @param {number} token */
  push(token) {
    this.#waiting.push(token);
    const text = this.rest();
    if (!text || text.endsWith(UNFINISHED)) return "";
    [this.#shown, this.#waiting] = [this.#waiting, []];
    return text;
  }

  /** The text of the tokens that have not been shown. */
  rest() {
    const before = this.#decode(this.#shown);
    const together = this.#decode([...this.#shown, ...this.#waiting]);
    return together.startsWith(before) ? together.slice(before.length) : this.#decode(this.#waiting);
  }

  /** A model may have more ids than its tokenizer, and those have no text. @param {number[]} ids */
  #decode(ids) {
    const known = ids.filter((id) => this.#tokenizer.id_to_token(id) !== undefined);
    return known.length ? this.#tokenizer.decode(known, { skip_special_tokens: true }) : "";
  }
}

/** Passes text on, up to the first stop string. */
class StopStrings {
  found = false;
  #stops;
  #held = "";

  /** @param {string[]} stops */
  constructor(stops) {
    this.#stops = stops;
  }

  /** @param {string} piece @param {boolean} isFinal */
  push(piece, isFinal) {
    const text = this.#held + piece;
    // The one that ends first, so that it does not matter how the text was cut into pieces.
    const [first] = this.#stops
      .filter((stop) => text.includes(stop))
      .map((stop) => ({ start: text.indexOf(stop), end: text.indexOf(stop) + stop.length }))
      .sort((a, b) => a.end - b.end || a.start - b.start);
    if (first) {
      this.found = true;
      return text.slice(0, first.start);
    }
    let safe = isFinal ? text.length : 0;
    while (safe < text.length && !this.#stops.some((stop) => stop.startsWith(text.slice(safe)))) safe++;
    this.#held = text.slice(safe);
    return text.slice(0, safe);
  }
}

// From texts to vectors, as `rushlight.Embedder` makes them. It touches no page.

import { Tokenizer } from "./huggingface/tokenizers.js";
import { fetchJson } from "./page.js";
import { load } from "./rushlight.js";

/** @typedef {import("./rushlight.js").Program} Program */

/**
 * `embed.json`, which `tasks/bundle.py` writes.
 * @typedef {object} Settings
 * @property {string} name
 * @property {number} max_seq_length
 * @property {number} shortest The length to which a text is padded.
 * @property {number[]} before The special tokens around a text.
 * @property {number[]} after
 * @property {Record<string, string>} prompts
 * @property {string | null} default_prompt_name
 * @property {boolean} include_prompt Whether a prompt's tokens are pooled.
 * @property {number | null} truncate_dim
 * @property {boolean} normalizes
 */

/** @typedef {{ vector: Float32Array, truncated: boolean }} Embedding */

export class Embedder {
  #program;
  #tokenizer;

  /** @param {Program | Promise<Program>} [program] By default, the bundle that holds this file. */
  static async load(program = load(new URL(".", import.meta.url))) {
    const parts = await Promise.all([program, fetchJson("embed.json"), fetchJson("tokenizer.json")]);
    return new Embedder(...parts);
  }

  /** @param {Program} program @param {Settings} settings @param {object} tokenizer */
  constructor(program, settings, tokenizer) {
    this.settings = settings;
    this.#program = program;
    this.#tokenizer = new Tokenizer(tokenizer, {});
  }

  /**
   * @param {string[]} texts
   * @param {{ promptName?: string, prompt?: string, onProgress?: (done: number) => void }} [options]
   * @returns {Promise<Embedding[]>}
   */
  async embed(texts, { promptName, prompt = this.#prompt(promptName), onProgress } = {}) {
    if (!Array.isArray(texts) || texts.some((text) => typeof text !== "string")) {
      throw new Error("texts must be an array of strings");
    }
    const { before, after, max_seq_length, shortest, include_prompt } = this.settings;
    const room = max_seq_length - before.length - after.length;
    const unpooled = include_prompt || !prompt ? 0 : before.length + this.#encode(prompt).length;
    const waiting = texts.map((text, place) => {
      const ids = this.#encode(prompt + text);
      return { place, ids: [...before, ...ids.slice(0, room), ...after], truncated: ids.length > room };
    });
    if (waiting.some(({ ids }) => !ids.length)) throw new Error("this model cannot embed an empty text");
    waiting.sort((a, b) => b.ids.length - a.ids.length);

    /** @type {Embedding[]} */
    const embeddings = new Array(texts.length);
    const [mostTokens] = this.#program.loadMethod("forward").inputs[0].largest;
    while (waiting.length) {
      const length = Math.max(waiting[0].ids.length, shortest);
      const batch = waiting.splice(0, Math.floor(mostTokens / length));
      const rows = batch.map(({ ids }) => ids);
      const vectors = await this.#run(rows, length, unpooled);
      for (const [row, { place, truncated }] of batch.entries()) {
        embeddings[place] = { vector: vectors[row], truncated };
      }
      onProgress?.(texts.length - waiting.length);
    }
    return embeddings;
  }

  /** Returns the GPU memory. */
  close() {
    this.#program.close();
  }

  /** The names "query" and "document" always work. @param {string | null} [name] */
  #prompt(name = this.settings.default_prompt_name) {
    const { prompts } = this.settings;
    if (name !== null && Object.hasOwn(prompts, name)) return prompts[name];
    if (name === null || name === "query" || name === "document") return "";
    throw new Error(`the model has no prompt named "${name}"; give prompt instead`);
  }

  /** @param {string} text */
  #encode(text) {
    return this.#tokenizer.encode(text, { add_special_tokens: false }).ids;
  }

  /** The inputs are those of `nn/texts.py`. @param {number[][]} texts @param {number} length @param {number} unpooled */
  async #run(texts, length, unpooled) {
    const tokens = new Int32Array(texts.length * length);
    for (const [row, ids] of texts.entries()) tokens.set(ids, row * length);
    const spans = texts.flatMap((ids) => [ids.length, Math.min(unpooled, ids.length - 1), length]);
    const [result] = await this.#program.run([
      { data: tokens, shape: [tokens.length] },
      { data: Int32Array.from({ length }, (_, position) => position), shape: [length] },
      { data: spans, shape: [texts.length, 3] },
    ]);
    const { data, shape } = /** @type {{ data: Float32Array, shape: number[] }} */ (result);
    if (!data.every(Number.isFinite)) throw new Error("the model gave a NaN; bundle it with --weights f32");
    const width = Math.min(this.settings.truncate_dim ?? Infinity, shape[1]);
    return texts.map((_, row) => {
      const vector = data.slice(row * shape[1], row * shape[1] + width);
      const size = this.settings.normalizes && width < shape[1] ? Math.hypot(...vector) : 1;
      return vector.map((x) => x / size);
    });
  }
}

/** From -1 to 1: how alike two texts are. @param {Float32Array} a @param {Float32Array} b */
export function cosine(a, b) {
  /** @param {Float32Array} x @param {Float32Array} y */
  const dot = (x, y) => x.reduce((sum, value, i) => sum + value * y[i], 0);
  return dot(a, b) / Math.sqrt(dot(a, a) * dot(b, b));
}

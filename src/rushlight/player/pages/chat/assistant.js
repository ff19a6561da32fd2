// From messages to a reply, through Hugging Face's template and tokenizer packages. It touches no page.

import { Decoder } from "./decoder.js";
import { Template } from "./huggingface/jinja.js";
import { Tokenizer } from "./huggingface/tokenizers.js";
import { fetchJson } from "./page.js";
import { load } from "./rushlight.js";
import { TextStream } from "./text.js";
import { splitThinking } from "./thinking.js";

/** @import { Program } from "./rushlight.js" */

/** @typedef {{ role: string, content: string }} Message */

/**
 * `chat.json`, which `llm/bundle.py` writes.
 * @typedef {object} Settings
 * @property {string} name
 * @property {number} context
 * @property {string | null} template
 * @property {Record<string, string>} special_tokens
 * @property {import("./decoder.js").Sampling} sampling
 * @property {number | null} max_tokens
 * @property {number[]} stop_ids
 * @property {string[]} stop_strings
 * @property {import("./thinking.js").Thinking} thinking
 * @property {import("./decoder.js").Contract} decoder
 */

/**
 * @typedef {object} Reply
 * @property {string} text All of it, as the model wrote it.
 * @property {string} reasoning The thinking that came before the answer.
 * @property {string} content The answer alone.
 * @property {number[]} tokens
 * @property {"stop" | "length" | null} finishReason Null until the reply is whole.
 */

/**
 * One that is left out has the model's own default.
 * @typedef {object} Options
 * @property {AbortSignal} [signal] Ends the reply.
 * @property {number} [maxTokens]
 * @property {number} [temperature]
 * @property {boolean} [think]
 */

/**
 * Loads the model of the bundle that this file is in. The function that it gives streams one reply at a time.
 * @param {Parameters<typeof load>[1]} [options] Those of the player's `load`.
 */
export async function loadChat(options) {
  const assistant = await Assistant.load(load(new URL(".", import.meta.url), options));
  return assistant.reply.bind(assistant);
}

export class Assistant {
  #tokenizer;
  #template;
  #decoder;
  #isWriting = false;

  /** The text files load beside the program, so it may be a promise. @param {Program | Promise<Program>} program */
  static async load(program) {
    const parts = await Promise.all([program, fetchJson("chat.json"), fetchJson("tokenizer.json")]);
    return new Assistant(...parts);
  }

  /** @param {Program} program @param {Settings} settings @param {object} tokenizer */
  constructor(program, settings, tokenizer) {
    this.settings = settings;
    this.#decoder = new Decoder(program, settings.decoder);
    this.#template = settings.template === null ? null : new Template(settings.template);
    this.#tokenizer = new Tokenizer(tokenizer, { clean_up_tokenization_spaces: false });
  }

  /** A model with no chat template continues the last message. @param {Message[]} messages @param {boolean} [think] */
  encode(messages, think) {
    if (!this.#template) return this.#tokenizer.encode(messages[messages.length - 1].content).ids;
    const variables = { messages, add_generation_prompt: true, tools: null, documents: null };
    const choice = think === undefined ? {} : { enable_thinking: think };
    const text = this.#template.render({ ...variables, ...choice, ...this.settings.special_tokens });
    // The template writes the BOS token itself, if the model has one.
    return this.#tokenizer.encode(text, { add_special_tokens: false }).ids;
  }

  /**
   * The reply so far, after each token.
   * @param {Message[]} messages @param {Options} [options] @returns {AsyncGenerator<Reply>}
   */
  async *reply(messages, options = {}) {
    const { maxTokens = 1, temperature = 0 } = options;
    const areTexts = Array.isArray(messages) && messages.every((each) => typeof each?.content === "string");
    if (!areTexts || !messages.length) {
      throw new Error('messages must be a list such as [{ role: "user", content: "Hi" }]');
    }
    if (!(Number.isInteger(maxTokens) && maxTokens > 0 && temperature >= 0 && temperature <= 1e6)) {
      throw new Error("maxTokens must be a positive integer, and temperature from 0 to 1000000");
    }
    if (this.#isWriting) throw new Error("another reply is being written; finish it or leave its loop first");
    this.#isWriting = true;
    try {
      yield* this.#write(this.encode(messages, options.think), options);
    } finally {
      this.#isWriting = false;
    }
  }

  /** @param {number[]} prompt @param {Options} options @returns {AsyncGenerator<Reply>} */
  async *#write(prompt, { signal, maxTokens, temperature }) {
    const { context, max_tokens, stop_ids, stop_strings, thinking } = this.settings;
    const sampling = { ...this.settings.sampling };
    if (temperature !== undefined) {
      Object.assign(sampling, temperature < 1e-7 ? { noise: 0 } : { noise: 1, temperature });
    }
    if (!prompt.length) throw new Error("the message is empty");
    if (prompt.length > context) {
      throw new Error(
        `the conversation has ${prompt.length} tokens, and the model holds ${context}; ` +
          "shorten the message, or start a new chat",
      );
    }
    // The last token needs no place in the cache.
    const count = Math.min(context - prompt.length + 1, maxTokens ?? max_tokens ?? Infinity);
    /** @type {number[]} */
    const tokens = [];
    const stream = new TextStream(this.#tokenizer, this.#template ? [] : prompt, stop_strings);
    // Some templates open the thinking themselves.
    const ending = this.#tokenizer.decode(prompt.slice(-8), { skip_special_tokens: false }).trimEnd();
    let marked = ending.endsWith(thinking.opening) ? thinking.opening : "";
    let text = "";
    for await (const token of this.#decoder.generate(prompt, count, sampling, signal)) {
      const ended = stop_ids.includes(token);
      if (!ended) tokens.push(token);
      let piece = ended ? "" : stream.push(token);
      if (ended || tokens.length === count) piece += stream.finish();
      text += piece;
      marked += (thinking.markers[token] ?? "") + piece;
      const finishReason = ended || stream.stopped ? "stop" : tokens.length === count ? "length" : null;
      yield { text, ...splitThinking(marked, thinking, finishReason !== null), tokens, finishReason };
      if (finishReason) return;
    }
  }
}

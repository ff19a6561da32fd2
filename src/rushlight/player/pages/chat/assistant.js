// From messages to a reply, through Hugging Face's template and tokenizer packages. It touches no page.

import { Decoder } from "./decoder.js";
import { Template } from "./huggingface/jinja.js";
import { Tokenizer } from "./huggingface/tokenizers.js";
import { TextStream } from "./text.js";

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
 * @property {import("./decoder.js").Contract} decoder
 */

/**
 * @typedef {object} Reply
 * @property {string} text
 * @property {number[]} tokens
 * @property {"stop" | "length" | null} finishReason Null until the reply is whole.
 */

export class Assistant {
  #tokenizer;
  #template;
  #decoder;

  /** The text files load beside the program, so it may be a promise. @param {Awaitable<import("./rushlight.js").Program>} program */
  static async load(program) {
    const parts = await Promise.all([program, fetchJson("chat.json"), fetchJson("tokenizer.json")]);
    return new Assistant(...parts);
  }

  /** @param {import("./rushlight.js").Program} program @param {Settings} settings @param {object} tokenizer */
  constructor(program, settings, tokenizer) {
    this.settings = settings;
    this.#decoder = new Decoder(program, settings.decoder);
    this.#template = settings.template === null ? null : new Template(settings.template);
    this.#tokenizer = new Tokenizer(tokenizer, { clean_up_tokenization_spaces: false });
  }

  /** A model with no chat template continues the last message. @param {Message[]} messages */
  encode(messages) {
    if (!this.#template) return this.#tokenizer.encode(messages[messages.length - 1].content).ids;
    const variables = { messages, add_generation_prompt: true, tools: null, documents: null };
    const text = this.#template.render({ ...variables, ...this.settings.special_tokens });
    // The template writes the BOS token itself, if the model has one.
    return this.#tokenizer.encode(text, { add_special_tokens: false }).ids;
  }

  /**
   * The reply so far, after each token.
   * @param {Message[]} messages @param {AbortSignal} [signal] @returns {AsyncGenerator<Reply>}
   */
  async *reply(messages, signal) {
    const { context, max_tokens, sampling, stop_ids, stop_strings } = this.settings;
    const prompt = this.encode(messages);
    if (!prompt.length) throw new Error("the message is empty");
    if (prompt.length > context) {
      throw new Error(
        `the conversation has ${prompt.length} tokens, and the model holds ${context}; ` +
          "shorten the message, or start a new chat",
      );
    }
    // The last token needs no place in the cache.
    const count = Math.min(context - prompt.length + 1, max_tokens ?? Infinity);
    /** @type {number[]} */
    const tokens = [];
    const stream = new TextStream(this.#tokenizer, this.#template ? [] : prompt, stop_strings);
    let text = "";
    for await (const token of this.#decoder.generate(prompt, count, sampling, signal)) {
      const ended = stop_ids.includes(token);
      if (!ended) {
        tokens.push(token);
        text += stream.push(token);
      }
      if (ended || tokens.length === count) text += stream.finish();
      const finishReason = ended || stream.stopped ? "stop" : tokens.length === count ? "length" : null;
      yield { text, tokens, finishReason };
      if (finishReason) return;
    }
  }
}

/** @template T @typedef {T | Promise<T>} Awaitable */

/** @param {string} name */
async function fetchJson(name) {
  try {
    return await (await fetch(new URL(name, import.meta.url), { cache: "no-cache" })).json();
  } catch (cause) {
    throw new Error(`cannot read ${name}; reload the page, or upload the bundle's whole folder`, { cause });
  }
}

// From a recording to its words, as `rushlight.Transcriber` finds them. It touches no page.

import { Tokenizer } from "./huggingface/tokenizers.js";
import { fetchJson } from "./page.js";
import { load } from "./rushlight.js";
import { findPause, splitWindow } from "./windows.js";

/** @typedef {import("./rushlight.js").Program} Program */

/**
 * `transcribe.json`, which `tasks/bundle.py` writes.
 * @typedef {object} Settings
 * @property {string} name
 * @property {number} sample_rate
 * @property {number} tick The samples from one timestamp to the next.
 * @property {number} window The samples that the encoder takes at once.
 * @property {number} context
 * @property {Record<"start" | "end" | "untimed" | "first_timestamp", number> & Record<"languages" | "tasks", Record<string, number>>} tokens
 * @property {Record<"language" | "first_timed" | "timed", number>} rules
 * @property {number} silence
 * @property {number} no_speech_prob
 * @property {number} low_logprob
 */

/** @typedef {{ start: number, end: number, text: string, tokens: number[] }} Segment */
/** @typedef {{ text: string, language: string | null, duration: number, segments: Segment[] }} Transcript */

/**
 * @typedef {object} Options
 * @property {string | null} [language] A code such as "en". By default it is detected.
 * @property {"transcribe" | "translate"} [task]
 * @property {(segments: Segment[], share: number) => void} [onProgress] After each window, with what it added.
 * @property {AbortSignal} [signal]
 */

// The outputs of `decode`, which `tasks/speech_model.py` describes.
const [HISTORY, LOGPROB, NO_SPEECH] = [0, 1, 2];
// Reading a token back takes a browser longer than computing it.
const STEPS_IN_FLIGHT = 4;

export class Transcriber {
  #program;
  #tokenizer;
  /** The state on the GPU belongs to one recording, so calls take turns. @type {Promise<unknown>} */
  #turn = Promise.resolve();

  /** @param {Program | Promise<Program>} [program] By default, the bundle that holds this file. */
  static async load(program = load(new URL(".", import.meta.url))) {
    const parts = await Promise.all([program, fetchJson("transcribe.json"), fetchJson("tokenizer.json")]);
    return new Transcriber(...parts);
  }

  /** @param {Program} program @param {Settings} settings @param {object} tokenizer */
  constructor(program, settings, tokenizer) {
    this.settings = settings;
    const codes = Object.keys(settings.tokens.languages);
    this.languages = codes.length ? codes : ["en"];
    this.#program = program;
    this.#tokenizer = new Tokenizer(tokenizer, { clean_up_tokenization_spaces: false });
  }

  /**
   * @param {Blob | Float32Array} audio A file that the browser can play, or mono samples at 16 kHz.
   * @param {Options} [options] @returns {Promise<Transcript>}
   */
  transcribe(audio, options = {}) {
    const result = this.#turn.then(() => this.#transcribe(audio, options));
    this.#turn = result.catch(() => {});
    return result;
  }

  /** Returns the GPU memory. */
  close() {
    this.#program.close();
  }

  /** @param {Blob | Float32Array} audio @param {Options} options */
  async #transcribe(audio, { language = null, task = "transcribe", onProgress, signal }) {
    const { sample_rate, tick, window, silence, tokens } = this.settings;
    if (language !== null && !this.languages.includes(language)) {
      throw new Error(`language must be one of ${this.languages.join(" ")}, not "${language}"`);
    }
    if (task !== "transcribe" && !Object.hasOwn(tokens.tasks, task)) {
      throw new Error(`this model cannot ${task}`);
    }
    const all = audio instanceof Float32Array ? audio : await decodeAudio(audio, sample_rate);
    /** @type {Segment[]} */
    const segments = [];
    for (let position = 0; position < all.length; ) {
      signal?.throwIfAborted();
      const isLast = position + window >= all.length;
      const pause = isLast ? null : findPause(all.subarray(position, position + window), tick);
      const samples = all.subarray(position, position + (pause === null ? window : pause * tick));
      const heard = samples.every((x) => Math.abs(x) < silence)
        ? null
        : await this.#hear(samples, language, task, signal);
      language = heard?.language ?? language;
      const length = Math.ceil(samples.length / tick);
      const ending = isLast ? "last" : pause === null ? "speech" : "pause";
      const [pieces, ticks] = splitWindow(heard?.tokens ?? [], tokens.first_timestamp, length, ending);
      /** @param {number} time */
      const sampleAt = (time) => position + Math.min(time * tick, samples.length);
      const added = pieces
        .map(([start, end, ids]) => ({
          start: sampleAt(start) / sample_rate,
          end: sampleAt(end) / sample_rate,
          text: this.#text(ids),
          tokens: ids,
        }))
        .filter(({ text }) => text);
      segments.push(...added);
      position = sampleAt(ticks);
      onProgress?.(added, position / all.length);
    }
    const text = this.#text(segments.flatMap((segment) => segment.tokens));
    return { text, language, duration: all.length / sample_rate, segments };
  }

  /**
   * One window's tokens and language, or null if it holds no speech.
   * @param {Float32Array} samples @param {string | null} given @param {string} task @param {AbortSignal} [signal]
   */
  async #hear(samples, given, task, signal) {
    const { window, tokens, rules, no_speech_prob, low_logprob } = this.settings;
    const data = new Float32Array(window);
    data.set(samples);
    await this.#program.loadMethod("listen").execute([{ data, shape: [window] }]);
    await this.#program.loadMethod("encode").execute([]);
    const [first, , noSpeech] = await this.#step(tokens.start, rules.language, 0, [HISTORY, NO_SPEECH]);
    const language = given ?? this.languages.find((code) => tokens.languages[code] === first) ?? "en";
    const prompt = [
      tokens.start,
      ...(task in tokens.tasks ? [tokens.languages[language], tokens.tasks[task]] : []),
    ];
    const { chosen, logprob } = await this.#decode(prompt, signal);
    return noSpeech > no_speech_prob && logprob < low_logprob ? null : { tokens: chosen, language };
  }

  /** The tokens that follow a prompt, and their mean log-probability. @param {number[]} prompt @param {AbortSignal} [signal] */
  async #decode(prompt, signal) {
    const { context, rules, tokens } = this.settings;
    const ahead = this.#program.profile === "software" ? 1 : STEPS_IN_FLIGHT;
    const running = [];
    const chosen = [];
    let [submitted, total] = [0, 0];
    for (let position = 0; position < context - 1; position++) {
      signal?.throwIfAborted();
      for (; submitted < Math.min(position + ahead, context - 1); submitted++) {
        const rule = submitted < prompt.length ? rules.first_timed : rules.timed;
        const outputs = submitted < prompt.length - 1 ? [] : [HISTORY, LOGPROB];
        const step = this.#step(prompt[submitted], rule, submitted, outputs);
        step.catch(() => {}); // Those that run past the end are never awaited.
        running.push(step);
      }
      const [token, logprob] = await running[position];
      if (position < prompt.length - 1) continue;
      if (!Number.isFinite(logprob)) throw new Error("the model gave a NaN; bundle it with --weights f32");
      total += logprob;
      if (token === tokens.end) break;
      chosen.push(token);
    }
    return { chosen, logprob: total / (chosen.length + 1) };
  }

  /**
   * The first number of each output. Without a `token`, it takes the one that the last step chose.
   * @param {number | undefined} token @param {number} rule @param {number} position @param {number[]} outputs
   */
  async #step(token, rule, position, outputs) {
    const results = await this.#program.loadMethod("decode").execute(
      [
        { data: token === undefined ? "fed" : [token, 0, 0], shape: [3] },
        { data: [rule], shape: [1] },
        { data: [position], shape: [1] },
      ],
      { outputs, feed: outputs.includes(HISTORY) ? [[HISTORY, 0]] : [] },
    );
    return results.map((result) =>
      Number(/** @type {import("./rushlight.js").Tensor | null} */ (result)?.data[0]),
    );
  }

  /** @param {number[]} ids */
  #text(ids) {
    return ids.length ? this.#tokenizer.decode(ids, { skip_special_tokens: true }).trim() : "";
  }
}

/** The mean of the channels. @param {Blob} file @param {number} sampleRate */
async function decodeAudio(file, sampleRate) {
  if (!(file instanceof Blob)) throw new Error("audio must be a Blob, a File or a Float32Array");
  const context = new OfflineAudioContext({ length: 1, sampleRate });
  const sound = await context.decodeAudioData(await file.arrayBuffer()).catch((cause) => {
    const problem = file.size
      ? "is not sound that this browser can read; convert it to WAV or MP3"
      : "is empty";
    throw new Error(`the file ${problem}`, { cause });
  });
  const mono = new Float32Array(sound.length);
  for (let channel = 0; channel < sound.numberOfChannels; channel++) {
    const samples = sound.getChannelData(channel);
    for (let i = 0; i < mono.length; i++) mono[i] += samples[i] / sound.numberOfChannels;
  }
  return mono;
}

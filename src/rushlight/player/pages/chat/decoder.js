// From tokens to tokens: chunked prefill, decode steps submitted ahead of the page, and reuse of the KV cache.
// `llm/decoder.py` describes the method that this calls.

/** @import { Input, Program, Tensor } from "./rushlight.js" */

/**
 * @typedef {object} Sampling
 * @property {boolean} is_greedy
 * @property {number} repetition_penalty
 * @property {number} temperature
 * @property {number} top_k
 * @property {number} top_p
 * @property {number} min_p
 */

const IN = { tokens: 0, settings: 2, seen: 3 };
// Each is followed by the tokens seen so far, with it among them.
const OUT = { greedy: 1, sampled: 3 };
// A browser takes longer to hand back a token than a GPU takes to choose one.
const STEPS_IN_FLIGHT = 4;

export class Decoder {
  #method;
  #depth;
  /** The tokens that are known to be in the cache. Steps run ahead are not counted. @type {number[]} */
  #cached = [];

  /** @param {Program} program */
  constructor(program) {
    this.#method = program.loadMethod("forward");
    // A CPU would spend the page's own cores on steps that may never be wanted.
    this.#depth = program.profile === "software" ? 1 : STEPS_IN_FLIGHT;
  }

  /**
   * The next `count` tokens. Finish or abandon one generation before starting another.
   * @param {number[]} prompt @param {number} count @param {Sampling} sampling @param {AbortSignal} [signal]
   */
  async *generate(prompt, count, sampling, signal) {
    const start = await this.#prefill(prompt, signal);
    const steps = this.#steps(prompt, start, count, sampling);
    const inFlight = [];
    let given = prompt.slice(start);
    while (!signal?.aborted) {
      while (inFlight.length < this.#depth) inFlight.push(steps.next().value);
      const token = await inFlight.shift();
      if (token === undefined || signal?.aborted) return;
      if (token < 0) {
        this.#cached = [];
        throw new Error("the model's scores are not numbers; bundle it with f32 weights and an f32 cache");
      }
      this.#cached = this.#cached.concat(given);
      given = [token];
      yield token;
    }
  }

  /** Caches all of the prompt but its last chunk, and gives where that starts. @param {number[]} prompt @param {AbortSignal} [signal] */
  async #prefill(prompt, signal) {
    const chunk = this.#method.inputs[IN.tokens].largest[1];
    let start = 0;
    while (start < prompt.length - 1 && prompt[start] === this.#cached[start]) start++;
    this.#cached.length = start;
    for (; prompt.length - start > chunk && !signal?.aborted; start += chunk) {
      const tokens = prompt.slice(start, start + chunk);
      const inputs = [row(tokens), position(start), this.#unchanged(IN.settings), this.#unchanged(IN.seen)];
      await this.#method.execute(inputs, { outputs: [] });
      this.#cached = this.#cached.concat(tokens);
    }
    return start;
  }

  /**
   * Submits one step each time it is advanced. Each takes its token from the one before, on the GPU.
   * @param {number[]} prompt @param {number} start @param {number} count @param {Sampling} sampling
   */
  *#steps(prompt, start, count, sampling) {
    const choice = sampling.is_greedy ? OUT.greedy : OUT.sampled;
    /** @type {[number, number][]} */
    const feed = [[choice, IN.tokens]];
    const seen = this.#unchanged(IN.seen);
    if (sampling.repetition_penalty !== 1) {
      feed.push([choice + 1, IN.seen]);
      const marks = new Uint8Array(seen.shape[0]);
      for (const token of prompt) marks[token] = 1;
      seen.data = marks;
    }
    for (let step = 0; step < count; step++) {
      /** @type {Input[]} */
      const inputs = step
        ? [
            { data: "fed", shape: [1, 1] },
            position(prompt.length + step - 1),
            settings(sampling),
            this.#unchanged(IN.seen),
          ]
        : [row(prompt.slice(start)), position(start), settings(sampling), seen];
      const token = this.#method
        .execute(inputs, { outputs: [choice], feed })
        .then((outputs) => Number(/** @type {Tensor} */ (outputs[choice]).data[0]));
      token.catch(() => {}); // Nobody may want this step's result, so nor its faults.
      yield token;
    }
  }

  /** @param {number} input @returns {Input} */
  #unchanged(input) {
    return { data: "fed", shape: this.#method.inputs[input].largest };
  }
}

/** @param {number[]} tokens */
function row(tokens) {
  return { data: tokens, shape: [1, tokens.length] };
}

/** @param {number} start */
function position(start) {
  return { data: [start], shape: [1] };
}

/** @param {Sampling} sampling */
function settings({ repetition_penalty, temperature, top_k, top_p, min_p }) {
  const bits = () => Math.floor(Math.random() * 2 ** 24);
  return { data: [repetition_penalty, temperature, top_k, top_p, min_p, bits(), bits()], shape: [7] };
}

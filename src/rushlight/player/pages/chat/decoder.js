// From tokens to tokens: chunked prefill, decode steps submitted ahead of the page, and reuse of the KV cache.
// It runs one sequence, so each token's slot is its position. `core/batch.py` describes the tensors of a step.

/** @import { Input, Program, Tensor } from "./rushlight.js" */

/**
 * What `chat.json` says of the decoder.
 * @typedef {object} Contract
 * @property {string} method
 * @property {string[]} inputs
 * @property {string[]} outputs
 * @property {Record<string, string[]>} columns The fields of each input whose rows are records.
 * @property {number | null} rewind How far the rings of window layers can go back, if there are any.
 * @property {number[]} suppressed The tokens that may never be sampled.
 * @property {number} snapshots How many recurrent states there is room for.
 */

/** @typedef {Record<string, number>} Sampling A row of `settings`, by its fields. */

// A browser takes longer to hand back a token than a GPU takes to choose one.
const STEPS_IN_FLIGHT = 4;
// Chat templates often reword the last few tokens of a prompt when they add the next turn.
const CHECKPOINT_MARGIN = 8;
// As a token, this stands for the one that the last step sampled.
const PREVIOUS = -1;
// The bias that rules a token out.
const SUPPRESSED = -1e30;

export class Decoder {
  #contract;
  #method;
  #depth;
  #hasPages = false;
  /** The tokens that are known to be in the cache. Steps run ahead are not counted. @type {number[]} */
  #cached = [];
  /** No ring has been written beyond this position. */
  #written = 0;
  /** The position that each recurrent state was left at. 0 is none. */
  #snapshots;
  /** The position whose snapshot is kept while the generation goes on. */
  #checkpoint = 0;

  /** @param {Program} program @param {Contract} contract */
  constructor(program, contract) {
    this.#contract = contract;
    this.#method = program.loadMethod(contract.method);
    this.#snapshots = Array.from({ length: contract.snapshots }, () => 0);
    // A CPU would spend the page's own cores on steps that may never be wanted.
    this.#depth = program.profile === "software" ? 1 : STEPS_IN_FLIGHT;
    if (contract.snapshots) this.#depth = Math.min(this.#depth, contract.snapshots - 1);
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
      this.#cached.push(...given);
      given = [token];
      yield token;
    }
  }

  /** Caches all of the prompt but its last chunk, and gives where that starts. @param {number[]} prompt @param {AbortSignal} [signal] */
  async #prefill(prompt, signal) {
    const chunk = this.#largest("tokens").at(-1) ?? 1;
    let start = this.#rewind(prompt);
    while (!signal?.aborted) {
      const stop = Math.min(start + chunk, start < this.#checkpoint ? this.#checkpoint : prompt.length);
      if (stop === prompt.length) break;
      const tokens = prompt.slice(start, stop);
      await this.#method.execute(this.#inputs(tokens, start, {}, {}), { outputs: [] });
      this.#cached.push(...tokens);
      start = stop;
    }
    return start;
  }

  /** Goes back to the latest position of the prompt at which every kind of state is known. @param {number[]} prompt */
  #rewind(prompt) {
    const { rewind, snapshots } = this.#contract;
    let shared = 0;
    while (shared < prompt.length - 1 && prompt[shared] === this.#cached[shared]) shared++;
    let start = snapshots ? Math.max(0, ...this.#snapshots.filter((at) => at <= shared)) : shared;
    if (rewind !== null && this.#written - start > rewind) start = 0;
    if (!start) this.#written = 0;
    this.#cached.length = start;
    this.#snapshots = this.#snapshots.map((at) => (at <= start ? at : 0));
    this.#checkpoint = snapshots ? Math.max(start, prompt.length - CHECKPOINT_MARGIN) : 0;
    return start;
  }

  /**
   * Submits one step each time it is advanced. Each takes its token from the one before, on the GPU.
   * @param {number[]} prompt @param {number} start @param {number} count @param {Sampling} sampling
   */
  *#steps(prompt, start, count, sampling) {
    const { inputs, outputs } = this.#contract;
    const sampled = outputs.indexOf("tokens");
    /** @type {[number, number][]} */
    const feed = [[sampled, inputs.indexOf("previous")]];
    /** @type {Record<string, Input>} */
    const first = {};
    if (this.#contract.suppressed.length) {
      const shape = this.#largest("bias");
      const data = new Float32Array(shape[1]);
      for (const token of this.#contract.suppressed) data[token] = SUPPRESSED;
      first.bias = { data, shape };
    }
    if (sampling.repetition_penalty !== 1) {
      feed.push([outputs.indexOf("history"), inputs.indexOf("history")]);
      const shape = this.#largest("history");
      const data = new Uint8Array(shape[1]);
      for (const token of prompt) data[token] = 1;
      first.history = { data, shape };
    }
    const seed = () => Math.floor(Math.random() * 2 ** 24);
    const settings = { ...sampling, first_seed: seed(), second_seed: seed() };
    for (let step = 0; step < count; step++) {
      const given = step
        ? this.#inputs([PREVIOUS], prompt.length + step - 1, settings, {})
        : this.#inputs(prompt.slice(start), start, settings, first);
      const token = this.#method
        .execute(given, { outputs: [sampled], feed })
        .then((results) => Number(/** @type {Tensor} */ (results[sampled]).data[0]));
      token.catch(() => {}); // Nobody may want this step's result, so nor its faults.
      yield token;
    }
  }

  /**
   * A step's inputs, in the method's order. Those that nothing gives stay as they are on the GPU.
   * @param {number[]} tokens @param {number} start @param {Sampling} sampling @param {Record<string, Input>} others
   * @returns {Input[]}
   */
  #inputs(tokens, start, sampling, others) {
    const { length } = tokens;
    const stop = start + length;
    const places = tokens.map((_, i) => ({ position: start + i, slot: start + i }));
    const segment = { length, position: start, ...this.#advance(start, stop) };
    /** @type {Record<string, Input>} */
    const given = {
      tokens: { data: tokens, shape: [...this.#largest("tokens").slice(0, -1), length] },
      position: { data: [start], shape: [1] },
      places: this.#records("places", places),
      segments: this.#records("segments", [segment]),
      rows: { data: [length - 1], shape: [1] },
      longest: { data: [stop], shape: [1] },
      settings: this.#records("settings", [{ ...sampling, position: stop }]),
      draws: { data: [sampling.noise ?? 0], shape: [1] },
      ...others,
    };
    if (!this.#hasPages && this.#contract.inputs.includes("pages")) {
      const shape = this.#largest("pages");
      given.pages = { data: Array.from({ length: shape[1] }, (_, slot) => slot), shape };
      this.#hasPages = true;
    }
    return this.#contract.inputs.map((name) => given[name] ?? { data: "fed", shape: this.#largest(name) });
  }

  /** Notes a step's work, and gives the snapshots that it reads and writes. @param {number} start @param {number} stop */
  #advance(start, stop) {
    const snapshots = this.#snapshots;
    this.#written = Math.max(this.#written, stop);
    const state_in = start ? snapshots.indexOf(start) : -1;
    const spare = snapshots.filter((at) => !at || (at !== start && at !== this.#checkpoint));
    const state_out = snapshots.indexOf(Math.min(...spare));
    if (state_out >= 0) snapshots[state_out] = stop;
    return { state_in, state_out };
  }

  /** A field that a record lacks is 0. @param {string} name @param {Record<string, number>[]} records */
  #records(name, records) {
    const fields = this.#contract.columns[name];
    const data = records.flatMap((record) => fields.map((field) => record[field] ?? 0));
    return { data, shape: [records.length, fields.length] };
  }

  /** @param {string} name */
  #largest(name) {
    return this.#method.inputs[this.#contract.inputs.indexOf(name)].largest;
  }
}

// Rushlight's player: runs a bundle through WebGPU. It evaluates integers and records dispatches, and knows
// no op. The interface is described in rushlight.d.ts. SPDX-License-Identifier: Apache-2.0

/** @import * as Api from "./rushlight.js" */
/** @import * as Stored from "./plan.js" */

const FORMAT_VERSION = 2;
const PARALLEL_DOWNLOADS = 3;
// About a second on a slow GPU, well within the two that the strictest watchdog allows.
const FLOPS_PER_SUBMISSION = 1e11;
const LOOP_LIMIT = 100_000;
// Of a loop's submissions. An abort cannot take back what is queued.
const MOST_UNAWAITED = 64;
const POLL_MILLISECONDS = 2;
const IS_FIREFOX = globalThis.navigator?.userAgent.includes("Firefox/");

export class RushlightError extends Error {
  /** @param {Api.RushlightError["kind"]} kind @param {string} message @param {ErrorOptions} [options] */
  constructor(kind, message, options) {
    super(message, options);
    this.name = "RushlightError";
    this.kind = kind;
  }
}

/** @type {typeof Api.load} */
export async function load(folder, options = {}) {
  const finished = new AbortController();
  const signal = AbortSignal.any([finished.signal, ...(options.signal ? [options.signal] : [])]);
  /** @type {Gpu | undefined} */
  let gpu;
  try {
    const adapter = await requestAdapter();
    const files = await Files.open(folder, options.cache ?? true, signal);
    const { profile, file } = choosePlan(files.manifest, adapter, options.profile);
    const plan = await files.plan(file);
    checkMemory(plan, options.memoryLimit ?? Infinity);
    gpu = await Gpu.open(adapter, profile);
    const program = await unlessAborted(signal, loadPlan(gpu, plan, files, options.onProgress));
    await files.forgetOthers().catch(() => undefined);
    return program;
  } catch (error) {
    gpu?.close();
    throw signal.aborted ? signal.reason : error;
  } finally {
    finished.abort();
  }
}

// The device

async function requestAdapter() {
  if (!navigator.gpu) {
    const reason = isSecureContext
      ? "this browser has no WebGPU; update it, or try a recent Chrome, Edge, Safari or Firefox"
      : "WebGPU needs a secure page; serve this folder over https, or from localhost";
    throw new RushlightError("unsupported", reason);
  }
  const request = () => navigator.gpu.requestAdapter({ powerPreference: "high-performance" });
  // Chromium on Linux refuses the first request that it gets after it starts.
  const adapter = (await request()) ?? (await request());
  if (adapter) return adapter;
  throw new RushlightError(
    "unsupported",
    "WebGPU found no GPU; turn on the browser's graphics acceleration, or update the GPU's driver",
  );
}

/** @param {Stored.Profile} profile */
function requirements(profile) {
  /** @type {GPUFeatureName[]} */
  const requiredFeatures = [];
  if (profile.f16) requiredFeatures.push("shader-f16");
  if (profile.subgroups) requiredFeatures.push("subgroups");
  const requiredLimits = {
    maxStorageBuffersPerShaderStage: profile.storage_buffers,
    maxStorageBufferBindingSize: profile.binding_bytes,
    maxComputeWorkgroupStorageSize: profile.workgroup_bytes,
    maxComputeInvocationsPerWorkgroup: profile.invocations,
    maxComputeWorkgroupsPerDimension: profile.grid,
  };
  return { requiredFeatures, requiredLimits };
}

/** Apple's GPUs only imitate them, more slowly than they multiply floats. @param {GPUAdapter} adapter */
function hasQuickIntegerDots(adapter) {
  const hasThem = navigator.gpu.wgslLanguageFeatures?.has("packed_4x8_integer_dot_product");
  return hasThem && adapter.info?.vendor !== "apple" && !/Mac|iPhone|iPad/.test(navigator.userAgent);
}

/** @param {Stored.Manifest} manifest @param {GPUAdapter} adapter @param {string} [name] */
function choosePlan(manifest, adapter, name) {
  const chosen = manifest.plans.find(({ profile }) => {
    const { requiredFeatures, requiredLimits } = requirements(profile);
    return (
      (name ? profile.name === name : !profile.software || adapter.info?.isFallbackAdapter) &&
      (!profile.integer_dots || hasQuickIntegerDots(adapter)) &&
      requiredFeatures.every((feature) => adapter.features.has(feature)) &&
      Object.entries(requiredLimits).every(([limit, value]) => Reflect.get(adapter.limits, limit) >= value)
    );
  });
  if (chosen) return chosen;
  const names = manifest.plans.map(({ profile }) => profile.name).join(", ");
  const wanted = name ? `a plan named "${name}"` : "any plan";
  throw new RushlightError("unsupported", `this GPU cannot run ${wanted} of the bundle, which has ${names}`);
}

/** @param {Stored.Plan} plan @param {number} limit */
function checkMemory(plan, limit) {
  const needed = sum(plan.buffers.map(({ size }) => size));
  if (needed <= limit) return;
  throw new RushlightError(
    "memory",
    `too little GPU memory: the model needs ${mebibytes(needed)} and may use ${mebibytes(limit)}; ` +
      "use a smaller model, bound or context",
  );
}

/** After an error WebGPU throws nothing, and carries on with wrong results. This class rejects instead. */
class Gpu {
  /** Why the device can no longer be used. @type {RushlightError | undefined} */
  #end;
  /** @type {Map<string, GPUBindGroupLayout>} */
  #layouts = new Map();
  #waiting = 0;
  #poller = 0;

  /** @param {GPUAdapter} adapter @param {Stored.Profile} profile */
  static async open(adapter, profile) {
    try {
      return new Gpu(await adapter.requestDevice(requirements(profile)));
    } catch (cause) {
      throw deviceError(cause);
    }
  }

  /** @param {GPUDevice} device */
  constructor(device) {
    this.device = device;
    device.lost.then(({ message }) => {
      this.#end ??= new RushlightError("device", `the GPU was lost (${message.trim()}); reload the page`);
    });
  }

  checkOpen() {
    if (this.#end) throw this.#end;
  }

  close() {
    this.#end ??= new RushlightError("device", "the program is closed; load it again");
    this.device.destroy();
  }

  /**
   * Starts `work` at once, and gives its result only if the device found no fault with what it did.
   * @template T @param {() => Promise<T>} work
   */
  async checked(work) {
    this.checkOpen();
    const { device } = this;
    device.pushErrorScope("validation");
    device.pushErrorScope("internal");
    device.pushErrorScope("out-of-memory");
    const working = work();
    const scopes = [device.popErrorScope(), device.popErrorScope(), device.popErrorScope()];
    const [outcome, ...reports] = await Promise.allSettled([working, ...scopes]);
    const [memory, ...others] = reports.map((report) =>
      report.status === "fulfilled" ? report.value : null,
    );
    // `device.lost` can resolve just after the failure that the loss caused.
    if (outcome.status === "rejected") await new Promise((resolve) => setTimeout(resolve));
    this.checkOpen();
    if (memory) {
      throw new RushlightError("memory", "too little GPU memory; close other tabs, or use a smaller model");
    }
    const report = others.find(Boolean);
    if (report) throw deviceError(report);
    if (outcome.status === "rejected") throw deviceError(outcome.reason);
    return outcome.value;
  }

  /**
   * Waits for a readback, or for the queue. Firefox notices that the GPU has finished only at the next
   * submission, or else on a 100 ms timer, so this makes empty submissions meanwhile.
   * @template T @param {Promise<T>} work
   */
  async wait(work) {
    if (this.#waiting++ === 0 && IS_FIREFOX) {
      this.#poller = setInterval(() => this.device.queue.submit([]), POLL_MILLISECONDS);
    }
    try {
      return await work;
    } finally {
      if (--this.#waiting === 0) clearInterval(this.#poller);
    }
  }

  /** @param {Stored.Shader} shader */
  layout({ writes }) {
    let layout = this.#layouts.get(String(writes));
    if (!layout) {
      /** @type {GPUBufferBindingType[]} */
      const types = ["uniform", ...writes.map((written) => (written ? "storage" : "read-only-storage"))];
      const visibility = GPUShaderStage.COMPUTE;
      const entries = types.map((type, binding) => ({ binding, visibility, buffer: { type } }));
      layout = this.device.createBindGroupLayout({ entries });
      this.#layouts.set(String(writes), layout);
    }
    return layout;
  }

  /** @param {Stored.Shader} shader */
  compile(shader) {
    const { device } = this;
    return this.checked(async () =>
      device.createComputePipelineAsync({
        label: shader.kernel,
        layout: device.createPipelineLayout({ bindGroupLayouts: [this.layout(shader)] }),
        compute: {
          module: device.createShaderModule({ label: shader.kernel, code: shader.source }),
          entryPoint: "main",
          constants: { THREADS: shader.threads },
        },
      }),
    );
  }
}

/** @param {unknown} cause */
function deviceError(cause) {
  return new RushlightError("device", `the GPU failed: ${Object(cause).message}`, { cause });
}

// Loading

/** A bundle's files, checked against their digests and kept for the next visit. */
class Files {
  /** @param {string | URL} folder @param {boolean} cached @param {AbortSignal} signal */
  static async open(folder, cached, signal) {
    const base = new URL(folder, globalThis.document?.baseURI ?? location.href);
    base.pathname = base.pathname.replace(/\/?$/, "/");
    const url = new URL("rushlight.json", base);
    const manifest = parseManifest(await download(url, signal), url);
    // A private window or a full disk may refuse the cache, which costs only a download.
    const name = `rushlight ${new URL(".", base)}`;
    const cache = cached ? await globalThis.caches?.open(name).catch(() => undefined) : undefined;
    return new Files(base, manifest, cache, signal);
  }

  /** @param {URL} base @param {Stored.Manifest} manifest @param {Cache | undefined} cache @param {AbortSignal} signal */
  constructor(base, manifest, cache, signal) {
    this.base = base;
    this.manifest = manifest;
    this.cache = cache;
    this.signal = signal;
  }

  /** @param {Stored.Blob} blob @returns {Promise<Stored.Plan>} */
  async plan(blob) {
    const bytes = await this.#read(`plans/${blob.sha256}.json`, blob);
    return JSON.parse(new TextDecoder().decode(bytes));
  }

  /** @param {Stored.Blob} blob @param {(count: number) => void} onBytes */
  chunk(blob, onBytes) {
    return this.#read(`weights/${blob.sha256}.bin`, blob, onBytes);
  }

  /** Frees what was cached for an earlier bundle at the same address. */
  async forgetOthers() {
    const blobs = [...this.manifest.chunks, ...this.manifest.plans.map(({ file }) => file)];
    for (const request of (await this.cache?.keys()) ?? []) {
      if (!blobs.some(({ sha256 }) => request.url.includes(sha256))) await this.cache?.delete(request);
    }
  }

  /** @param {string} path @param {Stored.Blob} blob @param {(count: number) => void} [onBytes] */
  async #read(path, blob, onBytes) {
    this.signal.throwIfAborted();
    const url = new URL(path, this.base);
    const kept = await this.cache
      ?.match(url)
      .then((response) => response?.arrayBuffer())
      .catch(() => undefined);
    if (kept && (await digest(kept)) === blob.sha256) {
      onBytes?.(blob.size);
      return kept;
    }
    const bytes = await download(url, this.signal, onBytes);
    if ((await digest(bytes)) !== blob.sha256) {
      throw new RushlightError("format", `${path} is damaged; reload the page, or upload the bundle again`);
    }
    await this.cache?.put(url, new Response(bytes)).catch(() => undefined);
    return bytes;
  }
}

/** @param {URL} url @param {AbortSignal} signal @param {(count: number) => void} [onBytes] */
async function download(url, signal, onBytes) {
  /** @param {unknown} cause @returns {never} */
  const fail = (cause) => {
    throw new RushlightError("network", `cannot fetch ${url}; check the connection and reload`, { cause });
  };
  // The HTTP cache would keep a second copy of the weights, a damaged chunk, or an outdated manifest.
  const response = await fetch(url, { signal, cache: "no-store" }).catch(fail);
  if (!response.ok || !response.body) {
    const reason = `${url} is missing (HTTP ${response.status}); upload the bundle's whole folder`;
    throw new RushlightError("network", reason);
  }
  const reader = response.body.getReader();
  const parts = [];
  for (;;) {
    const { value } = await reader.read().catch(fail);
    if (!value) break;
    parts.push(value);
    onBytes?.(value.length);
  }
  const bytes = new Uint8Array(sum(parts.map(({ length }) => length)));
  let position = 0;
  for (const part of parts) {
    bytes.set(part, position);
    position += part.length;
  }
  return bytes.buffer;
}

/** @param {ArrayBuffer} bytes */
async function digest(bytes) {
  const hash = new Uint8Array(await crypto.subtle.digest("SHA-256", bytes));
  return Array.from(hash, (byte) => byte.toString(16).padStart(2, "0")).join("");
}

/** @param {ArrayBuffer} bytes @param {URL} url @returns {Stored.Manifest} */
function parseManifest(bytes, url) {
  let manifest;
  try {
    manifest = JSON.parse(new TextDecoder().decode(bytes));
  } catch {
    // Reported below. Some hosts answer for a missing file with a page.
  }
  if (manifest?.format === "rushlight-bundle" && manifest.version > FORMAT_VERSION) {
    throw new RushlightError(
      "format",
      `the bundle has format version ${manifest.version}, and this player reads up to ${FORMAT_VERSION}; ` +
        "use the rushlight.js that came with the bundle",
    );
  }
  const isWhole =
    manifest?.format === "rushlight-bundle" &&
    manifest.plans?.every?.((/** @type {any} */ plan) => plan?.profile && plan.file) &&
    manifest.chunks?.every?.(Boolean);
  if (!isWhole) {
    throw new RushlightError("format", `${url} is not a bundle's manifest; upload the bundle again`);
  }
  return manifest;
}

/** For each chunk that the plan needs, where its bytes go. @param {Stored.Plan} plan @param {Stored.Manifest} manifest */
function placements(plan, manifest) {
  /** @type {Map<Stored.Blob, { buffer: number, position: number, offset: number, size: number }[]>} */
  const byChunk = new Map();
  plan.buffers.forEach(({ key }, buffer) => {
    let position = 0;
    for (const { chunk, offset, size } of key === null ? [] : (manifest.weights?.[key] ?? misplaced())) {
      const blob = manifest.chunks[chunk];
      if (!(offset + size <= blob?.size)) misplaced();
      if (!byChunk.has(blob)) byChunk.set(blob, []);
      byChunk.get(blob)?.push({ buffer, position, offset, size });
      position += size;
    }
  });
  return byChunk;
}

/** @returns {never} */
function misplaced() {
  throw new RushlightError("format", "the manifest lacks a weight of the plan; upload the bundle again");
}

/** @param {Gpu} gpu @param {Stored.Plan} plan @param {Files} files @param {Api.LoadOptions["onProgress"]} onProgress */
async function loadPlan(gpu, plan, files, onProgress) {
  const chunks = placements(plan, files.manifest);
  const totalBytes = sum([...chunks.keys()].map(({ size }) => size));
  const progress = { bytes: 0, totalBytes, pipelines: 0, totalPipelines: plan.shaders.length };
  /** @param {"bytes" | "pipelines"} counter @param {number} count */
  const advance = (counter, count) => {
    progress[counter] += count;
    if (!files.signal.aborted) onProgress?.({ ...progress });
  };
  advance("bytes", 0);

  const memory = await gpu.checked(async () => new Memory(gpu.device, plan));
  const compiling = plan.shaders.map(async (shader) => {
    const pipeline = await gpu.compile(shader);
    advance("pipelines", 1);
    return pipeline;
  });
  const remaining = chunks.entries();
  const uploading = Array.from({ length: PARALLEL_DOWNLOADS }, async () => {
    for (const [blob, pieces] of remaining) {
      const bytes = await files.chunk(blob, (count) => advance("bytes", count));
      await gpu.checked(async () => {
        for (const { buffer, position, offset, size } of pieces) {
          memory.initialise(buffer, position, new Uint8Array(bytes, offset, size));
        }
        await gpu.wait(gpu.device.queue.onSubmittedWorkDone()); // So that the host never holds the whole model.
      });
    }
  });
  const [pipelines] = await Promise.all([Promise.all(compiling), ...uploading]);
  return gpu.checked(async () => new Program(gpu, plan, memory, pipelines));
}

/** @template T @param {AbortSignal} signal @param {Promise<T>} work @returns {Promise<T>} */
function unlessAborted(signal, work) {
  return new Promise((resolve, reject) => {
    work.then(resolve, reject);
    signal.throwIfAborted();
    signal.addEventListener("abort", () => reject(signal.reason));
  });
}

// Running

/** A plan's buffers. */
class Memory {
  #device;
  #plan;
  /** What the state starts with, where that is not zeros. @type {[GPUBuffer, number, Uint8Array][]} */
  #initial = [];
  /** @type {GPUBuffer[][]} */
  #idleStaging;

  /** @param {GPUDevice} device @param {Stored.Plan} plan */
  constructor(device, plan) {
    const { STORAGE, UNIFORM, COPY_SRC, COPY_DST } = GPUBufferUsage;
    const symbols = Math.max(1, ...Object.values(plan.methods).map((method) => method.symbols.length));
    this.#device = device;
    this.#plan = plan;
    this.#idleStaging = plan.buffers.map(() => []);
    this.symbols = device.createBuffer({ size: roundUp(4 * symbols, 16), usage: UNIFORM | COPY_DST });
    this.buffers = plan.buffers.map(({ size }) =>
      device.createBuffer({ size, usage: STORAGE | COPY_SRC | COPY_DST }),
    );
  }

  /** @param {number} buffer @param {number} position @param {Uint8Array} bytes */
  initialise(buffer, position, bytes) {
    this.#device.queue.writeBuffer(this.buffers[buffer], position, bytes);
    if (this.#plan.buffers[buffer].role === "state") {
      this.#initial.push([this.buffers[buffer], position, bytes.slice()]);
    }
  }

  reset() {
    const encoder = this.#device.createCommandEncoder();
    this.#plan.buffers.forEach(({ role }, buffer) => {
      if (role === "state") encoder.clearBuffer(this.buffers[buffer]);
    });
    this.#device.queue.submit([encoder.finish()]);
    for (const piece of this.#initial) this.#device.queue.writeBuffer(...piece);
  }

  /** @param {bigint} seed */
  seed(seed) {
    const key = this.buffers[this.#plan.random_key ?? -1];
    if (key) this.#device.queue.writeBuffer(key, 0, new BigUint64Array([seed]));
  }

  /**
   * Records a copy of a buffer's first bytes. Once that is submitted, the returned function fetches them.
   * @param {GPUCommandEncoder} encoder @param {number} buffer @param {number} size
   */
  copyOut(encoder, buffer, size) {
    const idle = this.#idleStaging[buffer];
    const usage = GPUBufferUsage.MAP_READ | GPUBufferUsage.COPY_DST;
    const staging = idle.pop() ?? this.#device.createBuffer({ size: this.buffers[buffer].size, usage });
    encoder.copyBufferToBuffer(this.buffers[buffer], 0, staging, 0, size);
    return async () => {
      await staging.mapAsync(GPUMapMode.READ, 0, size);
      const bytes = staging.getMappedRange(0, size).slice(0);
      staging.unmap();
      idle.push(staging);
      return bytes;
    };
  }
}

/** A call with a flow waits for the GPU midway, and no other may touch the buffers meanwhile. */
class Turns {
  /** @type {Promise<unknown>} */
  #latest = Promise.resolve();

  /** @param {Stored.Plan} plan */
  constructor(plan) {
    this.areNeeded = Object.values(plan.methods).some(({ flow }) => flow?.length);
  }

  /** @template T @param {() => Promise<T>} work */
  take(work) {
    if (!this.areNeeded) return work();
    const result = this.#latest.then(work);
    this.#latest = result.catch(() => undefined);
    return result;
  }
}

/** @implements {Api.Program} */
class Program {
  #gpu;
  #memory;
  #turns;
  /** @type {Map<string, Method>} */
  #methods = new Map();

  /** @param {Gpu} gpu @param {Stored.Plan} plan @param {Memory} memory @param {GPUComputePipeline[]} pipelines */
  constructor(gpu, plan, memory, pipelines) {
    this.#gpu = gpu;
    this.#memory = memory;
    this.#turns = new Turns(plan);
    this.profile = plan.profile.name;
    for (const name of Object.keys(plan.methods)) {
      this.#methods.set(name, new Method(gpu, plan, name, memory, pipelines, this.#turns));
    }
  }

  get methodNames() {
    return [...this.#methods.keys()];
  }

  /** @param {string} name */
  loadMethod(name) {
    return this.#methods.get(name) ?? refuse(`there is no method "${name}"; use one of: ${this.methodNames}`);
  }

  /** @type {Api.Program["run"]} */
  async run(inputs, options) {
    return this.loadMethod("forward").execute(inputs, options);
  }

  reset() {
    this.#gpu.checkOpen();
    this.#turns.take(async () => this.#memory.reset());
  }

  /** @param {number | bigint} seed */
  manualSeed(seed) {
    if (!((typeof seed === "bigint" || Number.isInteger(seed)) && seed >= 0 && seed < 2 ** 64)) {
      refuse(`a seed must be an integer from 0 to 2**64 - 1, not ${seed}`);
    }
    this.#gpu.checkOpen();
    this.#turns.take(async () => this.#memory.seed(BigInt(seed)));
  }

  close() {
    this.#gpu.close();
  }
}

/** @implements {Api.Method} */
class Method {
  #gpu;
  #plan;
  #method;
  #memory;
  #pipelines;
  #bindGroups;
  #turns;
  /** @type {Chosen[]} */
  #latest = [];

  /**
   * @param {Gpu} gpu @param {Stored.Plan} plan @param {string} name @param {Memory} memory
   * @param {GPUComputePipeline[]} pipelines @param {Turns} turns
   */
  constructor(gpu, plan, name, memory, pipelines, turns) {
    this.#turns = turns;
    this.#gpu = gpu;
    this.#plan = plan;
    this.#method = plan.methods[name];
    this.#memory = memory;
    this.#pipelines = pipelines;
    this.#bindGroups = this.#method.dispatches.map(({ shader, buffers }) => {
      const bound = [memory.symbols, ...buffers.map((buffer) => memory.buffers[buffer])];
      const entries = bound.map((buffer, binding) => ({ binding, resource: { buffer } }));
      return gpu.device.createBindGroup({ layout: gpu.layout(plan.shaders[shader]), entries });
    });
    this.inputs = this.#method.inputs.map(({ dtype, largest }) => ({ dtype, largest: [...largest] }));
  }

  get lastRun() {
    const { dispatches } = this.#method;
    /** @param {number} position */
    const kernel = (position) => this.#plan.shaders[dispatches[position].shader].kernel;
    return { dispatches: this.#latest.map(({ position, route }) => ({ kernel: kernel(position), route })) };
  }

  /** @type {Api.Method["execute"]} */
  async execute(inputs, { outputs, feed = [], signal, loopLimit = LOOP_LIMIT } = {}) {
    const method = this.#method;
    const { encoded, registers } = checkInputs(method, inputs);
    const read = outputs ?? [...method.outputs.keys()];
    checkOutputs(method, read, feed);
    if (!(loopLimit >= 1)) refuse(`loopLimit must be a count of rounds, not ${loopLimit}`);
    const wanted = new Set([...read, ...feed.map(([output]) => output)]);
    const ports = method.outputs.map((port, output) => (read.includes(output) ? port : { value: null }));
    // The caller may change its arrays while this call waits for its turn.
    const given = this.#turns.areNeeded ? encoded.map((data) => data?.slice() ?? null) : encoded;

    return this.#turns.take(async () => {
      signal?.throwIfAborted();
      if (!method.flow?.length) {
        this.#latest = chooseDispatches(method, registers, wanted);
        return this.#finish(given, this.#latest, registers, ports, feed);
      }
      await this.#gpu.checked(async () => this.#writeInputs(given, registers));
      return this.#finish([], [], await this.#follow(registers, wanted, loopLimit, signal), ports, feed);
    });
  }

  /**
   * Runs the method's branches and loops, and reads the sizes that depend on data. Gives the last registers.
   * @param {number[]} registers @param {Set<number>} wanted @param {number} limit @param {AbortSignal} [signal]
   */
  async #follow(registers, wanted, limit, signal) {
    const method = this.#method;
    const { flow = [] } = method;
    const symbols = registers.slice(0, method.symbols.length);
    /** @type {Work[]} */
    const queued = [];
    this.#latest = [];
    for (let position = 0, rounds = 0; position < flow.length; ) {
      signal?.throwIfAborted();
      const command = flow[position++];
      if ("start" in command) {
        const steps = method.steps.slice(command.start, command.stop);
        const chosen = chooseDispatches({ ...method, steps }, registers, wanted);
        for (const dispatch of chosen) this.#latest.push(dispatch);
        if (queued.push({ chosen, registers }) >= MOST_UNAWAITED) await this.#submit(queued.splice(0), null);
      } else if ("left" in command) {
        checkGuard(command, registers);
      } else if ("unless" in command) {
        if (registers[command.unless] <= 0) position = command.to;
      } else {
        if ("buffer" in command) {
          const size = await this.#submit(queued.splice(0), command.buffer);
          symbols[command.symbol] = checkedSize(size, method.symbols[command.symbol]);
        } else if (registers[command.when] <= 0) {
          symbols[command.counter] = 0;
        } else {
          if (++rounds >= limit) {
            refuse(
              `the model's loops did not end within ${limit} rounds; if they would, set loopLimit higher`,
            );
          }
          const { back, counter } = command;
          position = back;
          symbols[counter] = Math.min(symbols[counter] + 1, method.symbols[counter].high);
        }
        registers = runIntegers(method.program, symbols);
      }
    }
    checkOutputSizes(method, registers);
    if (queued.length) await this.#submit(queued, null);
    return registers;
  }

  /** Submits part of a call and waits for it. Gives a buffer's first int32. @param {Work[]} work @param {number | null} buffer */
  async #submit(work, buffer) {
    const { device } = this.#gpu;
    const { fault } = this.#method;
    const [faults, word] = await this.#gpu.checked(async () => {
      for (const { chosen, registers } of work) {
        this.#writeSymbols(registers);
        device.queue.submit([this.#record(chosen, registers).finish()]);
      }
      const encoder = device.createCommandEncoder();
      const readers = [
        fault === null ? null : this.#memory.copyOut(encoder, fault, this.#memory.buffers[fault].size),
        buffer === null ? null : this.#memory.copyOut(encoder, buffer, 4),
      ];
      return this.#fetch(encoder, readers);
    });
    this.#checkFaults(faults);
    return new Int32Array(word)[0];
  }

  /**
   * Writes any inputs, submits the dispatches that are left, and gives the outputs.
   * @param {(Numbers | null)[]} inputs @param {Chosen[]} chosen @param {number[]} registers
   * @param {Stored.Method["outputs"]} ports @param {NonNullable<Api.CallOptions["feed"]>} feed
   */
  async #finish(inputs, chosen, registers, ports, feed) {
    const method = this.#method;
    const [faults, ...fetched] = await this.#gpu.checked(async () => {
      this.#writeInputs(inputs, registers);
      const encoder = this.#record(chosen, registers);
      const { buffers } = this.#memory;
      /** @param {number} buffer @param {number} size */
      const copyOut = (buffer, size) => (size ? this.#memory.copyOut(encoder, buffer, size) : null);
      const readers = [
        method.fault === null ? null : copyOut(method.fault, buffers[method.fault].size),
        ...ports.map((port) => ("value" in port ? null : copyOut(port.buffer, liveBytes(port, registers)))),
      ];
      for (const [output, input] of feed) {
        const source = /** @type {Stored.Port} */ (method.outputs[output]);
        const target = buffers[method.inputs[input].buffer];
        encoder.copyBufferToBuffer(buffers[source.buffer], 0, target, 0, liveBytes(source, registers));
      }
      return this.#fetch(encoder, readers);
    });
    this.#checkFaults(faults);
    return ports.map((port, output) =>
      "value" in port ? literal(port.value) : decode(fetched[output], port, registers),
    );
  }

  /** @param {GPUCommandEncoder} encoder @param {((() => Promise<ArrayBuffer>) | null)[]} readers */
  async #fetch(encoder, readers) {
    const { queue } = this.#gpu.device;
    queue.submit([encoder.finish()]);
    if (!readers.some(Boolean)) await this.#gpu.wait(queue.onSubmittedWorkDone());
    return this.#gpu.wait(Promise.all(readers.map((reader) => reader?.() ?? new ArrayBuffer(0))));
  }

  /** @param {ArrayBuffer} flags */
  #checkFaults(flags) {
    const fault = new Int32Array(flags).findIndex(Boolean);
    if (fault >= 0) refuse(this.#plan.faults[fault]);
  }

  /** @param {number[]} registers */
  #writeSymbols(registers) {
    const symbols = new Int32Array(registers.slice(0, this.#method.symbols.length));
    this.#gpu.device.queue.writeBuffer(this.#memory.symbols, 0, symbols);
  }

  /** @param {(Numbers | null)[]} encoded @param {number[]} registers */
  #writeInputs(encoded, registers) {
    const { queue } = this.#gpu.device;
    const { inputs, fault } = this.#method;
    const { buffers } = this.#memory;
    encoded.forEach((data, input) => {
      if (data) queue.writeBuffer(buffers[inputs[input].buffer], 0, inWholeWords(data));
    });
    this.#writeSymbols(registers);
    if (fault !== null) queue.writeBuffer(buffers[fault], 0, new ArrayBuffer(buffers[fault].size));
  }

  /** Submits long work in parts, and gives the encoder of the last. @param {Chosen[]} chosen @param {number[]} registers */
  #record(chosen, registers) {
    const { device } = this.#gpu;
    let encoder = device.createCommandEncoder();
    let pass = encoder.beginComputePass();
    let flops = 0;
    for (const { position } of chosen) {
      if (flops > FLOPS_PER_SUBMISSION) {
        pass.end();
        device.queue.submit([encoder.finish()]);
        encoder = device.createCommandEncoder();
        pass = encoder.beginComputePass();
        flops = 0;
      }
      const dispatch = this.#method.dispatches[position];
      pass.setPipeline(this.#pipelines[dispatch.shader]);
      pass.setBindGroup(0, this.#bindGroups[position]);
      pass.dispatchWorkgroups(registers[dispatch.grid[0]], registers[dispatch.grid[1]]);
      flops += registers[dispatch.flops];
    }
    pass.end();
    return encoder;
  }
}

// What a call means under a plan

/** @typedef {{ position: number, route: string }} Chosen */
/** @typedef {{ chosen: Chosen[], registers: number[] }} Work */

/** BigInt keeps every product exact, as Python does. @type {Record<string, (a: bigint, b: bigint) => bigint>} */
const OPERATIONS = {
  add: (a, b) => a + b,
  mul: (a, b) => a * b,
  floordiv: (a, b) => (b === 0n ? 0n : a / b - ((a % b) * b < 0n ? 1n : 0n)),
  min: (a, b) => (a < b ? a : b),
  max: (a, b) => (a > b ? a : b),
};

/** @param {Stored.Instruction[]} program @param {number[]} symbols */
function runIntegers(program, symbols) {
  const registers = symbols.map(BigInt);
  for (const [op, a, b] of program) {
    registers.push(op === "const" ? BigInt(a) : OPERATIONS[op](registers[a], registers[b]));
  }
  return registers.map(Number);
}

/**
 * The inputs as the device holds them, and the call's registers. Whatever the host can tell is wrong is
 * thrown here, before any write.
 * @param {Stored.Method} method @param {readonly Api.Input[]} inputs
 */
function checkInputs(method, inputs) {
  if (!Array.isArray(inputs) || inputs.length !== method.inputs.length) {
    refuse(`the method takes an array of ${method.inputs.length} inputs`);
  }
  const encoded = method.inputs.map((port, input) => encode(inputs[input], port, `input ${input}`));
  const symbols = method.symbols.map(({ input, axis, element, low, high }) => {
    if (input === null) return low;
    const { shape } = inputs[input];
    const value = axis === null ? encoded[input]?.[element ?? 0] : shape[axis];
    if (value === undefined) refuse(`input ${input} has shape [${shape}], which is too short`);
    if (low <= value && value <= high) return value;
    const what =
      axis === null
        ? `gives a position or size of ${value}, which`
        : `has shape [${shape}], but its dimension ${axis}`;
    return refuse(`input ${input} ${what} must be from ${low} to ${high}`);
  });
  const registers = runIntegers(method.program, symbols);
  method.inputs.forEach((port, input) => {
    const { shape } = inputs[input];
    const axis = port.shape.findIndex((register, axis) => registers[register] !== shape[axis]);
    if (axis < 0) return;
    const size = registers[port.shape[axis]];
    refuse(`input ${input} has shape [${shape}], but its dimension ${axis} must be ${size}`);
  });
  for (const guard of method.guards) checkGuard(guard, registers);
  if (!method.flow?.length) checkOutputSizes(method, registers);
  return { encoded, registers };
}

/** @param {Stored.Guard} guard @param {number[]} registers */
function checkGuard({ left, right, message }, registers) {
  if (registers[left] <= registers[right]) return;
  refuse(message.replaceAll("{left}", `${registers[left]}`).replaceAll("{right}", `${registers[right]}`));
}

/** @param {number} size @param {Stored.Symbol} symbol */
function checkedSize(size, { low, high, is_capacity }) {
  if (low <= size && size <= high) return size;
  const problem =
    is_capacity && size > high
      ? `and the program has room for ${high}; give that size a bound in the model, and bundle it again`
      : `but must be from ${low} to ${high}`;
  return refuse(`a size that depends on data is ${size}, ${problem}`);
}

/** @param {Stored.Method} method @param {number[]} registers */
function checkOutputSizes(method, registers) {
  for (const port of method.outputs) {
    if ("value" in port) continue;
    if (shapeOf(port, registers).every((size, axis) => 0 <= size && size <= port.largest[axis])) continue;
    throw new RushlightError("format", "the plan is invalid: an output's size is outside its bound");
  }
}

/** @param {Stored.Method} method @param {readonly number[]} read @param {NonNullable<Api.CallOptions["feed"]>} feed */
function checkOutputs({ inputs, outputs }, read, feed) {
  if (!Array.isArray(read) || !read.every((output) => Number.isInteger(output) && output in outputs)) {
    refuse(`outputs must list indices from 0 to ${outputs.length - 1}`);
  }
  for (const [output, input] of feed) {
    const source = outputs[output];
    if (!source || "value" in source || source.storage !== inputs[input]?.storage) {
      refuse(`output ${output} cannot feed input ${input}: they must be tensors of one type`);
    }
  }
}

/** @param {Stored.Method} method @param {number[]} registers @param {Set<number>} wanted */
function chooseDispatches({ steps, dispatches }, registers, wanted) {
  /** @type {Chosen[]} */
  const chosen = [];
  for (const { routes, serves } of steps) {
    if (serves && !serves.some((output) => wanted.has(output))) continue;
    const { name, start, stop } =
      routes[routes.findIndex(({ when }) => when === null || registers[when] >= 0)];
    for (let position = start; position < stop; position++) {
      const [x, y] = dispatches[position].grid;
      if (registers[x] > 0 && registers[y] > 0) chosen.push({ position, route: name });
    }
  }
  return chosen;
}

/** @param {string} reason @returns {never} */
function refuse(reason) {
  throw new RushlightError("input", reason);
}

// Tensors

/** @typedef {Exclude<Api.TypedArray, BigInt64Array>} Numbers */

/** Each type's array, and for integers the range that the device holds. */
const TYPES = /** @type {Record<Api.DType, [string, number?, number?]>} */ ({
  bool: ["Uint8Array", 0, 1],
  uint8: ["Uint8Array", 0, 255],
  int8: ["Int8Array", -128, 127],
  int16: ["Int16Array", -(2 ** 15), 2 ** 15 - 1],
  int32: ["Int32Array", -(2 ** 31), 2 ** 31 - 1],
  int64: ["BigInt64Array", -(2 ** 31), 2 ** 31 - 1],
  float16: ["Float16Array"],
  bfloat16: ["Float32Array"],
  float32: ["Float32Array"],
  float64: ["Float64Array"],
  complex64: ["Float32Array"],
  complex128: ["Float64Array"],
});

/** @param {Api.DType} dtype @returns {Float32ArrayConstructor} Or another typed array's, which works alike. */
function arrayOf(dtype) {
  const found = Reflect.get(globalThis, TYPES[dtype][0]);
  if (found) return found;
  throw new RushlightError("unsupported", `this browser has no ${TYPES[dtype][0]}; update it`);
}

/** @param {Api.Input} given @param {Stored.Port} port @param {string} name @returns {Numbers | null} */
function encode(given, { dtype, storage, largest, below }, name) {
  const { data, shape } = given ?? {};
  if (!data || !Array.isArray(shape) || !shape.every(Number.isInteger)) {
    refuse(`${name} must be { data, shape }`);
  }
  if (shape.length !== largest.length) {
    refuse(`${name} has shape [${shape}], but must have rank ${largest.length}, as in [${largest}]`);
  }
  if (data === "fed") return null;
  if (data.length !== lengthOf(storage, shape)) {
    refuse(`${name} has ${data.length} elements, but its shape [${shape}] needs ${lengthOf(storage, shape)}`);
  }
  const Storage = arrayOf(storage);
  const [, low, high] = TYPES[dtype];
  if (low === undefined && dtype === storage && data instanceof Storage) return data;
  const stored = new Storage(data.length);
  for (let index = 0; index < stored.length; index++) {
    if (!["number", "bigint", "boolean"].includes(typeof data[index])) refuse(`${name} holds a non-number`);
    const value = Number(data[index]);
    stored[index] = dtype === "bfloat16" ? roundToBfloat16(value) : value;
    const fits =
      low === undefined || high === undefined
        ? Number.isFinite(stored[index]) === Number.isFinite(value)
        : Number.isInteger(value) && low <= value && value <= high;
    if (!fits) {
      const room = dtype === "int64" ? "the device's 32-bit range" : dtype;
      refuse(`${name} holds ${data[index]}, which does not fit ${room}`);
    }
    if (below !== null && !(0 <= value && value < below)) {
      refuse(`${name} holds the index ${value}, which is out of range: its table has ${below} rows`);
    }
  }
  return stored;
}

const singleFloat = new Float32Array(1);
const singleBits = new Uint32Array(singleFloat.buffer);

/** To the nearest, and to even on a tie. @param {number} value */
function roundToBfloat16(value) {
  if (Number.isNaN(value)) return value;
  singleFloat[0] = value;
  singleBits[0] = (singleBits[0] + 0x7fff + ((singleBits[0] >>> 16) & 1)) & 0xffff0000;
  return singleFloat[0];
}

/** @param {Numbers} data */
function inWholeWords(data) {
  if (data.byteLength % 4 === 0) return data;
  const padded = new Uint8Array(roundUp(data.byteLength, 4));
  padded.set(new Uint8Array(data.buffer, data.byteOffset, data.byteLength));
  return padded;
}

/** @param {Stored.Port} port @param {number[]} registers */
function shapeOf({ shape }, registers) {
  return shape.map((register) => registers[register]);
}

/** @param {Stored.Port} port @param {number[]} registers */
function liveBytes(port, registers) {
  const width = port.storage === "bfloat16" ? 2 : arrayOf(port.storage).BYTES_PER_ELEMENT;
  return roundUp(width * lengthOf(port.storage, shapeOf(port, registers)), 4);
}

/** How many numbers a tensor's array holds. @param {Stored.Port["storage"]} storage @param {readonly number[]} shape */
function lengthOf(storage, shape) {
  return product(shape) * (storage === "complex64" ? 2 : 1);
}

/** @param {ArrayBuffer} bytes @param {Stored.Port} port @param {number[]} registers @returns {Api.Tensor} */
function decode(bytes, port, registers) {
  const { dtype, storage } = port;
  const shape = shapeOf(port, registers);
  if (storage === "bfloat16") {
    const widened = Uint32Array.from(new Uint16Array(bytes, 0, product(shape)), (half) => half << 16);
    return { data: new Float32Array(widened.buffer), shape };
  }
  const stored = new (arrayOf(storage))(bytes, 0, lengthOf(storage, shape));
  if (dtype === "int64") return { data: BigInt64Array.from(stored, BigInt), shape };
  return { data: dtype === storage ? stored : new (arrayOf(dtype))(stored), shape };
}

/** @param {Stored.StoredLiteral} value @returns {Api.Literal} */
function literal(value) {
  if (Array.isArray(value)) return value.map(literal);
  if (value === null || typeof value !== "object") return value;
  return "int" in value ? BigInt(value.int) : Number(value.float);
}

/** @param {number[]} numbers */
function sum(numbers) {
  return numbers.reduce((total, number) => total + number, 0);
}

/** @param {readonly number[]} numbers */
function product(numbers) {
  return numbers.reduce((total, number) => total * number, 1);
}

/** @param {number} size @param {number} multiple */
function roundUp(size, multiple) {
  return Math.ceil(size / multiple) * multiple;
}

/** @param {number} bytes */
function mebibytes(bytes) {
  return `${(bytes / 2 ** 20).toFixed(1)} MiB`;
}

// The page's half of `Played` in browser.py.

let program;
let recorded = [];

const pass = GPUComputePassEncoder.prototype;
const { setPipeline, dispatchWorkgroups } = pass;
pass.setPipeline = function (pipeline) {
  this.kernel = pipeline.label;
  setPipeline.call(this, pipeline);
};
pass.dispatchWorkgroups = function (x, y) {
  recorded.push([this.kernel, x, y]);
  dispatchWorkgroups.call(this, x, y);
};

function unpacked(input) {
  if (!input.kind) return input;
  return { data: new globalThis[input.kind](Uint8Array.fromBase64(input.bytes).buffer), shape: input.shape };
}

function packed(output) {
  if (!output?.data) return output;
  const { data, shape } = output;
  const bytes = new Uint8Array(data.buffer, data.byteOffset, data.byteLength).toBase64();
  return { kind: data.constructor.name, bytes, shape };
}

const actions = {
  async load(folder, options) {
    program?.close();
    program = await (await import("/rushlight.js")).load(folder, options);
    return [program.profile, program.methodNames];
  },
  async execute(name, inputs, options) {
    const method = program.loadMethod(name);
    recorded = [];
    const outputs = await method.execute(inputs.map(unpacked), options);
    return [outputs.map(packed), method.lastRun.dispatches];
  },
  recorded: () => recorded,
  reset: () => program.reset(),
  manualSeed: (seed) => program.manualSeed(seed),
  close: () => program.close(),
};

export async function answer(action, ...rest) {
  try {
    return { result: (await actions[action](...rest)) ?? null };
  } catch (error) {
    if (error.name !== "RushlightError") throw error;
    return { failure: { kind: error.kind, message: error.message } };
  }
}

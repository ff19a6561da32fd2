/** Runs a Rushlight bundle through WebGPU, in a page or a worker. */

export type DType =
  | "bool"
  | "uint8"
  | "int8"
  | "int16"
  | "int32"
  | "int64"
  | "float16"
  | "bfloat16"
  | "float32"
  | "float64"
  | "complex64"
  | "complex128";

/** bool is a Uint8Array, bfloat16 a Float32Array and int64 a BigInt64Array. */
export type TypedArray =
  | Uint8Array
  | Int8Array
  | Int16Array
  | Int32Array
  | BigInt64Array
  | Float16Array
  | Float32Array
  | Float64Array;

/** Elements in row-major order. A complex one is two floats, the real part first. */
export interface Tensor {
  data: TypedArray;
  shape: number[];
}

export interface Input {
  /** Any array whose values fit the input's dtype, or "fed" for what an earlier call's `feed` left. */
  data: ArrayLike<number | bigint | boolean> | "fed";
  shape: readonly number[];
}

/** An output that is the same on every call. */
export type Literal = null | boolean | number | bigint | string | Literal[];

export interface Port {
  dtype: DType;
  /** The shape, with each dynamic axis at its upper bound. */
  largest: readonly number[];
}

export interface LoadOptions {
  /** By default, the best that the adapter meets. */
  profile?: "integer" | "fast" | "baseline" | "software";
  /** Called as bytes arrive and as pipelines become ready. */
  onProgress?: (progress: Progress) => void;
  /** Cancels the load, which then rejects with the signal's reason. */
  signal?: AbortSignal;
  /** Whether to keep plans and weights for the next visit. By default, true. */
  cache?: boolean;
  /** The most GPU memory that the plan may need, in bytes. */
  memoryLimit?: number;
}

export interface Progress {
  bytes: number;
  totalBytes: number;
  pipelines: number;
  totalPipelines: number;
}

export interface CallOptions {
  /** The outputs to compute. The others come back as null, and state is written either way. */
  outputs?: readonly number[];
  /** Pairs of an output and the input that it becomes, on the GPU, for the method's next call. */
  feed?: readonly (readonly [output: number, input: number])[];
  /** Stops a call that is waiting its turn or is in a loop. It then rejects with the signal's reason. */
  signal?: AbortSignal;
  /** The most rounds that the call's loops may take in all. By default, 100,000. */
  loopLimit?: number;
}

export interface Method {
  readonly inputs: readonly Port[];
  /** What the latest call really ran, in order. */
  readonly lastRun: { dispatches: { kernel: string; route: string }[] };
  /** Calls run in the order in which they are made, and need not wait for each other. */
  execute(inputs: readonly Input[], options?: CallOptions): Promise<(Tensor | Literal)[]>;
}

export interface Program {
  /** The profile of the plan that was chosen. */
  readonly profile: string;
  readonly methodNames: string[];
  loadMethod(name: string): Method;
  /** Executes `forward`. */
  run(inputs: readonly Input[], options?: CallOptions): Promise<(Tensor | Literal)[]>;
  /** Puts caches and mutable buffers back to how they started. */
  reset(): void;
  /** Starts the model's random numbers afresh. The same seed then gives the same results. */
  manualSeed(seed: number | bigint): void;
  /** Returns the GPU memory. */
  close(): void;
}

/** The message names the cause and the remedy, in words that a page can show. */
export class RushlightError extends Error {
  constructor(kind: RushlightError["kind"], message: string, options?: ErrorOptions);
  readonly kind: "unsupported" | "network" | "format" | "memory" | "device" | "input";
}

/** `folder` is the bundle's URL, relative to the page or the worker. */
export function load(folder: string | URL, options?: LoadOptions): Promise<Program>;

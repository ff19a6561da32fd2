/** The stored records, which `plan/schema.py` and `plan/bundle/manifest.py` define and explain. */

import type { DType, Literal } from "./rushlight.js";

export interface Blob {
  sha256: string;
  size: number;
}

export interface Profile {
  name: string;
  storage_buffers: number;
  binding_bytes: number;
  workgroup_bytes: number;
  invocations: number;
  grid: number;
  f16: boolean;
  subgroups: boolean;
  integer_dots?: boolean;
  software: boolean;
}

export interface Manifest {
  format: string;
  version: number;
  plans: { profile: Profile; file: Blob }[];
  chunks: Blob[];
  weights: Record<string, { chunk: number; offset: number; size: number }[]>;
}

export type Instruction = [op: "const" | "add" | "mul" | "floordiv" | "min" | "max", a: number, b: number];

export interface Port {
  dtype: DType;
  storage: "float32" | "int32" | "float16" | "bfloat16" | "int8" | "uint8" | "complex64";
  shape: number[];
  largest: number[];
  buffer: number;
  below: number | null;
}

export type StoredLiteral =
  Exclude<Literal, Literal[]> | { float: string } | { int: string } | StoredLiteral[];

export interface Symbol {
  input: number | null;
  axis: number | null;
  element: number | null;
  low: number;
  high: number;
  is_capacity?: boolean;
}

export interface Guard {
  left: number;
  right: number;
  message: string;
}

export type Command =
  | { start: number; stop: number }
  | { symbol: number; buffer: number }
  | Guard
  | { unless: number; to: number }
  | { when: number; back: number; counter: number };

export interface Dispatch {
  shader: number;
  buffers: number[];
  grid: [number, number];
  flops: number;
  traffic: number;
}

export interface Route {
  name: string;
  when: number | null;
  start: number;
  stop: number;
}

export interface Method {
  symbols: Symbol[];
  program: Instruction[];
  guards: Guard[];
  inputs: Port[];
  outputs: (Port | { value: StoredLiteral })[];
  dispatches: Dispatch[];
  steps: { routes: Route[]; serves: number[] | null }[];
  fault: number | null;
  flow?: Command[];
}

export interface Shader {
  kernel: string;
  source: string;
  threads: number;
  writes: boolean[];
}

export interface Plan {
  profile: Profile;
  buffers: { role: "constant" | "state" | "input" | "scratch" | "fault"; size: number; key: string | null }[];
  shaders: Shader[];
  methods: Record<string, Method>;
  faults: string[];
  random_key?: number | null;
}

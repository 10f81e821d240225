// This is the C library in WebAssembly. anyattn.h describes its functions, and ../native the three for the web.
import { AnyattnError, statusOf } from "./errors.js";
import type { DType } from "./types.js";
import { Wasm } from "./wasm.js";

interface Exports {
  malloc(bytes: number): number;
  free(address: number): void;
  anyattn_last_error(): number;
  anyattn_convert(from: number, fromDType: number, to: number, toDType: number, count: number): number;
  anyattn_device_open(name: number, device: number): number;
  anyattn_device_close(device: number): void;
  anyattn_buffer_allocate(device: number, bytes: bigint, buffer: number): number;
  anyattn_buffer_free(device: number, buffer: number): void;
  anyattn_run(device: number, pass: number, options: number, operands: number, launch: 0): number;
  anyattn_append_kv(device: number, operands: number, launch: 0): number;
  anyattn_check_indices(pass: number, options: number, operands: number): number;
  anyattn_check_slots(operands: number): number;
  anyattn_web_layouts(): number;
  anyattn_web_device_open(description: number, isSoftware: boolean, limits: number, device: number): number;
  anyattn_web_buffer_adopt(device: number, buffer: number, bytes: number, handle: number): number;
}

export type SettingType = "flag" | "i32" | "u64" | "f64" | "text";

/** A layout describes one struct of the C ABI, by the names of its fields. */
export interface Layout {
  size: number;
  settings: Record<string, { offset: number; type: SettingType }>;
  operands: Record<string, { offset: number; dtype: DType; isWritten: boolean }>;
}

export type CallKind = "forward" | "backward" | "append";
export type Layouts = Record<"options" | CallKind, Layout>;

/** The library calls these while it plans for a GPU. Buffers and pipelines are numbers that they give it. */
export interface Driver {
  allocate(bytes: number): number;
  release(buffer: number): void;
  upload(buffer: number, host: number, bytes: number): void;
  download(buffer: number, host: number, bytes: number, fault: number, faultBytes: number): number;
  compile(
    name: number,
    wgsl: number,
    wgslBytes: number,
    constants: number,
    constantCount: number,
    accesses: number,
    accessCount: number,
  ): number;
  bind(slot: number, buffer: number, offset: number, bytes: number): void;
  dispatch(pipeline: number, groups: number, uniforms: number, bytes: number): void;
  submit(): void;
  forget(): void;
}

let driver: Driver | undefined;

/** Lets the library call `chosen` during `work`. */
export function withDriver<Value>(chosen: Driver, work: () => Value): Value {
  driver = chosen;
  try {
    return work();
  } finally {
    driver = undefined;
  }
}

/** A scope holds memory of the library's for the length of one synchronous call. */
export class Scope {
  readonly #library: Library;
  readonly #addresses: number[] = [];

  constructor(library: Library) {
    this.#library = library;
  }

  zeros(bytes: number): number {
    const address = this.#library.exports.malloc(bytes);
    if (address === 0) throw new AnyattnError("out-of-memory", "WebAssembly's memory is full");
    this.#addresses.push(address);
    this.#library.wasm.bytes(address, bytes).fill(0);
    return address;
  }

  copy(bytes: Uint8Array): number {
    const address = this.zeros(bytes.length);
    this.#library.wasm.bytes(address, bytes.length).set(bytes);
    return address;
  }

  text(text: string): number {
    return this.copy(new TextEncoder().encode(`${text}\0`));
  }

  /** Gives the pointer that a function of the library writes to the address that it is given. */
  pointerFrom(call: (address: number) => number): number {
    const address = this.zeros(4);
    this.#library.check(call(address));
    return this.#library.wasm.view(address).getUint32(0, true);
  }

  close(): void {
    for (const address of this.#addresses) this.#library.exports.free(address);
  }
}

export class Library {
  readonly wasm: Wasm<Exports>;
  readonly exports: Exports;
  readonly layouts: Layouts;
  readonly cpu: number;

  constructor(wasm: Wasm<Exports>) {
    this.wasm = wasm;
    this.exports = wasm.exports;
    this.layouts = JSON.parse(wasm.text(this.exports.anyattn_web_layouts()));
    this.cpu = this.scoped((scope) =>
      scope.pointerFrom((device) => this.exports.anyattn_device_open(scope.text("cpu"), device)),
    );
  }

  check(status: number): void {
    if (status !== 0) throw new AnyattnError(statusOf(status), this.wasm.text(this.exports.anyattn_last_error()));
  }

  scoped<Value>(work: (scope: Scope) => Value): Value {
    const scope = new Scope(this);
    try {
      return work(scope);
    } finally {
      scope.close();
    }
  }
}

async function instantiate(url: URL | string = new URL("anyattn.wasm", import.meta.url)): Promise<Library> {
  const forward =
    (name: keyof Driver) =>
    (...numbers: number[]) =>
      Reflect.apply((driver as Driver)[name], driver, numbers);
  const page = new Proxy({}, { get: (_, name: keyof Driver) => forward(name) });
  return new Library(await Wasm.load<Exports>(url, { page }));
}

let loading: Promise<Library> | undefined;

/** Loads the library once. After a failure, the next call tries again. */
export function loadLibrary(url?: URL | string): Promise<Library> {
  loading ??= instantiate(url).catch((error) => {
    loading = undefined;
    throw error;
  });
  return loading;
}

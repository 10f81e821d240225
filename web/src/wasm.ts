// This loads a WebAssembly module that Emscripten has linked without its own JavaScript.
import { AnyattnError, messageOf } from "./errors.js";

interface Runtime {
  memory: WebAssembly.Memory;
  _initialize(): void;
}

interface NodeProcess {
  getBuiltinModule?(name: "node:fs/promises"): { readFile(url: URL | string): Promise<BufferSource> };
}

// Node's fetch refuses files, and bundlers for the browser refuse an import of its file system.
async function read(url: URL | string): Promise<BufferSource> {
  const files = (globalThis as { process?: NodeProcess }).process?.getBuiltinModule?.("node:fs/promises");
  if (files && `${url}`.startsWith("file:")) return files.readFile(new URL(url));
  if (files && !/^\w\w+:/.test(`${url}`)) return files.readFile(url);
  const response = await fetch(url);
  if (!response.ok) throw new Error(`the server answered ${response.status}`);
  return response.arrayBuffer();
}

const NOT_IMPLEMENTED = 52; // This is WASI's ENOSYS.

export class Wasm<Exports> {
  readonly exports: Exports;
  readonly #memory: WebAssembly.Memory;

  private constructor(exports: Exports & Runtime) {
    this.exports = exports;
    this.#memory = exports.memory;
    exports._initialize();
  }

  static async load<Exports>(url: URL | string, imports: WebAssembly.Imports = {}): Promise<Wasm<Exports>> {
    let memory: WebAssembly.Memory;
    const words = () => new Uint32Array(memory.buffer);
    // The C library finds an empty environment, and no files or clock.
    const system = {
      environ_sizes_get(count: number, bytes: number): number {
        words()[count / 4] = 0;
        words()[bytes / 4] = 0;
        return 0;
      },
      environ_get: () => 0,
      clock_time_get: () => NOT_IMPLEMENTED,
      fd_close: () => NOT_IMPLEMENTED,
    };
    const all = { ...imports, wasi_snapshot_preview1: system, env: { emscripten_notify_memory_growth() {} } };
    try {
      const exports = (await WebAssembly.instantiate(await read(url), all)).instance.exports as Exports & Runtime;
      memory = exports.memory;
      return new Wasm<Exports>(exports);
    } catch (cause) {
      throw new AnyattnError("device-unavailable", `${url} did not load: ${messageOf(cause)}`, { cause });
    }
  }

  /** Views of the memory last only until the next call, which may grow it. */
  bytes(address: number, length: number): Uint8Array {
    return new Uint8Array(this.#memory.buffer, address, length);
  }

  view(address: number): DataView {
    return new DataView(this.#memory.buffer, address);
  }

  /** Without a length, the text ends at a zero. */
  text(address: number, length = new Uint8Array(this.#memory.buffer, address).indexOf(0)): string {
    return new TextDecoder().decode(this.bytes(address, length));
  }
}

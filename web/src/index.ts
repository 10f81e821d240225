// anyattn is exact FlashAttention, forward and backward, on WebGPU or in WebAssembly.
import { loadLibrary } from "./library.js";

export { appendKv, attention, attentionBackward } from "./attention.js";
export { Bundle } from "./bundle.js";
export type { CpuBuffer } from "./cpu-buffer.js";
export { bestDevice, release } from "./devices.js";
export { AnyattnError, type Status } from "./errors.js";
export { convert, download, upload } from "./transfers.js";
export type * from "./types.js";

/**
 * Loads anyattn.wasm, which the first call otherwise does. By default it lies beside this module. Give its `url`, or in
 * Node its path, before any other call if your bundler has put it elsewhere.
 */
export async function load(url?: URL | string): Promise<void> {
  await loadLibrary(url);
}

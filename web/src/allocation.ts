// The library plans with allocations, which get their GPUBuffers only when the plan is carried out.
import { WebgpuError } from "./errors.js";

export const WORD_BYTES = 4;
const VECTOR_BYTES = 16;

export function roundUp(bytes: number, unit: number): number {
  return Math.ceil(bytes / unit) * unit;
}

export function createBuffer(device: GPUDevice, size: number, usage: number): GPUBuffer {
  const most = device.limits.maxBufferSize;
  if (size > most) {
    const message = `this WebGPU device cannot allocate ${size} bytes; its buffers hold at most ${most}`;
    throw new WebgpuError("out-of-memory", message);
  }
  return device.createBuffer({ label: "anyattn", size, usage });
}

/** The queue writes only whole words. */
function write(device: GPUDevice, buffer: GPUBuffer, bytes: Uint8Array): void {
  const whole = bytes.length - (bytes.length % WORD_BYTES);
  device.queue.writeBuffer(buffer, 0, bytes.subarray(0, whole));
  if (whole === bytes.length) return;
  const last = new Uint8Array(WORD_BYTES);
  last.set(bytes.subarray(whole));
  device.queue.writeBuffer(buffer, whole, last);
}

export class Allocation {
  readonly size: number;
  /** If these are set, the buffer begins with them. */
  contents: Uint8Array | undefined;
  /** Commands that the page holds may still use the buffer, so only the garbage collector may free it. */
  isLent = false;
  #buffer: GPUBuffer | undefined;
  readonly #isOurs: boolean;

  constructor(source: number | Uint8Array | GPUBuffer) {
    this.#isOurs = typeof source === "number" || ArrayBuffer.isView(source);
    if (typeof source === "number" || ArrayBuffer.isView(source)) {
      this.contents = typeof source === "number" ? undefined : source;
      this.size = roundUp(Math.max(this.contents?.length ?? (source as number), 1), VECTOR_BYTES);
    } else {
      this.#buffer = source;
      this.size = source.size;
    }
  }

  buffer(device: GPUDevice): GPUBuffer {
    if (this.#buffer) return this.#buffer;
    const { STORAGE, UNIFORM, COPY_SRC, COPY_DST } = GPUBufferUsage;
    this.#buffer = createBuffer(device, this.size, STORAGE | UNIFORM | COPY_SRC | COPY_DST);
    if (this.contents) write(device, this.#buffer, this.contents);
    this.contents = undefined;
    return this.#buffer;
  }

  /** Work that has been submitted still finishes. A page's own buffer is left alone. */
  destroy(): void {
    if (this.#isOurs) this.#buffer?.destroy();
  }

  release(): void {
    if (!this.isLent) this.destroy();
  }
}

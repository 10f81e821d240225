import { refuse } from "./errors.js";
import type { Library } from "./library.js";

const forgotten = new FinalizationRegistry((free: () => void) => free());

/** This is memory that the CPU kernels read and write in place. `upload` makes one, and `download` reads it. */
export class CpuBuffer {
  readonly size: number;
  readonly #library: Library;
  #address: number;

  /** @internal */
  constructor(library: Library, size: number) {
    const { exports, cpu } = library;
    this.size = size;
    this.#library = library;
    this.#address = library.scoped((scope) =>
      scope.pointerFrom((buffer) => exports.anyattn_buffer_allocate(cpu, BigInt(size), buffer)),
    );
    forgotten.register(this, exports.anyattn_buffer_free.bind(null, cpu, this.#address), this);
  }

  /** Frees the memory now, as the garbage collector otherwise would in time. */
  destroy(): void {
    forgotten.unregister(this);
    this.#library.exports.anyattn_buffer_free(this.#library.cpu, this.#address);
    this.#address = 0;
  }

  /** @internal */
  address(name = "the buffer"): number {
    return this.#address || refuse(`${name} has been destroyed`);
  }

  /** @internal */
  bytes(name?: string): Uint8Array {
    return this.#library.wasm.bytes(this.address(name), this.size);
  }
}

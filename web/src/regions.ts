// Typed arrays travel to a device in regions. Operands whose bytes interleave, as in a fused QKV, share one, so that
// their memory is copied once and the library sees how they overlap.
import { bytesOf } from "./dtypes.js";
import { copyElements, isOnHost, type Operand, type Span, spanOf } from "./operands.js";
import type { HostArray } from "./types.js";

/** Operands that share a region keep their alignment to this many bytes. */
const ALIGNMENT = 16;

export class Region {
  readonly operands: Operand<HostArray>[] = [];
  readonly #memory: ArrayBufferLike;
  readonly #span: Span;

  private constructor(memory: ArrayBufferLike, span: Span) {
    this.#memory = memory;
    this.#span = span;
  }

  /** Gives the regions that hold those of the operands that are in typed arrays. */
  static covering(operands: Iterable<Operand>): Region[] {
    const placed = [...operands].filter(isOnHost).map((operand) => {
      const { begin, end } = spanOf(operand);
      return { operand, begin: operand.data.byteOffset + begin, end: operand.data.byteOffset + end };
    });
    const regions: Region[] = [];
    for (const { operand, begin, end } of placed.sort((first, second) => first.begin - second.begin)) {
      let region = regions.find((each) => each.#memory === operand.data.buffer && begin < each.#span.end);
      if (region) {
        region.#span.begin -= region.#span.begin % ALIGNMENT;
        region.#span.end = Math.max(region.#span.end, end);
      } else {
        region = new Region(operand.data.buffer, { begin, end });
        regions.push(region);
      }
      region.operands.push(operand);
    }
    return regions;
  }

  bytes(): Uint8Array {
    return new Uint8Array(this.#memory, this.#span.begin, this.#span.end - this.#span.begin);
  }

  /** Gives an operand's byte offset in a copy of the region. */
  offsetOf(operand: Operand<HostArray>): number {
    return operand.data.byteOffset + operand.byteOffset - this.#span.begin;
  }

  /** Brings one operand's elements back from a copy of the region. */
  restore(operand: Operand<HostArray>, copy: Uint8Array): void {
    copyElements({ ...operand, byteOffset: this.offsetOf(operand) }, copy, operand, bytesOf(operand.data));
  }
}

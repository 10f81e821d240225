// This carries out recordings on a device.
import { Allocation, createBuffer, roundUp, WORD_BYTES } from "./allocation.js";
import { Bundle, type Dispatch, encodeDispatches, type Lease } from "./bundle.js";
import { AnyattnError, messageOf } from "./errors.js";
import type { Compiled, Pipeline } from "./pipelines.js";
import type { Binding, Command, Read, Recording } from "./recording.js";
import { checked } from "./scopes.js";

const PLACEHOLDER_BYTES = 256;
const MOST_CONSTANTS = 1024;
const LARGEST_CONSTANT_BYTES = 16 << 10;

export type Encoder = GPUCommandEncoder | Bundle;

export class Executor {
  readonly #device: GPUDevice;
  /** A bind group must fill every binding of its layout. */
  readonly #placeholders: Allocation[] = [];
  /**
   * We never learn when the page submits its encoder, so the uniforms and lists that are recorded there must never
   * change. Equal ones share a buffer. The keys are their bytes, and the one used longest ago comes first.
   */
  readonly #constants = new Map<string, Allocation>();
  #lease: Lease = { hasEnded: false };

  constructor(device: GPUDevice) {
    this.#device = device;
  }

  async compile(recording: Recording): Promise<Map<Pipeline, Compiled>> {
    const pipelines = new Set(recording.submissions.flat().map(({ pipeline }) => pipeline));
    const entryOf = async (pipeline: Pipeline) => [pipeline, await pipeline.compiled(this.#device)] as const;
    return new Map(await Promise.all([...pipelines].map(entryOf)));
  }

  /** Submits the commands before it returns, or records them in `encoder`. The promise gives the bytes of the reads. */
  async run(
    recording: Recording,
    compiled: Map<Pipeline, Compiled>,
    reads: Read[],
    encoder?: Encoder,
  ): Promise<Uint8Array<ArrayBuffer>[]> {
    const stagings: GPUBuffer[] = [];
    try {
      const dispatches = await checked(this.#device, "running a call", () => {
        try {
          const submissions = this.#dispatchesOf(recording, compiled, encoder !== undefined);
          for (const each of submissions) {
            if (!encoder) this.#submit((own) => encodeDispatches(own, each));
            else if (!(encoder instanceof Bundle)) encodeDispatches(encoder, each);
          }
          for (const read of reads) stagings.push(this.#stage(read));
          return submissions.flat();
        } finally {
          for (const allocation of recording.released) allocation.release();
        }
      });
      if (encoder instanceof Bundle) encoder.add(dispatches, this.#lease);
      return await Promise.all(reads.map((read, index) => contentsOf(stagings[index] as GPUBuffer, read)));
    } finally {
      for (const staging of stagings) staging.destroy();
    }
  }

  /** With `sparesLent`, the buffers that the page's commands may use are left to the garbage collector. */
  clear(sparesLent: boolean): void {
    for (const allocation of [...this.#placeholders.splice(0).filter(Boolean), ...this.#constants.values()]) {
      if (!sparesLent || !allocation.isLent) allocation.destroy();
    }
    this.#constants.clear();
    if (sparesLent) return;
    this.#lease.hasEnded = true;
    this.#lease = { hasEnded: false };
  }

  // All bind groups are made first, so that a failure there leaves nothing half done.
  #dispatchesOf(recording: Recording, compiled: Map<Pipeline, Compiled>, lends: boolean): Dispatch[][] {
    return recording.submissions
      .filter((commands) => commands.length > 0)
      .map((commands) => {
        const size = (commands[0] as Command).uniforms.length;
        const bytes = new Uint8Array(size * commands.length);
        const uniforms = new Allocation(bytes);
        recording.released.push(uniforms);
        for (const [index, command] of commands.entries()) bytes.set(command.uniforms, index * size);
        return commands.map((command, index) => {
          const block = { allocation: uniforms, offset: index * size, size };
          return this.#bound(command, block, compiled.get(command.pipeline) as Compiled, lends);
        });
      });
  }

  #bound(command: Command, uniforms: Binding, { pipeline, layout }: Compiled, lends: boolean): Dispatch {
    const entries = command.pipeline.bindingTypes.flatMap((type, binding) => {
      if (!type) return [];
      const { allocation, offset, size } =
        type === "uniform" ? uniforms : (command.bindings[binding] ?? this.#placeholder(binding));
      const buffer = (lends ? this.#lent(allocation) : allocation).buffer(this.#device);
      return [{ binding, resource: { buffer, offset, size } }];
    });
    return { pipeline, bindGroup: this.#device.createBindGroup({ layout, entries }), groups: command.groups };
  }

  #placeholder(binding: number): Binding {
    this.#placeholders[binding] ??= new Allocation(PLACEHOLDER_BYTES);
    return { allocation: this.#placeholders[binding], offset: 0, size: PLACEHOLDER_BYTES };
  }

  #lent(given: Allocation): Allocation {
    let allocation = given;
    if (given.contents && given.contents.length <= LARGEST_CONSTANT_BYTES) {
      const key = String.fromCharCode.apply(null, given.contents as unknown as number[]);
      allocation = this.#constants.get(key) ?? new Allocation(given.contents);
      this.#constants.delete(key);
      this.#constants.set(key, allocation);
      if (this.#constants.size > MOST_CONSTANTS) this.#constants.delete(this.#constants.keys().next().value as string);
    }
    allocation.isLent = true;
    return allocation;
  }

  #submit(encode: (encoder: GPUCommandEncoder) => void): void {
    const encoder = this.#device.createCommandEncoder();
    encode(encoder);
    this.#device.queue.submit([encoder.finish()]);
  }

  // The device copies only whole words.
  #stage({ allocation, offset, size }: Read): GPUBuffer {
    const source = allocation.buffer(this.#device);
    const skipped = offset % WORD_BYTES;
    const whole = roundUp(skipped + size, WORD_BYTES);
    const staging = createBuffer(this.#device, whole, GPUBufferUsage.MAP_READ | GPUBufferUsage.COPY_DST);
    this.#submit((encoder) => encoder.copyBufferToBuffer(source, offset - skipped, staging, 0, whole));
    return staging;
  }
}

async function contentsOf(staging: GPUBuffer, { offset, size }: Read): Promise<Uint8Array<ArrayBuffer>> {
  try {
    await staging.mapAsync(GPUMapMode.READ);
    return new Uint8Array(staging.getMappedRange(), offset % WORD_BYTES, size).slice();
  } catch (cause) {
    throw new AnyattnError("device-error", `WebGPU failed while reading a buffer: ${messageOf(cause)}`, { cause });
  }
}

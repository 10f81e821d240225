// This is the JavaScript half of ../native/driver.cpp. It notes what the planner asks for, and touches no device.
import { Allocation } from "./allocation.js";
import { codeOf } from "./errors.js";
import type { Driver, Library } from "./library.js";
import { Pipeline } from "./pipelines.js";

export interface Binding {
  allocation: Allocation;
  offset: number;
  size: number;
}

export interface Command {
  pipeline: Pipeline;
  bindings: (Binding | undefined)[];
  uniforms: Uint8Array;
  groups: number;
}

/** A read asks for some bytes of a buffer, once the commands have run. */
export interface Read {
  allocation: Allocation;
  offset: number;
  size: number;
}

/** A recording is what one call of the library has asked for. */
export class Recording {
  /** Each list of commands is short enough for one submission. */
  submissions: Command[][] = [[]];
  /** The library is done with these, but the commands still use them. */
  readonly released: Allocation[] = [];
  /** The self-test was interrupted for want of this. */
  wanted: Read | undefined;
}

export class Recorder implements Driver {
  recording = new Recording();
  /** These answer the downloads of the self-test that is under way, in their order. A text is the device's fault. */
  answers: (Uint8Array | string)[] = [];
  readonly #library: Library;
  readonly #allocations = new Map<number, Allocation>();
  readonly #pipelines: Pipeline[] = [];
  readonly #pipelineNumbers = new Map<string, number>();
  readonly #codes = new Map<string, string>();
  #lastAllocation = 0;
  #answersUsed = 0;
  #bindings: Binding[] = [];

  constructor(library: Library) {
    this.#library = library;
  }

  /** Begins a new recording. */
  start(): Recording {
    this.#answersUsed = 0;
    this.recording = new Recording();
    return this.recording;
  }

  /** Gives the library's number for the allocation. */
  add(allocation: Allocation): number {
    do {
      this.#lastAllocation = (this.#lastAllocation + 1) | 0;
    } while (this.#allocations.has(this.#lastAllocation));
    this.#allocations.set(this.#lastAllocation, allocation);
    return this.#lastAllocation;
  }

  #allocation(buffer: number): Allocation {
    return this.#allocations.get(buffer) as Allocation;
  }

  allocate(bytes: number): number {
    return this.add(new Allocation(bytes));
  }

  release(buffer: number): void {
    this.recording.released.push(this.#allocation(buffer));
    this.#allocations.delete(buffer);
  }

  upload(buffer: number, host: number, bytes: number): void {
    this.#allocation(buffer).contents = this.#library.wasm.bytes(host, bytes).slice();
  }

  download(buffer: number, host: number, size: number, fault: number, faultBytes: number): number {
    const { wasm } = this.#library;
    const answer = this.answers[this.#answersUsed++];
    if (answer === undefined) {
      this.recording.wanted = { allocation: this.#allocation(buffer), offset: 0, size };
      return codeOf("interrupted");
    }
    if (typeof answer === "string") {
      new TextEncoder().encodeInto(answer, wasm.bytes(fault, faultBytes));
      return codeOf("device-error");
    }
    wasm.bytes(host, size).set(answer);
    return 0;
  }

  compile(
    nameAddress: number,
    wgsl: number,
    wgslBytes: number,
    constantsAddress: number,
    constantCount: number,
    accesses: number,
    accessCount: number,
  ): number {
    const { wasm } = this.#library;
    const name = wasm.text(nameAddress);
    const constants = Array.from({ length: constantCount }, (_, id) =>
      wasm.view(constantsAddress).getUint32(4 * id, true),
    );
    const key = `${name} ${constants}`;
    if (!this.#codes.has(name)) this.#codes.set(name, wasm.text(wgsl, wgslBytes));
    if (!this.#pipelineNumbers.has(key)) {
      this.#pipelineNumbers.set(key, this.#pipelines.length);
      this.#pipelines.push(
        new Pipeline(name, this.#codes.get(name) as string, constants, wasm.bytes(accesses, accessCount)),
      );
    }
    return this.#pipelineNumbers.get(key) as number;
  }

  bind(slot: number, buffer: number, offset: number, size: number): void {
    this.#bindings[slot] = { allocation: this.#allocation(buffer), offset, size };
  }

  dispatch(pipeline: number, groups: number, uniforms: number, bytes: number): void {
    this.recording.submissions.at(-1)?.push({
      pipeline: this.#pipelines[pipeline] as Pipeline,
      bindings: this.#bindings,
      uniforms: this.#library.wasm.bytes(uniforms, bytes).slice(),
      groups,
    });
    this.#bindings = [];
  }

  submit(): void {
    this.recording.submissions.push([]);
  }

  forget(): void {
    this.recording.submissions = [[]];
    this.answers = [];
    this.#answersUsed = 0;
  }
}

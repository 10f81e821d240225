// This holds what the package keeps for one GPUDevice, and runs the library's planner for it.
import { type Allocation, WORD_BYTES } from "./allocation.js";
import type { Call } from "./call.js";
import { AnyattnError, messageOf, WebgpuError } from "./errors.js";
import { Executor } from "./executor.js";
import { type Library, withDriver } from "./library.js";
import type { Operand } from "./operands.js";
import { type Read, Recorder, type Recording } from "./recording.js";
import { runCall } from "./structs.js";
import { inTurn } from "./turns.js";

/** These are the members of Limits in ../native/driver.cpp. */
const LIMITS = [
  "maxStorageBuffersPerShaderStage",
  "maxComputeWorkgroupsPerDimension",
  "maxComputeWorkgroupStorageSize",
  "maxComputeInvocationsPerWorkgroup",
  "maxComputeWorkgroupSizeX",
  "maxStorageBufferBindingSize",
] as const;
const LARGEST_U32 = 2 ** 32 - 1;

/** A place says where an operand's element with all indices 0 lies. */
export interface Place {
  allocation: Allocation;
  byteOffset: number;
}

const gpus = new WeakMap<GPUDevice, Gpu>();

export class Gpu {
  readonly executor: Executor;
  readonly #library: Library;
  readonly #device: GPUDevice;
  #recorder: Recorder;
  /** This is the library's device, which holds the workspace and the self-test's verdicts. It is 0 while closed. */
  #planner = 0;
  #loss: string | undefined;

  private constructor(library: Library, device: GPUDevice) {
    this.#library = library;
    this.#device = device;
    this.#recorder = new Recorder(library);
    this.executor = new Executor(device);
    void device.lost.then(({ reason, message }) => {
      this.#loss = `the WebGPU device is lost: ${message || reason}`;
      return inTurn(() => this.release());
    });
  }

  static of(library: Library, device: GPUDevice): Gpu {
    if (!gpus.has(device)) gpus.set(device, new Gpu(library, device));
    return gpus.get(device) as Gpu;
  }

  /** Does work on the device. A lost device reports no errors, so this looks for the loss itself. */
  async use<Value>(work: () => Promise<Value>): Promise<Value> {
    try {
      this.#requireAlive();
      return await work();
    } catch (error) {
      if (error instanceof WebgpuError) void inTurn(() => this.#close(true));
      throw error;
    } finally {
      this.#requireAlive();
    }
  }

  /** Frees all that is kept for the device. A later call starts afresh. */
  release(): void {
    this.#close(false);
    this.#recorder = new Recorder(this.#library);
  }

  /** Gives the commands of the call. The first use of a kernel has it pass its self-test, for which this waits. */
  async plan(call: Call, places: Map<Operand, Place>): Promise<Recording> {
    this.#recorder.answers = [];
    for (;;) {
      const recording = this.#recorder.start();
      try {
        withDriver(this.#recorder, () => this.#record(call, places));
        return recording;
      } catch (error) {
        if (recording.wanted) {
          this.#recorder.answers.push(await this.#answer(recording, recording.wanted));
          continue;
        }
        for (const allocation of recording.released) allocation.release();
        throw error;
      }
    }
  }

  #requireAlive(): void {
    if (this.#loss) throw new AnyattnError("device-error", this.#loss);
  }

  // A kernel that the device cannot compile fails its self-test, and the library then tries the next.
  async #answer(recording: Recording, read: Read): Promise<Uint8Array | string> {
    try {
      const [bytes] = await this.executor.run(recording, await this.executor.compile(recording), [read]);
      return bytes as Uint8Array;
    } catch (error) {
      for (const allocation of recording.released) allocation.release();
      this.#requireAlive();
      if (error instanceof AnyattnError && error.status !== "device-error") throw error;
      return messageOf(error);
    }
  }

  #record(call: Call, places: Map<Operand, Place>): void {
    const { exports } = this.#library;
    this.#planner ||= this.#open();
    const handles = new Map<object, number>();
    // Operands in one buffer must have one handle, or the library would not see that they overlap.
    const handleOf = (allocation: Allocation): number => {
      const size = allocation.size - (allocation.size % WORD_BYTES);
      const adopt = (handle: number) =>
        exports.anyattn_web_buffer_adopt(this.#planner, this.#recorder.add(allocation), size, handle);
      if (!handles.has(allocation))
        handles.set(
          allocation,
          this.#library.scoped((scope) => scope.pointerFrom(adopt)),
        );
      return handles.get(allocation) as number;
    };
    try {
      runCall(this.#library, this.#planner, call, (operand) => {
        const { allocation, byteOffset } = places.get(operand) as Place;
        return { data: handleOf(allocation), byteOffset };
      });
    } finally {
      for (const handle of handles.values()) exports.anyattn_buffer_free(this.#planner, handle);
    }
  }

  #open(): number {
    const { adapterInfo: info, limits } = this.#device;
    const description = [info?.vendor, info?.architecture, info?.description].filter(Boolean).join(" ") || "a GPU";
    const values = Uint32Array.from(LIMITS, (name) => Math.min(limits[name], LARGEST_U32));
    return this.#library.scoped((scope) => {
      const [text, struct] = [scope.text(description), scope.copy(new Uint8Array(values.buffer))];
      const isSoftware = info?.isFallbackAdapter === true;
      return scope.pointerFrom((device) =>
        this.#library.exports.anyattn_web_device_open(text, isSoftware, struct, device),
      );
    });
  }

  #close(sparesLent: boolean): void {
    const { released } = this.#recorder.start();
    withDriver(this.#recorder, () => this.#library.exports.anyattn_device_close(this.#planner));
    this.#planner = 0;
    for (const allocation of released) if (!sparesLent || !allocation.isLent) allocation.destroy();
    this.executor.clear(sparesLent);
  }
}

import { AnyattnError } from "./errors.js";

/** @internal A dispatch has all that a compute pass needs to run it. */
export interface Dispatch {
  pipeline: GPUComputePipeline;
  bindGroup: GPUBindGroup;
  groups: number;
}

/** @internal The package's own buffers serve a dispatch until its lease has ended. */
export interface Lease {
  hasEnded: boolean;
}

/** @internal */
export function encodeDispatches(encoder: GPUCommandEncoder, dispatches: readonly Dispatch[]): void {
  const pass = encoder.beginComputePass({ label: "anyattn" });
  for (const { pipeline, bindGroup, groups } of dispatches) {
    pass.setPipeline(pipeline);
    pass.setBindGroup(0, bindGroup);
    pass.dispatchWorkgroups(groups);
  }
  pass.end();
}

/**
 * A bundle keeps the calls that are given it as their `encoder`, so that they can be encoded again and again without
 * planning or awaiting. Each time they read what their `GPUBuffer`s then hold, so a bundle serves a cache as it grows.
 * Lists and typed arrays keep the values that they had at the call.
 */
export class Bundle {
  #dispatches: Dispatch[] = [];
  readonly #leases = new Set<Lease>();

  encode(encoder: GPUCommandEncoder): void {
    if ([...this.#leases].some(({ hasEnded }) => hasEnded)) {
      throw new AnyattnError("device-error", "the bundle's device has been released or lost since its calls were made");
    }
    encodeDispatches(encoder, this.#dispatches);
  }

  /** @internal */
  add(dispatches: Dispatch[], lease: Lease): void {
    this.#dispatches = this.#dispatches.concat(dispatches);
    this.#leases.add(lease);
  }
}

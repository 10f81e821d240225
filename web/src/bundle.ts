/** @internal A dispatch has all that a compute pass needs to run it. */
export interface Dispatch {
  pipeline: GPUComputePipeline;
  bindGroup: GPUBindGroup;
  groups: number;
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
 */
export class Bundle {
  /** @internal */
  readonly dispatches: Dispatch[] = [];

  encode(encoder: GPUCommandEncoder): void {
    encodeDispatches(encoder, this.dispatches);
  }
}

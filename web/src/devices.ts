// This chooses the device of a call.
import { CpuBuffer } from "./cpu-buffer.js";
import { refuse, refuseValue } from "./errors.js";
import { Gpu } from "./gpu.js";
import { isGpuBuffer, type Operand } from "./operands.js";
import { inTurn } from "./turns.js";
import type { Device } from "./types.js";

let best: Promise<Device> | undefined;

async function requestBest(): Promise<Device> {
  const adapter = await globalThis.navigator?.gpu?.requestAdapter({ powerPreference: "high-performance" });
  if (!adapter || adapter.info?.isFallbackAdapter) return "cpu";
  const { maxBufferSize, maxStorageBufferBindingSize } = adapter.limits;
  const device = await adapter.requestDevice({ requiredLimits: { maxBufferSize, maxStorageBufferBindingSize } });
  void device.lost.then(() => {
    best = undefined;
  });
  return device;
}

/**
 * Gives the device that typed arrays go to by default. That is a `GPUDevice` of the package's own, with the largest
 * buffers that the GPU allows. It is "cpu" where there is no WebGPU, or only an emulation of it.
 */
export function bestDevice(): Promise<Device> {
  best ??= requestBest().catch(() => "cpu");
  return best;
}

/**
 * Frees the workspace, the pipelines and all else that the package keeps for a device, once the calls before it are
 * submitted. Encoders and bundles that hold its commands become invalid. Later calls start afresh.
 */
export function release(device: GPUDevice): Promise<void> {
  return inTurn((library) => {
    if (readDevice(device) !== "cpu") Gpu.of(library, device).release();
  });
}

export function readDevice(given: unknown): Device {
  const isGpu = typeof (given as GPUDevice | undefined)?.createComputePipelineAsync === "function";
  return isGpu || given === "cpu" ? (given as Device) : refuseValue("device", given, 'a GPUDevice or "cpu"');
}

/** Gives the device that the caller has named or that the operands lie on. There is none if any would do. */
export function requiredDevice(given: unknown, operands: Operand[]): Device | undefined {
  const onGpu = operands.find(({ data }) => isGpuBuffer(data));
  const onCpu = operands.find(({ data }) => data instanceof CpuBuffer);
  if (onGpu && onCpu) refuse(`${onGpu.name} is a GPUBuffer, but ${onCpu.name} is a CpuBuffer`);
  const device = given === undefined || given === null ? onCpu && "cpu" : readDevice(given);
  if (onGpu && (device === undefined || device === "cpu")) {
    refuse(`${onGpu.name} is a GPUBuffer, so device must be the GPUDevice that made it`);
  }
  if (onCpu && device !== "cpu") refuse(`${onCpu.name} is a CpuBuffer, but device is a GPUDevice`);
  return device;
}

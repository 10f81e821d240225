// This runs a call on a GPU: it places the operands, has them planned, and brings host results back.
import { Allocation, WORD_BYTES } from "./allocation.js";
import { Bundle } from "./bundle.js";
import type { Call } from "./call.js";
import { refuse } from "./errors.js";
import type { Encoder } from "./executor.js";
import { Gpu, type Place } from "./gpu.js";
import type { Library } from "./library.js";
import { denseBytes, isGpuBuffer, isOnHost, type Operand, spanOf } from "./operands.js";
import { Region } from "./regions.js";
import { checkCall } from "./structs.js";

/** Refuses a buffer that lacks a usage, or whose last bytes the operand needs although they are no whole word. */
export function requireUsable(operand: Operand<GPUBuffer>, usage: "STORAGE" | "COPY_SRC"): void {
  const { name, data } = operand;
  if (!(data.usage & GPUBufferUsage[usage])) refuse(`${name}'s buffer lacks the usage ${usage}`);
  if (spanOf(operand).end > data.size - (data.size % WORD_BYTES)) {
    refuse(`${name}'s buffer has ${data.size} bytes, but WebGPU reaches only a multiple of ${WORD_BYTES}`);
  }
}

function placeOperands(call: Call, regions: Region[]): Map<Operand, Place> {
  const places = new Map<Operand, Place>();
  for (const region of regions) {
    const allocation = new Allocation(region.bytes());
    for (const each of region.operands) places.set(each, { allocation, byteOffset: region.offsetOf(each) });
  }
  const adopted = new Map<GPUBuffer, Allocation>();
  for (const operand of call.operands.values()) {
    const { data, byteOffset } = operand;
    if (data === undefined) places.set(operand, { allocation: new Allocation(denseBytes(operand)), byteOffset });
    if (!isGpuBuffer(data)) continue;
    requireUsable({ ...operand, data }, "STORAGE");
    if (!adopted.has(data)) adopted.set(data, new Allocation(data));
    places.set(operand, { allocation: adopted.get(data) as Allocation, byteOffset });
  }
  return places;
}

interface Manner {
  /** The results that the call allocates are buffers, which the caller must destroy. */
  staysOnDevice: boolean;
  encoder: Encoder | undefined;
  endTurn: () => void;
}

/** Gives the memory of each result that the call allocated. */
export async function runOnGpu(
  library: Library,
  device: GPUDevice,
  call: Call,
  { staysOnDevice, encoder, endTurn }: Manner,
): Promise<Map<Operand, GPUBuffer | ArrayBuffer>> {
  const written = [...call.operands.values()].filter(({ isWritten }) => isWritten);
  const fresh = written.filter(({ data }) => data === undefined);
  const onHost = written.find((operand) => isOnHost(operand) || (!staysOnDevice && fresh.includes(operand)));
  if (encoder && onHost) refuse(`encoder is given, but ${onHost.name} would be a typed array, and must be a GPUBuffer`);
  checkCall(library, call, true);
  const regions = Region.covering(call.operands.values());
  const places = placeOperands(call, regions);
  const allocationOf = (operand: Operand) => (places.get(operand) as Place).allocation;
  const writtenRegions = regions.filter(({ operands }) => operands.some(({ isWritten }) => isWritten));
  const reads = [
    ...(staysOnDevice ? [] : fresh.map((each) => ({ allocation: allocationOf(each), size: denseBytes(each) }))),
    ...writtenRegions.map((each) => ({
      allocation: allocationOf(each.operands[0] as Operand),
      size: each.bytes().length,
    })),
  ].map((read) => ({ ...read, offset: 0 }));
  for (const operand of fresh) allocationOf(operand).isLent = staysOnDevice;

  const gpu = Gpu.of(library, device);
  try {
    return await gpu.use(async () => {
      const recording = await gpu.plan(call, places);
      const running = gpu.executor.run(recording, await gpu.executor.compile(recording), reads, encoder);
      // Typed arrays and bundles are written only once the call has succeeded, and the next call must find them so.
      if (writtenRegions.length === 0 && !(encoder instanceof Bundle)) endTurn();
      const copies = await running;
      const results = new Map<Operand, GPUBuffer | ArrayBuffer>();
      for (const each of fresh) {
        results.set(each, staysOnDevice ? allocationOf(each).buffer(device) : (copies.shift()?.buffer as ArrayBuffer));
      }
      for (const [index, region] of writtenRegions.entries()) {
        for (const each of region.operands) if (each.isWritten) region.restore(each, copies[index] as Uint8Array);
      }
      return results;
    });
  } catch (error) {
    for (const operand of fresh) allocationOf(operand).destroy();
    throw error;
  }
}

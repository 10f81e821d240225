// This runs a call on the CPU kernels, on the calling thread.
import type { Call } from "./call.js";
import { CpuBuffer } from "./cpu-buffer.js";
import type { Library } from "./library.js";
import { denseBytes, type Operand } from "./operands.js";
import { Region } from "./regions.js";
import { type Address, checkCall, runCall } from "./structs.js";

/** Gives the memory of each result that the call allocated. With `staysOnDevice`, the caller must destroy it. */
export function runOnCpu(library: Library, call: Call, staysOnDevice: boolean): Map<Operand, CpuBuffer | ArrayBuffer> {
  checkCall(library, call, false);
  const temporaries = new Set<CpuBuffer>();
  const addresses = new Map<Operand, Address>();
  const allocate = (size: number): CpuBuffer => {
    const buffer = new CpuBuffer(library, size);
    temporaries.add(buffer);
    return buffer;
  };
  try {
    const copies = Region.covering(call.operands.values()).map((region) => {
      const copy = allocate(region.bytes().length);
      copy.bytes().set(region.bytes());
      for (const each of region.operands)
        addresses.set(each, { data: copy.address(), byteOffset: region.offsetOf(each) });
      return { region, copy };
    });
    const fresh = new Map<Operand, CpuBuffer>();
    for (const operand of call.operands.values()) {
      if (operand.data === undefined) fresh.set(operand, allocate(denseBytes(operand)));
      const buffer = operand.data instanceof CpuBuffer ? operand.data : fresh.get(operand);
      if (buffer) addresses.set(operand, { data: buffer.address(operand.name), byteOffset: operand.byteOffset });
    }

    runCall(library, library.cpu, call, (operand) => addresses.get(operand) as Address);

    for (const { region, copy } of copies) {
      for (const operand of region.operands) if (operand.isWritten) region.restore(operand, copy.bytes());
    }
    const results = new Map<Operand, CpuBuffer | ArrayBuffer>();
    for (const [operand, buffer] of fresh) {
      results.set(operand, staysOnDevice ? buffer : buffer.bytes().slice().buffer);
      if (staysOnDevice) temporaries.delete(buffer);
    }
    return results;
  } finally {
    for (const buffer of temporaries) buffer.destroy();
  }
}

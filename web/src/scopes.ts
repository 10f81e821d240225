// This turns WebGPU's errors into rejections.
import { AnyattnError, messageOf, WebgpuError } from "./errors.js";

const FILTERS = ["internal", "validation", "out-of-memory"] as const;

/**
 * Does `work` at once, and gives its value when WebGPU has found no fault in it. The page's own error scopes and
 * listeners see none of its errors.
 */
export async function checked<Value>(device: GPUDevice, doing: string, work: () => Value): Promise<Value> {
  for (const filter of FILTERS) device.pushErrorScope(filter);
  let value: Value | undefined;
  let thrown: unknown;
  try {
    value = work();
  } catch (error) {
    thrown = error;
  }
  // The scopes close in the reverse order. A lack of memory is named first, since invalid objects follow from it.
  const reports = FILTERS.map(() => device.popErrorScope().catch((error: unknown) => ({ message: messageOf(error) })));
  const [exhaustion, ...others] = await Promise.all(reports);
  if (thrown instanceof AnyattnError) throw thrown;
  if (exhaustion) throw new WebgpuError("out-of-memory", `WebGPU ran out of memory while ${doing}`);
  const fault = thrown === undefined ? others.find(Boolean)?.message : messageOf(thrown);
  if (fault !== undefined) throw new WebgpuError("device-error", `WebGPU failed while ${doing}: ${fault}`);
  return value as Value;
}

// These are the library's calls. docs/operation.md defines what they compute.
import { Bundle } from "./bundle.js";
import { type Arguments, readCall, snapshot } from "./call.js";
import { runOnCpu } from "./cpu.js";
import { bestDevice, requiredDevice } from "./devices.js";
import { arrayOf, isHostArray } from "./dtypes.js";
import { classOf, refuse, refuseValue } from "./errors.js";
import type { Encoder } from "./executor.js";
import { runOnGpu } from "./gpu-call.js";
import { type CallKind, loadLibrary } from "./library.js";
import type {
  BackwardOptions,
  CacheOptions,
  DataLike,
  ForwardOptions,
  Gradients,
  Output,
  Result,
  Tensor,
  TensorData,
  TensorLike,
} from "./types.js";

function readEncoder(given: unknown): Encoder | undefined {
  if (given === undefined || given === null) return undefined;
  if (given instanceof Bundle || typeof (given as GPUCommandEncoder).beginComputePass === "function") {
    return given as Encoder;
  }
  refuseValue("encoder", given, "a GPUCommandEncoder or a Bundle");
}

/** Gives the operands that the call has written, by their names. */
async function run(kind: CallKind, tensors: Arguments, options: unknown): Promise<unknown> {
  if (classOf(options) !== "Object") refuseValue("options", options, "an object");
  const positional = snapshot(tensors) as Arguments;
  const { device: named, encoder: given, ...others } = snapshot({ ...(options as object) }) as Arguments;
  const library = await loadLibrary();
  const call = readCall(library.layouts, kind, positional, others);
  const encoder = readEncoder(given);
  // An append does too little to repay copying its cache to a GPU and back.
  const device = requiredDevice(named, [...call.operands.values()]) ?? (kind === "append" ? "cpu" : await bestDevice());
  if (encoder && device === "cpu") refuse("encoder is given, so device must be the GPUDevice that made it");

  const q = call.operands.get("q")?.data;
  const staysOnDevice = !isHostArray(q);
  const allocated = await (device === "cpu"
    ? runOnCpu(library, call, staysOnDevice)
    : runOnGpu(library, device, call, staysOnDevice, encoder));

  const results: Record<string, Result> = {};
  for (const operand of call.operands.values()) {
    if (!operand.isWritten) continue;
    const { name, data, dtype, shape } = operand;
    const memory = allocated.get(operand);
    results[name] = data
      ? { ...((others[name] ?? positional[name]) as Tensor), dtype }
      : { data: memory instanceof ArrayBuffer ? arrayOf(memory, dtype, q) : (memory as TensorData), shape, dtype };
  }
  return results;
}

/**
 * Computes attention. q is (B, H, Lq, D), k is (B, Hkv, Lk, D) and v is (B, Hkv, Lk, Dv). The results lie where q does.
 * For buffers the promise is fulfilled once the work is queued, and for typed arrays once they hold the results.
 */
export function attention<Data extends TensorData>(
  q: Tensor<Data>,
  k: Tensor,
  v: Tensor,
  options: ForwardOptions = {},
): Promise<Output<DataLike<Data>>> {
  return run("forward", { q, k, v }, options) as Promise<Output<DataLike<Data>>>;
}

/** Computes the gradients of q, k and v from that of out. It needs forward's results and the same options. */
export function attentionBackward<Data extends TensorData>(
  dOut: Tensor,
  q: Tensor<Data>,
  k: Tensor,
  v: Tensor,
  out: Tensor,
  lse: Tensor,
  options: BackwardOptions = {},
): Promise<Gradients<DataLike<Data>>> {
  return run("backward", { dOut, q, k, v, out, lse }, options) as Promise<Gradients<DataLike<Data>>>;
}

/**
 * Writes each new row of k and v to its slot of the caches, which is page × page size + row, and quantises it if the
 * cache asks. A negative slot is skipped. Where the values are a view of the keys, `vCache` and `v` are null.
 */
export async function appendKv(
  kCache: Tensor,
  vCache: Tensor | null,
  k: Tensor,
  v: Tensor | null,
  slots: TensorLike,
  options: CacheOptions = {},
): Promise<void> {
  await run("append", { kCache, vCache, k, v, slots }, options);
}

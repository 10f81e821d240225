// These are the library's calls. docs/operation.md defines what they compute.
import { Bundle } from "./bundle.js";
import { type Arguments, readCall, snapshot, snapshotOptions } from "./call.js";
import { runOnCpu } from "./cpu.js";
import { bestDevice, requiredDevice } from "./devices.js";
import { arrayOf, isHostArray } from "./dtypes.js";
import { refuse, refuseValue } from "./errors.js";
import type { Encoder } from "./executor.js";
import { runOnGpu } from "./gpu-call.js";
import type { CallKind, Library } from "./library.js";
import { inTurn } from "./turns.js";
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
async function runInTurn(
  library: Library,
  kind: CallKind,
  positional: Arguments,
  { device: named, encoder: given, ...others }: Arguments,
  endTurn: () => void,
): Promise<Record<string, Result>> {
  const call = readCall(library.layouts, kind, positional, others);
  const encoder = readEncoder(given);
  // An append does too little to repay copying its cache to a GPU and back.
  const device = requiredDevice(named, [...call.operands.values()]) ?? (kind === "append" ? "cpu" : await bestDevice());
  if (encoder && device === "cpu") refuse("encoder is given, so device must be the GPUDevice that made it");

  const q = call.operands.get("q")?.data;
  const staysOnDevice = !isHostArray(q);
  const allocated = await (device === "cpu"
    ? runOnCpu(library, call, staysOnDevice)
    : runOnGpu(library, device, call, { staysOnDevice, encoder, endTurn }));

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

async function run<Results>(kind: CallKind, tensors: Arguments, options: unknown): Promise<Results> {
  const [positional, named] = [snapshot(tensors) as Arguments, snapshotOptions(options)];
  return (await inTurn((library, endTurn) => runInTurn(library, kind, positional, named, endTurn))) as Results;
}

/**
 * Computes attention. q is (B, H, Lq, D), k is (B, Hkv, Lk, D) and v is (B, Hkv, Lk, Dv). The results lie where q does.
 * For buffers the promise is fulfilled once the work is queued, and for typed arrays once they hold the results.
 */
export function attention<Data extends TensorData, Given extends TensorData = never>(
  q: Tensor<Data>,
  k: Tensor,
  v: Tensor,
  options: ForwardOptions<Given> & { lse: true | Tensor },
): Promise<Required<Output<DataLike<Data | Given>>>>;
export function attention<Data extends TensorData, Given extends TensorData = never>(
  q: Tensor<Data>,
  k: Tensor,
  v: Tensor,
  options?: ForwardOptions<Given>,
): Promise<Output<DataLike<Data | Given>>>;
export function attention(q: Tensor, k: Tensor, v: Tensor, options: ForwardOptions = {}): Promise<Output> {
  return run("forward", { q, k, v }, options);
}

/** Computes the gradients of q, k and v from that of out. It needs forward's out and lse, and the same options. */
export function attentionBackward<Data extends TensorData, Given extends TensorData = never>(
  dOut: Tensor,
  q: Tensor<Data>,
  k: Tensor,
  v: Tensor,
  out: Tensor,
  lse: Tensor,
  options: BackwardOptions<Given> = {},
): Promise<Gradients<DataLike<Data | Given>>> {
  return run("backward", { dOut, q, k, v, out, lse }, options);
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

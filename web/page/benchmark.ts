// This times forward in f32, and on a GPU unfused attention beside it.
import { attention, Bundle, type Device, download, type Tensor, upload } from "../src/index.js";
import { type Buffers, type Sizes, unfusedAttention } from "./unfused.js";

export interface Workload extends Sizes {
  name: string;
}

export interface Timing {
  workload: Workload;
  milliseconds: number;
  gigaflops: number;
  /** The CPU has no peer. */
  unfusedMilliseconds?: number;
}

/** Their scores fit the 128 MiB that any device can bind. */
export const WORKLOADS: Workload[] = [
  { name: "GPT-2, 512 tokens", heads: 12, queries: 512, keys: 512, dim: 64, causal: true },
  { name: "BERT, 512 tokens", heads: 12, queries: 512, keys: 512, dim: 64, causal: false },
  { name: "Whisper, 1500 frames", heads: 12, queries: 1500, keys: 1500, dim: 64, causal: false },
  { name: "Llama, 2048 tokens", heads: 8, queries: 2048, keys: 2048, dim: 128, causal: true },
  { name: "Llama, one token after 4096", heads: 32, queries: 1, keys: 4096, dim: 128, causal: true },
];

/** An emulated GPU would take minutes over those. */
export const SMALL_WORKLOADS: Workload[] = [
  { name: "128 tokens", heads: 2, queries: 128, keys: 128, dim: 64, causal: true },
  { name: "One token after 1024", heads: 2, queries: 1, keys: 1024, dim: 64, causal: true },
];

const ROUNDS = 5;
const ROUND_MILLISECONDS = 100;
const MOST_REPEATS = 1024;
/** The two results must agree to this, or the times compare nothing. */
const TOLERANCE = 1e-4;

/** A runner makes so many calls, and waits for them. */
type Runner = (repeats: number) => Promise<unknown>;

async function millisecondsOf(run: Runner, repeats: number): Promise<number> {
  await new Promise((resolve) => setTimeout(resolve)); // The page may paint here.
  const start = performance.now();
  await run(repeats);
  return performance.now() - start;
}

/** The runners take turns, so that a change of clock meets all alike. Each gets the median of its rounds. */
async function race(runners: Runner[]): Promise<number[]> {
  const contenders = runners.map((run) => ({ run, repeats: 1, times: [] as number[] }));
  for (const each of contenders) {
    await each.run(1);
    while (each.repeats < MOST_REPEATS && (await millisecondsOf(each.run, each.repeats)) < ROUND_MILLISECONDS / 2) {
      each.repeats *= 2;
    }
  }
  for (let round = 0; round < ROUNDS; ++round) {
    for (const { run, repeats, times } of contenders) times.push((await millisecondsOf(run, repeats)) / repeats);
  }
  return contenders.map(({ times }) => times.sort((first, second) => first - second)[ROUNDS >> 1] as number);
}

function onGpu(device: GPUDevice, encode: (encoder: GPUCommandEncoder) => void): Runner {
  return (repeats) => {
    const encoder = device.createCommandEncoder();
    for (let repeat = 0; repeat < repeats; ++repeat) encode(encoder);
    device.queue.submit([encoder.finish()]);
    return device.queue.onSubmittedWorkDone();
  };
}

async function requireAgreement(device: GPUDevice, first: Tensor, second: Tensor): Promise<void> {
  const { data: ours } = await download<Float32Array>(device, first);
  const { data: theirs } = await download<Float32Array>(device, second);
  const at = ours.findIndex((value, index) => !(Math.abs(value - (theirs[index] as number)) <= TOLERANCE));
  if (at >= 0) throw new Error(`element ${at} is ${ours[at]}, but unfused attention gives ${theirs[at]}`);
}

export async function time(device: Device, workload: Workload): Promise<Timing> {
  const { heads, queries, keys, dim, causal } = workload;
  const owned: { destroy(): void }[] = [];
  const random = async (rows: number) => {
    const data = new Float32Array(heads * rows * dim).map(() => 4 * Math.random() - 2);
    const tensor = await upload(device, { data, shape: [1, heads, rows, dim] });
    owned.push(tensor.data);
    return tensor;
  };
  const timing = ([milliseconds = Number.NaN, unfusedMilliseconds]: number[]): Timing => {
    const pairs = queries * keys - (causal ? (queries * (queries - 1)) / 2 : 0);
    const gigaflops = (4e-6 * heads * pairs * dim) / milliseconds;
    return { workload, milliseconds, gigaflops, ...(unfusedMilliseconds && { unfusedMilliseconds }) };
  };
  try {
    const [q, k, v] = [await random(queries), await random(keys), await random(keys)];
    const encoder = device === "cpu" ? undefined : new Bundle();
    const { out } = await attention(q, k, v, { device, causal, encoder });
    owned.push(out.data);
    if (device === "cpu" || !encoder) {
      const run: Runner = async (repeats) => {
        for (let repeat = 0; repeat < repeats; ++repeat) await attention(q, k, v, { causal, out });
      };
      return timing(await race([run]));
    }
    const theirs = await random(queries);
    const scores = device.createBuffer({ size: 4 * heads * queries * keys, usage: GPUBufferUsage.STORAGE });
    owned.push(scores);
    const buffers = { q: q.data, k: k.data, v: v.data, out: theirs.data, scores } as Record<keyof Buffers, GPUBuffer>;
    const unfused = await unfusedAttention(device, workload, buffers);
    const times = await race([onGpu(device, (each) => encoder.encode(each)), onGpu(device, unfused)]);
    await requireAgreement(device, out, theirs);
    return timing(times);
  } finally {
    for (const each of owned) each.destroy();
  }
}

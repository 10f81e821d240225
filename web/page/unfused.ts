// This is the benchmark's peer: attention in three dispatches that store the scores, as a framework's matrix product and
// softmax do. It takes row-major f32, and lengths and head dims that are multiples of 4.

/** A group of 16 × 16 threads makes a tile of 64 × 64, each thread 4 × 4 of it, through shared memory. */
const PRODUCT = `
override M: u32; override N: u32; override K: u32;
override TRANSPOSES_B: bool;
@group(0) @binding(0) var<storage, read> a: array<vec4f>;
@group(0) @binding(1) var<storage, read> b: array<vec4f>;
@group(0) @binding(2) var<storage, read_write> c: array<vec4f>;
var<workgroup> a_tile: array<vec4f, 256>;
var<workgroup> b_tile: array<vec4f, 256>;

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
  let head = group.z;
  let first_row = 64 * group.y;
  let first_column = 64 * group.x;
  let x = thread % 16;
  let y = thread / 16;
  var sums = mat4x4f();
  for (var depth = 0u; depth < K; depth += 16) {
    let line = thread / 4;
    let step = depth + 4 * (thread % 4);
    a_tile[thread] = select(vec4f(), a[((head * M + min(first_row + line, M - 1)) * K + min(step, K - 4)) / 4], step < K);
    if (TRANSPOSES_B) {
      b_tile[thread] = b[((head * N + min(first_column + line, N - 1)) * K + min(step, K - 4)) / 4];
    } else {
      b_tile[thread] = b[((head * K + min(depth + y, K - 1)) * N + min(first_column + 4 * x, N - 4)) / 4];
    }
    workgroupBarrier();
    for (var part = 0u; part < 4; part++) {
      let rows = 16 * y + part;
      var block: mat4x4f;
      if (TRANSPOSES_B) {
        let at = 16 * x + part;
        block = transpose(mat4x4f(b_tile[at], b_tile[at + 4], b_tile[at + 8], b_tile[at + 12]));
      } else {
        let at = 64 * part + x;
        block = mat4x4f(b_tile[at], b_tile[at + 16], b_tile[at + 32], b_tile[at + 48]);
      }
      sums += block * mat4x4f(a_tile[rows], a_tile[rows + 4], a_tile[rows + 8], a_tile[rows + 12]);
    }
    workgroupBarrier();
  }
  for (var index = 0u; index < 4; index++) {
    let row = first_row + 4 * y + index;
    let column = first_column + 4 * x;
    if (row < M && column < N) { c[((head * M + row) * N + column) / 4] = sums[index]; }
  }
}`;

/**
 * One query would fill a 64th of those tiles, so it has products of a vector and a matrix. A group is 8 rows of 32 threads,
 * each row on one key at a time.
 */
const VECTOR_PRODUCT = `
override N: u32; override K: u32;
override TRANSPOSES_B: bool;
@group(0) @binding(0) var<storage, read> a: array<f32>;
@group(0) @binding(1) var<storage, read> b: array<vec4f>;
@group(0) @binding(2) var<storage, read_write> c: array<f32>;
var<workgroup> parts: array<vec4f, 256>;

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
  let head = group.z;
  let x = thread % 32;
  let y = thread / 32;
  var sum = vec4f();
  if (TRANSPOSES_B) {
    let key = min(8 * group.x + y, N - 1);
    for (var depth = 4 * x; depth < K; depth += 128) {
      let at = head * K + depth;
      sum += vec4f(a[at], a[at + 1], a[at + 2], a[at + 3]) * b[((head * N + key) * K + depth) / 4];
    }
  } else {
    let column = min(128 * group.x + 4 * x, N - 4);
    for (var key = y; key < K; key += 8) { sum += a[head * K + key] * b[((head * K + key) * N + column) / 4]; }
  }
  parts[thread] = sum;
  workgroupBarrier();
  var total = vec4f();
  if (TRANSPOSES_B && thread < 8 && 8 * group.x + thread < N) {
    for (var part = 0u; part < 32; part++) { total += parts[32 * thread + part]; }
    c[head * N + 8 * group.x + thread] = dot(total, vec4f(1));
  } else if (!TRANSPOSES_B && thread < 128 && 128 * group.x + thread < N) {
    for (var part = 0u; part < 8; part++) { total += parts[32 * part + thread / 4]; }
    c[head * N + 128 * group.x + thread] = total[thread % 4];
  }
}`;

/** A group scales and masks one row of scores, and turns it into weights in place. */
const SOFTMAX = `
override M: u32; override N: u32;
override SCALE: f32; override CAUSAL: bool;
@group(0) @binding(0) var<storage, read_write> s: array<vec4f>;
var<workgroup> parts: array<f32, 64>;

fn reduce(thread: u32, value: f32, is_max: bool) -> f32 {
  workgroupBarrier();
  parts[thread] = value;
  for (var half = 32u; half > 0; half /= 2) {
    workgroupBarrier();
    if (thread < half) {
      parts[thread] = select(parts[thread] + parts[thread + half], max(parts[thread], parts[thread + half]), is_max);
    }
  }
  return workgroupUniformLoad(&parts[0]);
}

fn scores(row: u32, start: u32, index: u32) -> vec4f {
  let is_hidden = vec4(CAUSAL) & (4 * index + vec4u(0, 1, 2, 3) > vec4(row + N - M));
  return select(SCALE * s[start + index], vec4f(-1e30), is_hidden);
}

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
  let start = (group.y * M + group.x) * N / 4;
  var most = vec4f(-1e30);
  for (var index = thread; index < N / 4; index += 64) { most = max(most, scores(group.x, start, index)); }
  let top = reduce(thread, max(max(most.x, most.y), max(most.z, most.w)), true);
  var sum = 0.0;
  for (var index = thread; index < N / 4; index += 64) { sum += dot(exp(scores(group.x, start, index) - top), vec4f(1)); }
  let total = reduce(thread, sum, false);
  for (var index = thread; index < N / 4; index += 64) { s[start + index] = exp(scores(group.x, start, index) - top) / total; }
}`;

export interface Sizes {
  heads: number;
  queries: number;
  keys: number;
  dim: number;
  causal: boolean;
}

export type Buffers = Record<"q" | "k" | "v" | "scores" | "out", GPUBuffer>;

/** Gives a function that encodes the three dispatches. */
export async function unfusedAttention(
  device: GPUDevice,
  { heads, queries, keys, dim, causal }: Sizes,
  { q, k, v, scores, out }: Buffers,
): Promise<(encoder: GPUCommandEncoder) => void> {
  const stage = async (code: string, constants: Record<string, number>, buffers: GPUBuffer[], grid: number[]) => {
    const compute = { module: device.createShaderModule({ code }), entryPoint: "main", constants };
    const pipeline = await device.createComputePipelineAsync({ layout: "auto", compute });
    const entries = buffers.map((buffer, binding) => ({ binding, resource: { buffer } }));
    const bindGroup = device.createBindGroup({ layout: pipeline.getBindGroupLayout(0), entries });
    return { pipeline, bindGroup, grid: grid as [number, number, number] };
  };
  const product = (N: number, K: number, transposes: boolean, buffers: GPUBuffer[]) => {
    const constants = { N, K, TRANSPOSES_B: Number(transposes) };
    if (queries === 1)
      return stage(VECTOR_PRODUCT, constants, buffers, [Math.ceil(N / (transposes ? 8 : 128)), 1, heads]);
    return stage(PRODUCT, { ...constants, M: queries }, buffers, [Math.ceil(N / 64), Math.ceil(queries / 64), heads]);
  };
  const stages = await Promise.all([
    product(keys, dim, true, [q, k, scores]),
    stage(SOFTMAX, { M: queries, N: keys, SCALE: dim ** -0.5, CAUSAL: Number(causal) }, [scores], [queries, heads, 1]),
    product(dim, keys, false, [scores, v, out]),
  ]);
  return (encoder) => {
    const pass = encoder.beginComputePass();
    for (const { pipeline, bindGroup, grid } of stages) {
      pass.setPipeline(pipeline);
      pass.setBindGroup(0, bindGroup);
      pass.dispatchWorkgroups(...grid);
    }
    pass.end();
  };
}

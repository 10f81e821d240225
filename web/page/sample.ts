// These are the conformance cases that the page runs. Each makes the GPU's driver compile other pipelines.

/** An emulated GPU takes many seconds over each pipeline, so it gets only these. */
export const SMALL_SAMPLE: string[] = ["founding/causal-128/f32", "decode/group-1-q1/f32", "append/q8_0/f32"];

export const SAMPLE: string[] = [
  ...SMALL_SAMPLE,
  "founding/cache/f16",
  "option/packed-d128/bf16",
  "freed/q40-left-511-options/f32",
  "huge-bias/1e9/f32",
  "paged/size-16-q1/bf16",
  "paged/size-16-q70/f16",
  "decode/long/f16",
  "mixed/small-paged/bf16",
  "quantised/q8_0-d64-q1/bf16",
  "quantised/q4_0-d128-q70/f32",
  "quantised/e4m3-d96-q1/f16",
  "top-k/sorted-q1/f32",
  "ranges/tree-7/f32",
  "block-mask/neighbourhood/f32",
  "relative/r7/f32",
  "bad-index/kv-lengths/f32",
];

// These are programs that a user might write. Each runs on the CPU in Node, and on WebGPU in Chromium.
// SwiftShader takes many seconds over a pipeline, so they keep to one kind of prefill and a few of decode.
import { expectClose, expectEqual, expectRejection, random, reference } from "./reference.js";

const [HEADS, KV_HEADS, ROWS, DIM] = [4, 2, 37, 32];
const shows = (i, j) => i === j || (i + 2 * j) % 5 !== 0;
const sees = (i, j) => j <= i && j >= i - 20 && shows(i, j);
const mask = Array.from({ length: ROWS }, (_, i) => Array.from({ length: ROWS }, (_, j) => shows(i, j)));
const OPTIONS = { causal: true, window: [20, null], mask };

function prefill() {
  const [q, k, v, dOut] = [HEADS, KV_HEADS, KV_HEADS, HEADS].map((heads, seed) => random([1, heads, ROWS, DIM], seed));
  return { q, k, v, dOut, expected: reference(q, k, v, dOut, sees) };
}

/** One query of three heads has an lse of 12 bytes, which is no whole vector. */
export function decode(keys = 50) {
  const [q, k, v] = [random([1, 3, 1, DIM], 1), random([1, 1, keys, DIM], 2), random([1, 1, keys, DIM], 3)];
  return { q, k, v, expectedWith: (length) => reference(q, k, v, q, (_, j) => j < length) };
}

/** Gives q, k and v as views of one projection of shape (1, ROWS, HEADS + 2 × KV_HEADS, DIM). */
function fused(data) {
  const strides = [0, DIM, (HEADS + 2 * KV_HEADS) * DIM, 1];
  const view = (first, heads) => ({
    data,
    dtype: "f32",
    shape: [1, heads, ROWS, DIM],
    strides,
    byteOffset: 4 * first * DIM,
  });
  return [view(0, HEADS), view(HEADS, KV_HEADS), view(HEADS + KV_HEADS, KV_HEADS)];
}

function interleaved(tensors) {
  const rows = Array.from({ length: ROWS }, (_, row) =>
    tensors.flatMap(({ data }) => [...data].filter((_, index) => Math.floor(index / DIM) % ROWS === row)),
  );
  return Float32Array.from(rows.flat());
}

export const SCENARIOS = {
  async "both passes take typed arrays, with grouped heads, a window and a mask"(anyattn, device) {
    const { q, k, v, dOut, expected } = prefill();
    const { out, lse } = await anyattn.attention(q, k, v, { ...OPTIONS, device, lse: true });
    const gradients = await anyattn.attentionBackward(dOut, q, k, v, out, lse, { ...OPTIONS, device });
    expectEqual([out.data.constructor.name, out.dtype, out.shape], ["Float32Array", "f32", q.shape]);
    expectEqual(
      [lse.shape, Object.keys(gradients)],
      [
        [1, HEADS, ROWS],
        ["dq", "dk", "dv"],
      ],
    );
    for (const [name, { data }] of Object.entries({ out, lse, ...gradients })) expectClose(name, data, expected[name]);
  },

  async "q, k and v may share one buffer, and their gradients another"(anyattn, device) {
    const { q, k, v, dOut, expected } = prefill();
    const qkv = await anyattn.upload(device, interleaved([q, k, v]));
    const dqkv = await anyattn.upload(device, new Float32Array(qkv.shape[0]));
    const { out, lse } = await anyattn.attention(...fused(qkv.data), { ...OPTIONS, device, lse: true });
    const [dq, dk, dv] = fused(dqkv.data);
    await anyattn.attentionBackward(dOut, ...fused(qkv.data), out, lse, { ...OPTIONS, device, dq, dk, dv });
    for (const [name, tensor] of Object.entries({ out, lse, dq, dk, dv })) {
      expectClose(name, (await anyattn.download(device, tensor)).data, expected[name]);
    }
    for (const { data } of [qkv, dqkv, out, lse]) data.destroy();
  },

  async "results go into interleaved views of a typed array, and leave its gaps alone"(anyattn, device) {
    const { q, k, v, dOut, expected } = prefill();
    const views = fused(interleaved([q, k, v]));
    const { out, lse } = await anyattn.attention(...views, { ...OPTIONS, device, lse: true });
    const all = new Float32Array(views[0].data.length + 3).fill(7).subarray(3);
    const [dq, gap, dv] = fused(all);
    const { dk } = await anyattn.attentionBackward(dOut, ...views, out, lse, { ...OPTIONS, device, dq, dv });
    for (const [name, tensor] of Object.entries({ dq, dk, dv })) {
      expectClose(name, (await anyattn.download(device, tensor)).data, expected[name]);
    }
    expectEqual([...new Set((await anyattn.download(device, gap)).data)], [7]);
  },

  async "a paged f16 cache grows by appendKv, in calls that are not awaited"(anyattn, device) {
    const [pageSize, pageTable, keys] = [4, [[3, 0, 2]], 10];
    const rounded = async (tensor) => anyattn.convert(await anyattn.convert(tensor, "f16"), "f32");
    const [q, k, v] = await Promise.all(["q", "k", "v"].map((name) => rounded(decode(keys)[name])));
    const empty = {
      data: new Uint16Array(4 * pageSize * DIM).fill(0xffff),
      dtype: "f16",
      shape: [4, 1, pageSize, DIM],
    };
    const [kCache, vCache] = [await anyattn.upload(device, empty), await anyattn.upload(device, empty)];
    const kvLengths = [0];
    const steps = [];
    for (let key = 0; key < keys; ++key) {
      const row = ({ data }) => ({ data: data.subarray(key * DIM, (key + 1) * DIM), shape: [1, 1, 1, DIM] });
      const slot = pageTable[0][Math.floor(key / pageSize)] * pageSize + (key % pageSize);
      kvLengths[0] = key + 1;
      steps.push(anyattn.appendKv(kCache, vCache, row(k), row(v), [[slot]], { device }));
      steps.push(anyattn.attention(q, kCache, vCache, { device, pageTable, kvLengths }));
    }
    for (const [key, { out }] of (await Promise.all(steps)).filter(Boolean).entries()) {
      expectClose(`step ${key}`, out.data, reference(q, k, v, q, (_, j) => j <= key).out, 4e-3);
    }
    for (const { data } of [kCache, vCache]) data.destroy();
  },

  async "appendKv writes a cache in a typed array"(anyattn, device) {
    const cache = { data: new Float32Array(8), shape: [1, 1, 4, 2] };
    const row = (...values) => ({ data: Float32Array.from(values), shape: [1, 1, 1, 2] });
    await Promise.all([
      anyattn.appendKv(cache, null, row(1, 2), null, [[2]], { device }),
      anyattn.appendKv(cache, null, row(3, 4), null, [[0]], { device }),
      anyattn.appendKv(cache, null, row(5, 6), null, [[-1]], { device }),
    ]);
    expectEqual([...cache.data], [3, 4, 0, 0, 1, 2, 0, 0]);
  },

  async "a call waits for an earlier one on another device, and for a transfer"(anyattn, device) {
    const { q, k, v } = decode();
    const out = { data: new Float32Array(3 * DIM), shape: q.shape };
    const zeros = { data: new Float32Array(DIM), shape: [1, 1, 1, DIM] };
    const [, copy] = await Promise.all([
      anyattn.attention(q, k, v, { device, out }),
      anyattn.convert(out, "f32"),
      anyattn.appendKv(k, v, zeros, zeros, [[0]]),
    ]);
    expectClose("out", copy.data, decode().expectedWith(50).out);
  },

  async "there is an lse only on request"(anyattn, device) {
    const { q, k, v } = decode();
    const { out, ...others } = await anyattn.attention(q, k, v, { device });
    expectEqual(others, {});
    const backward = anyattn.attentionBackward(q, q, k, v, out, others.lse, { device });
    await expectRejection(backward, "invalid-argument", "lse is missing; attention gives it with the option lse: true");
  },

  async "results have the shapes of the layout, and may be empty"(anyattn, device) {
    const { q, k, v, expectedWith } = decode();
    const swapped = [q, k, v].map(({ data, shape: [, heads, rows] }) => ({ data, shape: [1, rows, heads, DIM] }));
    const { out, lse } = await anyattn.attention(...swapped, { device, layout: "bshd", lse: true });
    expectEqual(`${out.shape} ${lse.shape}`, "1,1,3,32 1,3,1");
    expectClose("out", out.data, expectedWith(50).out);
    const none = await anyattn.attention({ data: new Float32Array(), shape: [1, 3, 0, DIM] }, k, v, { device });
    expectEqual([none.out.shape, none.out.data.length], [[1, 3, 0, DIM], 0]);
  },

  async "the library's refusals arrive in its own words, and write nothing"(anyattn, device) {
    const { q, k, v } = decode();
    const out = { data: new Float32Array(3 * DIM).fill(7), shape: q.shape };
    const refuses = (message, options, tensors = [q, k, v]) =>
      expectRejection(anyattn.attention(...tensors, { device, out, ...options }), "invalid-argument", message);
    const twoHeads = { data: k.data, shape: [1, 2, 25, DIM] };
    await refuses("k has 2 heads, which does not divide q's 3", {}, [q, twoHeads, twoHeads]);
    await refuses(/^q has shape \(96\), but needs 4 axes/, {}, [q.data, k, v]);
    await refuses(/^kv_lengths.* 51/, { kvLengths: [51] });
    await refuses(/^page_table.* 1/, { pageTable: [[1]] });
    await refuses("out and q are the same memory, but an output needs its own", { out: q });
    await refuses(/^kernel is "quick", but \w+ has only/, { kernel: "quick" });
    expectEqual([...new Set(out.data)], [7]);
    const resident = await anyattn.upload(device, k);
    const inside = { ...resident, shape: q.shape, byteOffset: 64 };
    await refuses("out overlaps k, but an output needs its own memory", { out: inside }, [q, resident, v]);
    resident.data.destroy();
    const append = anyattn.appendKv(k, null, { data: new Float32Array(DIM), shape: [1, 1, 1, DIM] }, null, [[50]], {
      device,
    });
    await expectRejection(append, "invalid-argument", "slots holds 50, but k_cache has only 50 slots");
  },
};

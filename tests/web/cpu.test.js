// These tests run the installed package in Node, where it has only the CPU.
import assert from "node:assert/strict";
import { join, relative } from "node:path";
import { test } from "node:test";
import { pathToFileURL } from "node:url";
import { IS_FULL, PACKAGE, SITE } from "./installed.js";
import { expectClose, expectRejection, random, reference } from "./reference.js";
import { decode, SCENARIOS } from "./scenarios.js";

const anyattn = await import(pathToFileURL(join(PACKAGE, "dist/index.js")));
const { Kit } = await import(pathToFileURL(join(SITE, "page/kit.js")));
const { SAMPLE } = await import(pathToFileURL(join(SITE, "page/sample.js")));
const { q, k, v, expectedWith } = decode();

test("a missing module is named, and the next call tries again", async () => {
  await expectRejection(anyattn.load("file:///absent/anyattn.wasm"), "device-unavailable", /absent.* did not load/);
  await anyattn.load(relative(".", join(PACKAGE, "dist/anyattn.wasm")));
});

for (const [name, scenario] of Object.entries(SCENARIOS)) test(name, () => scenario(anyattn, "cpu"));

test("the CPU is the default", async () => {
  assert.equal(await anyattn.bestDevice(), "cpu");
  expectClose("out", (await anyattn.attention(q, k, v)).out.data, expectedWith(50).out);
});

test(`${IS_FULL ? "all" : "a sample of the"} conformance cases pass`, async () => {
  const kit = await Kit.load(anyattn);
  const cases = [
    ...SAMPLE.map((name) => kit.named(name)),
    ...kit.cases.filter(({ number }) => IS_FULL || number % 13 === 0),
  ];
  assert.ok(cases.length > 200);
  const faults = [];
  for (const spec of cases) {
    for (const verdict of await kit.check(spec, "cpu"))
      faults.push(...verdict.faults.map((each) => `${spec.name}: ${each}`));
  }
  assert.deepEqual(faults, []);
});

test("the kit finds a wrong result", async () => {
  const attention = (q, k, v, options) => anyattn.attention(q, k, v, { ...options, scale: 0.126 });
  const kit = await Kit.load({ ...anyattn, attention });
  const [verdict] = await kit.check(kit.named("founding/causal-64/f32"), "cpu");
  assert.match(verdict.faults[0], /^out: \d+ of \d+ wrong/);
  assert.ok(verdict.worstRatio > 1 && verdict.largestError > 1e-3);
});

test("bias and sinks get gradients as asked", async () => {
  const options = { bias: random([3, 1, 50], 4), sinks: [0, 1, 2] };
  const { out, lse } = await anyattn.attention(q, k, v, { ...options, lse: true });
  const backward = (more) => anyattn.attentionBackward(q, q, k, v, out, lse, { ...options, ...more });
  assert.deepEqual(Object.keys(await backward({})), ["dq", "dk", "dv", "dsinks"]);
  assert.deepEqual(Object.keys(await backward({ dbias: true, dsinks: false })), ["dq", "dk", "dv", "dbias"]);
  // Adding a constant to a row's bias and its sink changes nothing, so their gradients cancel.
  const { dbias, dsinks } = await backward({ dbias: true });
  const sums = [0, 1, 2].map(
    (head) => -dbias.data.subarray(50 * head, 50 * head + 50).reduce((sum, each) => sum + each),
  );
  expectClose("dsinks", dsinks.data, sums);
  assert.ok(sums.some((sum) => Math.abs(sum) > 1e-3));
});

test("key ranges and a block mask hide the keys that they leave out", async () => {
  const keyRanges = [30, 99, -1, 4];
  const blockPatterns = [Array(64).fill([0x55555555, -1])];
  for (const [options, sees] of [
    [{ keyRanges }, (_, j) => j < 4 || j >= 30],
    [{ blockMask: [[0]], blockPatterns }, (_, j) => j % 2 === 0 || j >= 32],
  ]) {
    const { out, lse } = await anyattn.attention(q, k, v, { ...options, lse: true });
    const gradients = await anyattn.attentionBackward(q, q, k, v, out, lse, options);
    const expected = reference(q, k, v, q, sees);
    for (const [name, { data }] of Object.entries({ out, lse, ...gradients })) expectClose(name, data, expected[name]);
  }
  await expectRejection(anyattn.attention(q, k, v, { blockMask: [[0]] }), "invalid-argument", /^block_mask holds 0/);
});

test("a relative bias is the bias that it spreads out to, and gets a gradient", async () => {
  // The query stands at key 10, and the 99 columns reach every key without clamping.
  const relativeBias = random([3, 99], 4);
  const ofKeys = (data) => Float32Array.from([0, 1, 2].flatMap((h) => [...data.subarray(99 * h + 39, 99 * h + 89)]));
  const both = async (options, more) => {
    const { out, lse } = await anyattn.attention(q, k, v, { ...options, lse: true });
    return { out, ...(await anyattn.attentionBackward(q, q, k, v, out, lse, { ...options, ...more })) };
  };
  const dense = await both({ bias: { data: ofKeys(relativeBias.data), shape: [3, 1, 50] } }, { dbias: true });
  const { out, dRelativeBias } = await both({ relativeBias, qOffset: 10 });
  expectClose("out", out.data, dense.out.data);
  assert.deepEqual(dRelativeBias.shape, [3, 99]);
  expectClose("dRelativeBias", ofKeys(dRelativeBias.data), dense.dbias.data);
  assert.deepEqual(Object.keys(await both({ relativeBias }, { dRelativeBias: false })), ["out", "dq", "dk", "dv"]);
  await expectRejection(both({}, { dRelativeBias: true }), "invalid-argument", /relativeBias is missing$/);
});

test("a varlen batch has its heads first in lse", async () => {
  const varlen = [q, k, v].map(({ data, shape: [, heads, rows, dim] }) => ({ data, shape: [rows, heads, dim] }));
  const { out, lse } = await anyattn.attention(...varlen, {
    cuSeqlensQ: Int32Array.of(0, 1),
    cuSeqlensK: [0, 50],
    lse: true,
  });
  assert.equal(`${out.shape} ${lse.shape}`, "1,3,32 3,1");
  expectClose("out", out.data, expectedWith(50).out);
});

test("a Float16Array gives a Float16Array", async () => {
  const halves = [q, k, v].map(({ data, shape }) => ({ data: Float16Array.from(data), shape }));
  const { out, lse } = await anyattn.attention(...halves, { lse: true });
  assert.deepEqual([out.data.constructor, out.dtype, lse.data.constructor], [Float16Array, "f16", Float32Array]);
  expectClose("out", out.data, expectedWith(50).out, 1e-2);
});

test("a seed may be a number, a bigint or a tensor", async () => {
  const dropped = async (seed) => (await anyattn.attention(q, k, v, { dropout: 0.5, seed })).out.data;
  for (const seed of [-3n, 2n ** 64n - 3n, BigInt64Array.of(-3n), [-3]])
    assert.deepEqual(await dropped(seed), await dropped(-3));
  assert.notDeepEqual(await dropped(4), await dropped(-3));
});

test("options may be inherited, or getters of a class", async () => {
  class Options {
    get kvLengths() {
      return [7];
    }
    describe() {}
  }
  for (const options of [new Options(), Object.create({ kvLengths: [7] })])
    expectClose("out", (await anyattn.attention(q, { ...k, name: "keys" }, v, options)).out.data, expectedWith(7).out);
});

test("uploaded bytes serve as a mask, but a list cannot be uploaded", async () => {
  const mask = await anyattn.upload("cpu", new Uint8Array(50).fill(1, 0, 7));
  expectClose("out", (await anyattn.attention(q, k, v, { mask })).out.data, expectedWith(7).out);
  await expectRejection(anyattn.upload("cpu", [7]), "invalid-argument", /since a list has no dtype$/);
});

const BAD_OPTIONS = [
  [{ kv_lengths: [1] }, "attention has no option kv_lengths; it has kvLengths"],
  [{ dq: q }, "attention has no option dq"],
  [{ q }, "attention has no option q"],
  [{ causal: "false" }, 'causal is "false", but must be true or false'],
  [{ qOffset: 1.5 }, "qOffset is 1.5, but must be a 32-bit integer"],
  [{ scale: "1" }, 'scale is "1", but must be a number'],
  [{ kScale: 0 }, "kScale is 0, but must be positive"],
  [{ layout: "toString" }, 'layout is "toString", but must be "bhsd" or "bshd"'],
  [{ window: 8 }, "window is 8, but must be [left, right]"],
  [{ dropout: 0.1 }, "dropout is 0.1, but there is no seed; backward needs the one forward had"],
  [{ seed: 2n ** 64n }, "seed is 18446744073709551616n, but must be a safe integer or a bigint of 64 bits"],
  [{ qOffset: 1n }, "qOffset is 1n, but must be a 32-bit integer"],
  [{ kvLengths: [2 ** 32 + 1] }, "an element of kvLengths is 4294967297, but must be a 32-bit integer"],
  [{ kvLengths: [[1], [1, 2]] }, "kvLengths's rows differ in length"],
  [{ mask: [0, -Infinity] }, "an element of mask is 0, but must be true or false"],
  [{ out: [0] }, "out is [0], but must be a tensor, such as { data, shape }"],
  [{ device: "cuda" }, 'device is "cuda", but must be a GPUDevice or "cpu"'],
  [{ encoder: new anyattn.Bundle() }, "encoder is given, so device must be the GPUDevice that made it"],
  [true, "options is true, but must be an object"],
];
const BAD_TENSORS = [
  [undefined, "k is missing"],
  [{ data: [1], shape: [1] }, "k.data is [1], but must be a typed array, a GPUBuffer or a CpuBuffer"],
  [{ ...k, data: Float64Array.from(k.data) }, "k.dtype is missing, and a Float64Array implies none"],
  [{ ...k, dtype: "f16" }, "k is f16, which a Float32Array cannot hold"],
  [{ ...k, dtype: "float32" }, /^k.dtype is "float32", but must be one of f32, /],
  [{ data: k.data }, "k.shape is undefined, but must be a list of integers, none negative"],
  [{ ...k, shape: [1, 1, 1, 50, 32] }, "k has more than the 4 axes that a tensor may have"],
  [{ ...k, shape: [1, 1, 51, 32] }, "k is f32 (1, 1, 51, 32) and takes bytes 0 to 6528, but its Float32Array has 6400"],
  [{ ...k, shape: [1, 1, 49, 32] }, /takes bytes 0 to 6272, but its Float32Array has 6400/],
  [{ ...k, strides: [0, 0, -32, 1] }, /takes bytes -6272 to 128/],
  [{ ...k, strides: [32, 1] }, "k has 4 axes, but 2 strides"],
  [{ ...k, stride: [0, 0, 1, 50] }, "k has a member stride, but only strides and byteOffset can place its elements"],
  [{ ...k, offset: 32 }, /^k has a member offset/],
  [{ ...k, byteOffset: 2 }, "k.byteOffset is 2, but must be a multiple of 4, and not negative"],
];

for (const [options, message] of BAD_OPTIONS) {
  test(`refusal: ${message}`, () => expectRejection(anyattn.attention(q, k, v, options), "invalid-argument", message));
}
for (const [tensor, message] of BAD_TENSORS) {
  test(`refusal: ${message}`, () => expectRejection(anyattn.attention(q, tensor, v), "invalid-argument", message));
}

test("a destroyed buffer is refused", async () => {
  const resident = await anyattn.upload("cpu", k);
  resident.data.destroy();
  resident.data.destroy();
  await expectRejection(anyattn.attention(q, resident, v), "invalid-argument", "k has been destroyed");
});

test("an array that has been transferred is refused", async () => {
  const data = k.data.slice();
  data.buffer.transfer();
  await expectRejection(anyattn.attention(q, { ...k, data }, v), "invalid-argument", /but its Float32Array has 0$/);
});

test("a lack of memory rejects the call, and the next one works", async () => {
  const huge = { data: q.data, shape: [2 ** 24, 3, 1, 32], strides: [0, 32, 0, 1] };
  const keys = { data: k.data, shape: [2 ** 24, 1, 50, 32], strides: [0, 0, 32, 1] };
  await expectRejection(anyattn.attention(huge, keys, keys), "out-of-memory", "cpu cannot allocate 6442450944 bytes");
  await expectRejection(anyattn.upload("cpu", { ...huge, shape: [2 ** 48, 3, 1, 32] }), "out-of-memory", /length/);
  expectClose("out", (await anyattn.attention(q, k, v)).out.data, expectedWith(50).out);
});

// The allocator reuses what is freed, so a leak of even a few bytes for each call would move a large block.
test("10,000 calls, good and refused, leak nothing", async () => {
  const fresh = await import(pathToFileURL(join(SITE, "src/index.js")));
  const addressOfLargeBlock = async () => {
    const { data } = await fresh.upload("cpu", new Uint8Array(1 << 24));
    const address = data.address();
    data.destroy();
    return address;
  };
  const addresses = [];
  for (const calls of [100, 10_000]) {
    for (let call = 0; call < calls; ++call) {
      await fresh.attention(q, k, v, { kvLengths: [call % 60], kernel: "portable" }).catch((error) => {
        assert.ok(call % 60 > 50, error);
      });
    }
    addresses.push(await addressOfLargeBlock());
  }
  assert.ok(Math.abs(addresses[1] - addresses[0]) < 10_000, `${addresses}`);
});

// These programs need WebGPU. They use decode's pipelines alone, which are quick to compile.
import { expectClose, expectEqual, expectRejection } from "./reference.js";
import { decode } from "./scenarios.js";

const { q, k, v, expectedWith } = decode();
const ROW = { data: q.data.slice(0, 32), shape: [1, 1, 1, 32] };

export async function newDevice(descriptor) {
  return (await navigator.gpu.requestAdapter()).requestDevice(descriptor);
}

/** Gives a tensor in a buffer of the page's own, which has no spare bytes and only the usages that are asked for. */
function own(device, { data, shape }, usage = GPUBufferUsage.STORAGE) {
  const buffer = device.createBuffer({ size: data.byteLength, usage, mappedAtCreation: true });
  new data.constructor(buffer.getMappedRange()).set(data);
  buffer.unmap();
  return { data: buffer, shape, dtype: data instanceof Int32Array ? "i32" : "f32" };
}

function results(device) {
  const usage = GPUBufferUsage.STORAGE | GPUBufferUsage.COPY_SRC;
  const zeros = (...shape) => own(device, { data: new Float32Array(shape.reduce((a, b) => a * b)), shape }, usage);
  return { out: zeros(...q.shape), lse: zeros(1, 3, 1) };
}

/** Calls `watch` with the arguments and the result of each call of the method, until the returned function is called. */
function spy(object, method, watch) {
  const original = object[method];
  object[method] = function (...values) {
    const result = original.apply(this, values);
    watch(values, result, this);
    return result;
  };
  return () => {
    object[method] = original;
  };
}

/** Keeps the set of the buffers that are made from now on and not destroyed. */
function liveBuffers(device) {
  const live = new Set();
  const stops = [
    spy(device, "createBuffer", (_, buffer) => live.add(buffer)),
    spy(GPUBuffer.prototype, "destroy", (_, __, buffer) => live.delete(buffer)),
  ];
  return { live, stop: () => stops.map((stop) => stop()) };
}

async function expectResults(anyattn, device, tensors, length) {
  for (const [name, tensor] of Object.entries(tensors)) {
    expectClose(name, (await anyattn.download(device, tensor)).data, expectedWith(length)[name]);
  }
}

/** The device claims to be hardware, whose kernels get the self-test. `edit` changes each program's source. */
async function deviceWithCompiler(edit) {
  const device = await newDevice();
  const compiled = [];
  Object.defineProperty(device, "adapterInfo", { value: { vendor: "a vendor", isFallbackAdapter: false } });
  device.createShaderModule = ({ label, code }) => {
    compiled.push(label);
    return GPUDevice.prototype.createShaderModule.call(device, { code: edit(code, label) });
  };
  return { device, compiled };
}

export const GPU_SCENARIOS = {
  async "a page's own buffers are bound in place, and pipelines compile asynchronously"(anyattn, device) {
    const inputs = [q, k, v].map((tensor) => own(device, tensor));
    const outputs = results(device);
    const bound = new Set();
    const stops = [
      spy(device, "createBindGroup", ([{ entries }]) => entries.map(({ resource }) => bound.add(resource.buffer))),
      spy(device, "createComputePipeline", () => expectEqual("compiled synchronously", "never")),
    ];
    await anyattn.attention(...inputs, {
      device,
      ...outputs,
      kvLengths: own(device, { data: Int32Array.of(9), shape: [1] }),
    });
    for (const stop of stops) stop();
    expectEqual(
      [...inputs, outputs.out].map(({ data }) => bound.has(data)),
      [true, true, true, true],
    );
    await expectResults(anyattn, device, outputs, 9);
  },

  async "calls are recorded in the page's encoders, which it may submit later and in any order"(anyattn, device) {
    const inputs = [q, k, v].map((tensor) => own(device, tensor));
    let submissions = 0;
    const stop = spy(device.queue, "submit", () => ++submissions);
    const recorded = [];
    for (const length of [7, 50]) {
      const encoder = device.createCommandEncoder();
      recorded.push({
        length,
        encoder,
        outputs: await anyattn.attention(...inputs, { device, encoder, kvLengths: [length], lse: true }),
      });
    }
    stop();
    expectEqual(submissions, 0);
    // This one outgrows the workspace that the others were recorded with.
    const long = decode(5000);
    await anyattn.attention(long.q, long.k, long.v, { device });
    for (const { length, encoder, outputs } of recorded.reverse()) {
      device.queue.submit([encoder.finish()]);
      await expectResults(anyattn, device, outputs, length);
    }
  },

  async "a bundle follows a length that changes on the GPU, and a bad one gives NaN"(anyattn, device) {
    const encoder = new anyattn.Bundle();
    const kvLengths = await anyattn.upload(device, Int32Array.of(1));
    const outputs = await anyattn.attention(own(device, q), k, v, { device, encoder, kvLengths });
    for (const length of [3, 44, 51]) {
      device.queue.writeBuffer(kvLengths.data, 0, Int32Array.of(length));
      const commands = device.createCommandEncoder();
      encoder.encode(commands);
      device.queue.submit([commands.finish()]);
      if (length <= 50) await expectResults(anyattn, device, outputs, length);
    }
    expectEqual((await anyattn.download(device, outputs.out)).data.every(Number.isNaN), true);
  },

  async "a bundle keeps nothing of a rejected call, and is refused after a release"(anyattn) {
    const [device, other] = [await newDevice(), await newDevice()];
    const encoder = new anyattn.Bundle();
    const [mine, foreign] = [own(device, k, GPUBufferUsage.STORAGE | GPUBufferUsage.COPY_SRC), own(other, k)];
    const append = (cache) => anyattn.appendKv(cache, null, ROW, null, [[0]], { device, encoder });
    const submit = async () => {
      const commands = device.createCommandEncoder();
      encoder.encode(commands);
      device.queue.submit([commands.finish()]);
    };
    await append(mine);
    await expectRejection(append(foreign), "device-error", /^WebGPU failed/);
    await submit();
    expectClose("the row", (await anyattn.download(device, mine)).data.subarray(0, 32), ROW.data, 0);
    await anyattn.release(device);
    await expectRejection(submit(), "device-error", /^the bundle's device has been released/);
  },

  async "buffers that cannot serve are refused by name"(anyattn, device) {
    const refuses = (tensor, options, message) =>
      expectRejection(anyattn.attention(tensor, k, v, options), "invalid-argument", message);
    const mine = own(device, q);
    await refuses(mine, {}, "q is a GPUBuffer, so device must be the GPUDevice that made it");
    await refuses({ ...mine, dtype: undefined }, { device }, "q.dtype is missing, and a GPUBuffer implies none");
    await refuses(own(device, q, GPUBufferUsage.COPY_DST), { device }, "q's buffer lacks the usage STORAGE");
    await refuses({ ...mine, byteOffset: 4 }, { device }, /takes bytes 4 to 388, but its GPUBuffer has 384/);
    await refuses(await anyattn.upload("cpu", q), { device }, "q is a CpuBuffer, but device is a GPUDevice");
    await refuses(q, { device, encoder: new anyattn.Bundle() }, /^encoder is given, but out would be a typed array/);
    const mask = { data: device.createBuffer({ size: 50, usage: GPUBufferUsage.STORAGE }), dtype: "bool", shape: [50] };
    await refuses(mine, { device, mask }, "mask's buffer has 50 bytes, but WebGPU reaches only a multiple of 4");
    await expectRejection(
      anyattn.download(device, mine),
      "invalid-argument",
      "tensor's buffer lacks the usage COPY_SRC",
    );
  },

  async "a validation error rejects the call, and the next one works"(anyattn, device) {
    const destroyed = own(device, q);
    destroyed.data.destroy();
    const other = await newDevice();
    const foreign = own(other, q);
    const { live, stop } = liveBuffers(device);
    await expectRejection(anyattn.attention(destroyed, k, v, { device }), "device-error", /destroyed/);
    await expectRejection(anyattn.attention(foreign, k, v, { device }), "device-error", /^WebGPU failed .*[Dd]evice/s);
    await expectRejection(anyattn.attention(q, k, v, { device, out: destroyed }), "device-error", /destroyed/);
    await anyattn.download(device, q);
    stop();
    expectEqual(live.size, 0);
    expectClose("out", (await anyattn.attention(q, k, v, { device })).out.data, expectedWith(50).out);
  },

  async "a lack of memory rejects the call, and the next one works"(anyattn, device) {
    const repeated = ({ data, shape }) => ({ data, shape: [2 ** 20, ...shape.slice(1)], strides: [0, 32, 32, 1] });
    const call = anyattn.attention(...[q, k, v].map(repeated), { device });
    await expectRejection(
      call,
      "out-of-memory",
      /^this WebGPU device cannot allocate \d+ bytes; its buffers hold at most/,
    );

    // A real lack cannot be had safely, so here the device reports one.
    const filters = [];
    const stop = spy(device, "pushErrorScope", ([filter]) => filters.push(filter));
    device.popErrorScope = () => {
      const real = GPUDevice.prototype.popErrorScope.call(device);
      return filters.pop() === "out-of-memory" ? Promise.resolve(new GPUOutOfMemoryError("none is left")) : real;
    };
    await expectRejection(anyattn.attention(q, k, v, { device }), "out-of-memory", /^WebGPU ran out of memory while/);
    await expectRejection(anyattn.upload(device, q), "out-of-memory", /^WebGPU ran out of memory while uploading/);
    stop();
    delete device.popErrorScope;
    expectClose("out", (await anyattn.attention(q, k, v, { device })).out.data, expectedWith(50).out);
  },

  async "a lost device rejects the calls in flight and all later ones"(anyattn) {
    for (const microtasks of [0, 10, 100]) {
      const device = await newDevice();
      const mine = own(device, k);
      const append = (cache) => anyattn.appendKv(cache, null, ROW, null, [[0]], { device });
      if (microtasks > 10) await append(mine); // Then the next calls are submitted before the loss.
      const inFlight = [append(mine), append({ ...k, data: k.data.slice() })];
      for (let turn = 0; turn < microtasks; ++turn) await null;
      device.destroy();
      const later = [anyattn.attention(q, mine, v, { device }), anyattn.upload(device, q)];
      await Promise.all(
        [...inFlight, ...later].map((call) => expectRejection(call, "device-error", /^the WebGPU device is lost/)),
      );
    }
  },

  async "a device's larger limits are used, and too small ones are named"(anyattn, device) {
    // The cache's two pages lie 128 MiB apart, so no default binding holds both.
    const append = async (on) => {
      const data = on.createBuffer({ size: 2 ** 27 + 128, usage: GPUBufferUsage.STORAGE | GPUBufferUsage.COPY_SRC });
      const cache = { data, dtype: "f32", shape: [2, 1, 1, 32], strides: [2 ** 25, 0, 0, 1] };
      await anyattn.appendKv(cache, null, ROW, null, [[1]], { device: on });
      return anyattn.download(on, { data, dtype: "f32", shape: [32], byteOffset: 2 ** 27 });
    };
    await expectRejection(append(device), "unsupported", /this device binds at most 134217728/);
    const { maxStorageBufferBindingSize } = (await navigator.gpu.requestAdapter()).limits;
    const larger = await newDevice({ requiredLimits: { maxStorageBufferBindingSize } });
    expectClose("the second page", (await append(larger)).data, ROW.data, 0);
    larger.destroy();

    const small = await newDevice();
    const limits = new Proxy(small.limits, {
      get: (real, name) => (name === "maxComputeWorkgroupSizeX" ? 128 : real[name]),
    });
    Object.defineProperty(small, "limits", { value: limits });
    const message = "the device has a largest workgroup of 128, but anyattn needs 256";
    await expectRejection(anyattn.attention(q, k, v, { device: small }), "device-unavailable", message);
  },

  async "hardware tests a kernel once, outside the page's encoder"(anyattn) {
    const { device, compiled } = await deviceWithCompiler((code) => code);
    let reads = 0;
    const stop = spy(GPUBuffer.prototype, "mapAsync", () => ++reads);
    const encoder = device.createCommandEncoder();
    const outputs = await anyattn.attention(own(device, q), k, v, { device, encoder });
    await anyattn.attention(own(device, q), k, v, { device, encoder });
    stop();
    expectEqual([reads, compiled.some((label) => label.includes("Forward"))], [2, false]);
    device.queue.submit([encoder.finish()]);
    await expectResults(anyattn, device, outputs, 50);
  },

  async "a kernel that is miscompiled or does not compile fails its self-test"(anyattn) {
    const faults = [
      [
        (code) => `${code.match(/@id\([^;]*;/g)?.join("") ?? ""} @compute @workgroup_size(1) fn main() {}`,
        /element \d+ of out is/,
      ],
      [(code) => `${code} nonsense`, /WebGPU failed while compiling/],
    ];
    for (const [edit, cause] of faults) {
      const { device } = await deviceWithCompiler(edit);
      const message = new RegExp(
        `kernel decode failed its self-test in f32 at head dim 32 on a vendor \\(${cause.source}`,
      );
      await expectRejection(anyattn.attention(q, k, v, { device, kernel: "decode" }), "device-error", message);
    }
  },

  async "typed arrays go to hardware by default, but not to an emulation"(anyattn) {
    expectEqual(await anyattn.bestDevice(), "cpu");
    const fresh = await import("/site/src/index.js");
    const real = Object.getOwnPropertyDescriptor(GPUAdapter.prototype, "info");
    Object.defineProperty(GPUAdapter.prototype, "info", { value: {}, configurable: true });
    const first = await fresh.bestDevice();
    await expectRejection(fresh.attention(q, k, v, { kernel: "none" }), "invalid-argument", /but webgpu has only/);
    first.destroy();
    await first.lost;
    const second = await fresh.bestDevice();
    Object.defineProperty(GPUAdapter.prototype, "info", real);
    expectEqual([second instanceof GPUDevice, second === first], [true, false]);
  },

  async "10,000 calls leak nothing, and release frees the rest"(anyattn, device) {
    const inputs = [q, k, v].map((tensor) => own(device, tensor));
    const outputs = results(device);
    const cache = own(device, k);
    const calls = [
      () => anyattn.attention(q, k, v, { device, kvLengths: [5] }),
      () =>
        anyattn.attention(...inputs, { device, ...outputs, encoder: device.createCommandEncoder(), kvLengths: [5] }),
      () =>
        anyattn.attention(...inputs, { device }).then((made) => Object.values(made).map(({ data }) => data.destroy())),
      () => anyattn.attention(...inputs, { device, kvLengths: [51] }).catch(() => {}),
      () => anyattn.appendKv(cache, null, ROW, null, [[3]], { device }),
    ];
    const { live, stop } = liveBuffers(device);
    const usage = [];
    for (const rounds of [1, 40]) {
      for (let round = 0; round < rounds; ++round) {
        await Promise.all(Array.from({ length: 250 }, (_, index) => calls[index % calls.length]()));
      }
      const { data } = await anyattn.upload("cpu", new Uint8Array(1 << 24));
      usage.push({ buffers: live.size, heap: data.address() });
      data.destroy();
    }
    await anyattn.release(device);
    stop();
    expectEqual([usage[1].buffers, Math.abs(usage[1].heap - usage[0].heap) < 10_000], [usage[0].buffers, true]);
    expectEqual([usage[0].buffers > 0, live.size], [true, 0]);
  },
};

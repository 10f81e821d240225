// This is the page's half of the driver in chromium_test.cpp, on a device with default limits and no features.
let device, placeholders;
const buffers = new Map();
const pipelines = new Map();
const storage = GPUBufferUsage.STORAGE | GPUBufferUsage.COPY_SRC | GPUBufferUsage.COPY_DST;

async function start(storageBindings) {
  const adapter = await navigator.gpu.requestAdapter();
  device = await adapter.requestDevice();
  placeholders = Array.from({length: storageBindings}, () => device.createBuffer({size: 256, usage: storage}));
}

async function checked(work) {
  device.pushErrorScope("validation");
  const result = await work();
  const error = await device.popErrorScope();
  if (error) throw new Error(error.message);
  return result;
}

// Gives the compiler's warnings; an error is thrown. A doubt about uniformity may be only a warning.
async function examine(code) {
  const {messages} = await device.createShaderModule({code}).getCompilationInfo();
  return messages.map(({lineNum, message}) => `line ${lineNum}: ${message}`);
}

// `types` has each binding's type, or null where the program has none.
async function compile(id, code, values, types) {
  const entries = types.flatMap((type, binding) =>
    type ? [{binding, visibility: GPUShaderStage.COMPUTE, buffer: {type}}] : []);
  const layout = device.createBindGroupLayout({entries});
  const declared = values.map((value, index) => [index, value]).filter(([index]) => code.includes(`@id(${index})`));
  const pipeline = await device.createComputePipelineAsync({
    layout: device.createPipelineLayout({bindGroupLayouts: [layout]}),
    compute: {module: device.createShaderModule({code}), entryPoint: "main", constants: Object.fromEntries(declared)},
  });
  pipelines.set(id, {pipeline, layout, types});
}

function allocate(id, size) {
  buffers.set(id, device.createBuffer({size, usage: storage}));
}

function release(ids) {
  for (const id of ids) {
    buffers.get(id).destroy();
    buffers.delete(id);
  }
}

function submit(encode) {
  const encoder = device.createCommandEncoder();
  encode(encoder);
  device.queue.submit([encoder.finish()]);
}

// Copies take whole words, so these two handle whole buffers.
async function contents(id) {
  const source = buffers.get(id);
  const staging = device.createBuffer({size: source.size, usage: GPUBufferUsage.MAP_READ | GPUBufferUsage.COPY_DST});
  submit((encoder) => encoder.copyBufferToBuffer(source, 0, staging, 0, source.size));
  await staging.mapAsync(GPUMapMode.READ);
  const bytes = new Uint8Array(staging.getMappedRange()).slice();
  staging.destroy();
  return bytes;
}

async function upload(id, offset, hex) {
  const bytes = await contents(id);
  bytes.set(Uint8Array.fromHex(hex), offset);
  device.queue.writeBuffer(buffers.get(id), 0, bytes);
}

async function download(id, offset, size) {
  return (await contents(id)).subarray(offset, offset + size).toHex();
}

function dispatch(id, bindings, uniformHex, groups) {
  const bytes = Uint8Array.fromHex(uniformHex);
  const uniforms = device.createBuffer({size: bytes.length, usage: GPUBufferUsage.UNIFORM | GPUBufferUsage.COPY_DST});
  device.queue.writeBuffer(uniforms, 0, bytes);
  const resources = bindings.map((binding, slot) =>
    binding ? {...binding, buffer: buffers.get(binding.id)} : {buffer: placeholders[slot]});
  const {pipeline, layout, types} = pipelines.get(id);
  const entries = [...resources, {buffer: uniforms}].flatMap((resource, binding) =>
    types[binding] ? [{binding, resource}] : []);
  submit((encoder) => {
    const pass = encoder.beginComputePass();
    pass.setPipeline(pipeline);
    pass.setBindGroup(0, device.createBindGroup({layout, entries}));
    pass.dispatchWorkgroups(groups);
    pass.end();
  });
}

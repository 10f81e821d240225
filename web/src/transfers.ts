// These move tensors between typed arrays and a device, and convert them between float dtypes.
import { Allocation } from "./allocation.js";
import { snapshot } from "./call.js";
import { CpuBuffer } from "./cpu-buffer.js";
import { readDevice, requiredDevice } from "./devices.js";
import { arrayOf, bytesOf, DTYPES, sizeOf } from "./dtypes.js";
import { refuseValue } from "./errors.js";
import { Gpu } from "./gpu.js";
import { requireUsable } from "./gpu-call.js";
import { loadLibrary } from "./library.js";
import { countOf, gathered, isOnHost, type Operand, readOperand, spanOf } from "./operands.js";
import { Recording } from "./recording.js";
import { checked } from "./scopes.js";
import type { Device, HostArray, Result, Tensor } from "./types.js";

function readHostTensor(tensor: unknown): Operand<HostArray> {
  const operand = readOperand("tensor", tensor, "f32");
  return isOnHost(operand) ? operand : refuseValue("tensor.data", operand.data, "a typed array");
}

/** Copies a tensor to a device, where calls then use it in place. Call `data.destroy()` when you are done with it. */
export function upload(device: GPUDevice, tensor: Tensor<HostArray>): Promise<Result<GPUBuffer>>;
export function upload(device: "cpu", tensor: Tensor<HostArray>): Promise<Result<CpuBuffer>>;
export function upload(device: Device, tensor: Tensor<HostArray>): Promise<Result<GPUBuffer | CpuBuffer>>;
export async function upload(given: Device, tensor: Tensor<HostArray>): Promise<Result<GPUBuffer | CpuBuffer>> {
  const device = readDevice(given);
  const operand = readHostTensor(tensor);
  const { shape, dtype } = operand;
  const bytes = gathered(operand, bytesOf(operand.data));
  const library = await loadLibrary();
  if (device === "cpu") {
    const data = new CpuBuffer(library, bytes.length);
    data.bytes().set(bytes);
    return { data, shape, dtype };
  }
  const allocation = new Allocation(bytes);
  try {
    const create = () => checked(device, "uploading a tensor", () => allocation.buffer(device));
    return { data: await Gpu.of(library, device).inTurn(create), shape, dtype };
  } catch (error) {
    allocation.destroy();
    throw error;
  }
}

/** Copies a tensor from a device to a row-major typed array. A 16-bit float comes as its bits; `convert` widens it. */
export async function download(given: Device, tensor: Tensor): Promise<Result<HostArray>> {
  const operand = readOperand("tensor", snapshot(tensor), "f32");
  const device = requiredDevice(readDevice(given), [operand]) as Device;
  const { data, shape, dtype } = operand;
  const resultOf = (bytes: Uint8Array, byteOffset = operand.byteOffset) => ({
    data: arrayOf(gathered({ ...operand, byteOffset }, bytes).buffer, dtype, data),
    shape,
    dtype,
  });
  const library = await loadLibrary();
  if (isOnHost(operand)) return resultOf(bytesOf(operand.data));
  if (data instanceof CpuBuffer) return resultOf(data.bytes("tensor"));

  requireUsable(operand as Operand<GPUBuffer>, "COPY_SRC");
  const { begin, end } = spanOf(operand);
  const read = { allocation: new Allocation(data as GPUBuffer), offset: begin, size: end - begin };
  const gpu = Gpu.of(library, device as GPUDevice);
  const [bytes] = await gpu.inTurn((endTurn) => {
    const reading = gpu.executor.run(new Recording(), new Map(), [read]);
    endTurn();
    return reading;
  });
  return resultOf(bytes as Uint8Array, operand.byteOffset - begin);
}

/** Rounds or widens a typed array's floats to nearest even. Only f32 comes as numbers, and the others as their bits. */
export function convert(tensor: Tensor<HostArray>, dtype: "f32"): Promise<Result<Float32Array>>;
export function convert(tensor: Tensor<HostArray>, dtype: "f32" | "f16" | "bf16" | "e4m3"): Promise<Result<HostArray>>;
export async function convert(tensor: Tensor<HostArray>, dtype: Result["dtype"]): Promise<Result<HostArray>> {
  if (!Object.hasOwn(DTYPES, dtype)) refuseValue("dtype", dtype, "f32, f16, bf16 or e4m3");
  const operand = readHostTensor(tensor);
  const source = gathered(operand, bytesOf(operand.data));
  const count = countOf(operand.shape);
  const library = await loadLibrary();
  return library.scoped((scope) => {
    const [from, to] = [scope.copy(source), scope.zeros(count * sizeOf(dtype))];
    library.check(library.exports.anyattn_convert(from, DTYPES[operand.dtype].code, to, DTYPES[dtype].code, count));
    const data = arrayOf(library.wasm.bytes(to, count * sizeOf(dtype)).slice().buffer, dtype);
    return { data, shape: operand.shape, dtype };
  });
}

// These move tensors between typed arrays and a device, and convert them between float dtypes.
import { Allocation } from "./allocation.js";
import { snapshot } from "./call.js";
import { CpuBuffer } from "./cpu-buffer.js";
import { readDevice, requiredDevice } from "./devices.js";
import { arrayOf, bytesOf, DTYPES, sizeOf } from "./dtypes.js";
import { refuseValue } from "./errors.js";
import { Gpu } from "./gpu.js";
import { requireUsable } from "./gpu-call.js";
import type { Library } from "./library.js";
import { countOf, gathered, isOnHost, type Operand, readOperand, spanOf } from "./operands.js";
import { Recording } from "./recording.js";
import { checked } from "./scopes.js";
import { inTurn } from "./turns.js";
import type { Device, HostArray, Result, Tensor } from "./types.js";

type HostTensor = Tensor<HostArray> | HostArray;

function readHostTensor(tensor: unknown): Operand<HostArray> {
  if (Array.isArray(tensor)) refuseValue("tensor", tensor, "a typed array or a tensor, since a list has no dtype");
  const operand = readOperand("tensor", tensor, "f32");
  return isOnHost(operand) ? operand : refuseValue("tensor.data", operand.data, "a typed array");
}

async function bufferWith(library: Library, device: Device, bytes: Uint8Array): Promise<GPUBuffer | CpuBuffer> {
  if (device === "cpu") {
    const buffer = new CpuBuffer(library, bytes.length);
    buffer.bytes().set(bytes);
    return buffer;
  }
  const allocation = new Allocation(bytes);
  const create = () => checked(device, "uploading a tensor", () => allocation.buffer(device));
  try {
    return await Gpu.of(library, device).use(create);
  } catch (error) {
    allocation.destroy();
    throw error;
  }
}

/** Copies a tensor to a device, where calls then use it in place. Call `data.destroy()` when you are done with it. */
export function upload(device: GPUDevice, tensor: HostTensor): Promise<Result<GPUBuffer>>;
export function upload(device: "cpu", tensor: HostTensor): Promise<Result<CpuBuffer>>;
export function upload(device: Device, tensor: HostTensor): Promise<Result<GPUBuffer | CpuBuffer>>;
export function upload(device: Device, tensor: HostTensor): Promise<Result<GPUBuffer | CpuBuffer>> {
  const given = snapshot(tensor);
  return inTurn(async (library) => {
    const operand = readHostTensor(given);
    const data = await bufferWith(library, readDevice(device), gathered(operand, bytesOf(operand.data)));
    return { data, shape: operand.shape, dtype: operand.dtype };
  });
}

/**
 * Copies a tensor from a device to a row-major typed array, whose class you may name as `Data`. A 16-bit float comes as
 * its bits; `convert` widens it.
 */
export function download<Data extends HostArray = HostArray>(device: Device, tensor: Tensor): Promise<Result<Data>> {
  const given = snapshot(tensor);
  return inTurn(async (library, endTurn) => {
    const operand = readOperand("tensor", given, "f32");
    requiredDevice(readDevice(device), [operand]);
    const { data, shape, dtype } = operand;
    const resultOf = (bytes: Uint8Array, byteOffset = operand.byteOffset) => ({
      data: arrayOf(gathered({ ...operand, byteOffset }, bytes).buffer, dtype, data) as Data,
      shape,
      dtype,
    });
    if (isOnHost(operand)) return resultOf(bytesOf(operand.data));
    if (data instanceof CpuBuffer) return resultOf(data.bytes("tensor"));

    requireUsable(operand as Operand<GPUBuffer>, "COPY_SRC");
    const { begin, end } = spanOf(operand);
    const read = { allocation: new Allocation(data as GPUBuffer), offset: begin, size: end - begin };
    const gpu = Gpu.of(library, device as GPUDevice);
    const [bytes] = await gpu.use(() => {
      const reading = gpu.executor.run(new Recording(), new Map(), [read]);
      endTurn();
      return reading;
    });
    return resultOf(bytes as Uint8Array, operand.byteOffset - begin);
  });
}

/** Rounds or widens a typed array's floats to nearest even. Only f32 comes as numbers, and the others as their bits. */
export function convert(tensor: HostTensor, dtype: "f32"): Promise<Result<Float32Array>>;
export function convert(tensor: HostTensor, dtype: "f32" | "f16" | "bf16" | "e4m3"): Promise<Result<HostArray>>;
export function convert(tensor: HostTensor, dtype: Result["dtype"]): Promise<Result<HostArray>> {
  const given = snapshot(tensor);
  return inTurn((library) => {
    if (!Object.hasOwn(DTYPES, dtype)) refuseValue("dtype", dtype, "f32, f16, bf16 or e4m3");
    const operand = readHostTensor(given);
    const count = countOf(operand.shape);
    return library.scoped((scope) => {
      const [from, to] = [scope.copy(gathered(operand, bytesOf(operand.data))), scope.zeros(count * sizeOf(dtype))];
      library.check(library.exports.anyattn_convert(from, DTYPES[operand.dtype].code, to, DTYPES[dtype].code, count));
      const data = arrayOf(library.wasm.bytes(to, count * sizeOf(dtype)).slice().buffer, dtype);
      return { data, shape: operand.shape, dtype };
    });
  });
}

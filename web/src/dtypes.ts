// This relates the library's dtypes to JavaScript's typed arrays.
import { classOf } from "./errors.js";
import type { DType, HostArray } from "./types.js";

type ArrayClass = { new (memory: ArrayBuffer): HostArray; readonly BYTES_PER_ELEMENT: number };

/** `code` is the anyattn_dtype. A result gets `array`, and `others` name the other classes that may hold the dtype. */
export const DTYPES: Record<DType, { code: number; array: ArrayClass; others?: string[] }> = {
  f32: { code: 1, array: Float32Array },
  f16: { code: 2, array: Uint16Array, others: ["Float16Array", "Int16Array"] },
  bf16: { code: 3, array: Uint16Array, others: ["Int16Array"] },
  i32: { code: 4, array: Int32Array, others: ["Uint32Array"] },
  i64: { code: 5, array: BigInt64Array, others: ["BigUint64Array"] },
  bool: { code: 6, array: Uint8Array, others: ["Int8Array"] },
  e4m3: { code: 7, array: Uint8Array },
  u8: { code: 8, array: Uint8Array },
};

const IMPLIED: Record<string, DType> = {
  Float32Array: "f32",
  Float16Array: "f16",
  Int32Array: "i32",
  Uint32Array: "i32",
  BigInt64Array: "i64",
  BigUint64Array: "i64",
};

export function sizeOf(dtype: DType): number {
  return DTYPES[dtype].array.BYTES_PER_ELEMENT;
}

export function isHostArray(value: unknown): value is HostArray {
  return ArrayBuffer.isView(value) && classOf(value) !== "DataView";
}

/** `usual` is the operand's own dtype, which tells whether bytes are truth values. */
export function impliedDType(array: HostArray, usual: DType): DType | undefined {
  if (classOf(array) === "Uint8Array") return usual === "bool" ? "bool" : "u8";
  return IMPLIED[classOf(array)];
}

/** A Uint8Array may hold the bytes of any dtype. */
export function mayHold(array: HostArray, dtype: DType): boolean {
  const { array: usual, others = [] } = DTYPES[dtype];
  return ["Uint8Array", (usual as unknown as { name: string }).name, ...others].includes(classOf(array));
}

export function bytesOf(array: ArrayBufferView): Uint8Array {
  return new Uint8Array(array.buffer, array.byteOffset, array.byteLength);
}

/** An f16 is in a Float16Array if `model` is one, and otherwise comes as its bits. */
export function arrayOf(memory: ArrayBuffer, dtype: DType, model?: unknown): HostArray {
  const isNative = dtype === "f16" && classOf(model) === "Float16Array";
  return new (isNative ? ((model as object).constructor as ArrayClass) : DTYPES[dtype].array)(memory);
}

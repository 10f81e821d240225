// This reads the tensors that a caller gives. It checks only what the library cannot see: that they fit their memory.
import { CpuBuffer } from "./cpu-buffer.js";
import { DTYPES, impliedDType, isHostArray, mayHold, sizeOf } from "./dtypes.js";
import { classOf, refuse, refuseValue } from "./errors.js";
import type { DType, HostArray, List, Tensor, TensorData } from "./types.js";

const MAX_RANK = 4;

export interface Operand<Data = TensorData | undefined> {
  /** This is the caller's name for it. */
  name: string;
  /** A result that the call must allocate has none. */
  data: Data;
  dtype: DType;
  shape: readonly number[];
  strides: readonly number[];
  byteOffset: number;
  isWritten?: boolean;
}

/** A span is a range of bytes. */
export interface Span {
  begin: number;
  end: number;
}

// Outside browsers, WebGPU's classes may be neither global nor tagged with their names.
export function isGpuBuffer(value: unknown): value is GPUBuffer {
  return typeof (value as GPUBuffer | undefined)?.mapAsync === "function";
}

export function isOnHost(operand: Operand): operand is Operand<HostArray> {
  return isHostArray(operand.data);
}

export function countOf(shape: readonly number[]): number {
  return shape.reduce((count, extent) => count * extent, 1);
}

export function denseOperand<Data>(name: string, data: Data, dtype: DType, shape: readonly number[]): Operand<Data> {
  const strides = shape.map((_, axis) => countOf(shape.slice(axis + 1)));
  return { name, data, dtype, shape, strides, byteOffset: 0 };
}

export function denseBytes({ shape, dtype }: Operand): number {
  return countOf(shape) * sizeOf(dtype);
}

/** Gives the bytes of `data` from the operand's lowest to past its highest. */
export function spanOf({ shape, strides, byteOffset, dtype }: Operand): Span {
  if (shape.includes(0)) return { begin: 0, end: 0 };
  const span = { begin: byteOffset, end: byteOffset + sizeOf(dtype) };
  for (const [axis, stride] of strides.entries()) {
    span[stride < 0 ? "begin" : "end"] += ((shape[axis] as number) - 1) * stride * sizeOf(dtype);
  }
  return span;
}

/** Copies the elements between two operands of one shape, each given with its memory. Gaps are left alone. */
export function copyElements(from: Operand, source: Uint8Array, to: Operand, target: Uint8Array): void {
  const size = sizeOf(from.dtype);
  const axes = from.shape
    .map((extent, axis) => ({ extent, from: from.strides[axis] as number, to: to.strides[axis] as number }))
    .filter(({ extent }) => extent !== 1);
  let run = 1;
  while (axes.at(-1)?.from === run && axes.at(-1)?.to === run) run *= axes.pop()?.extent as number;
  const copy = (depth: number, read: number, written: number): void => {
    const axis = axes[depth];
    if (!axis) target.set(source.subarray(read, read + run * size), written);
    for (let index = 0; axis && index < axis.extent; ++index) {
      copy(depth + 1, read + index * axis.from * size, written + index * axis.to * size);
    }
  };
  if (!from.shape.includes(0)) copy(0, from.byteOffset, to.byteOffset);
}

/** Gives a row-major copy of the operand, whose data `source` holds. */
export function gathered(operand: Operand, source: Uint8Array): Uint8Array<ArrayBuffer> {
  const bytes = new Uint8Array(denseBytes(operand));
  copyElements(operand, source, denseOperand("", undefined, operand.dtype, operand.shape), bytes);
  return bytes;
}

function integers(name: string, values: unknown, least: number): number[] {
  const list = Array.isArray(values) || isHostArray(values) ? Array.from(values as ArrayLike<unknown>) : undefined;
  if (!list?.every((value) => Number.isSafeInteger(value) && (value as number) >= least)) {
    refuseValue(name, values, least === 0 ? "a list of integers, none negative" : "a list of integers");
  }
  return list as number[];
}

function listOperand(name: string, list: List, dtype: DType): Operand<HostArray> {
  const shape: number[] = [];
  for (let inner: unknown = list; Array.isArray(inner) && shape.length <= MAX_RANK; inner = inner[0]) {
    shape.push(inner.length);
  }
  let values: unknown[] = [list];
  for (const extent of shape) {
    if (!values.every((row) => Array.isArray(row) && row.length === extent)) refuse(`${name}'s rows differ in length`);
    values = values.flatMap((row) => Array.from(row as unknown[]));
  }
  const all = (isGood: (value: unknown) => boolean, wanted: string): number[] => {
    const bad = values.findIndex((value) => !isGood(value));
    if (bad >= 0) refuseValue(`an element of ${name}`, values[bad], wanted);
    return values.map(Number);
  };
  const isInteger = (value: unknown) => typeof value === "bigint" || Number.isSafeInteger(value);
  const fill = (): HostArray => {
    switch (dtype) {
      case "bool":
        return Uint8Array.from(all((value) => typeof value === "boolean", "true or false"));
      case "i32":
        return Int32Array.from(
          all((value) => isInteger(value) && (Number(value) | 0) === Number(value), "a 32-bit integer"),
        );
      case "i64":
        all(isInteger, "an integer");
        return BigInt64Array.from(values as number[], BigInt);
      default:
        return Float32Array.from(all((value) => typeof value === "number", "a number"));
    }
  };
  return denseOperand(name, fill(), dtype, shape);
}

function dtypeOf(name: string, { data, dtype }: Tensor, usual: DType): DType {
  if (dtype === undefined) {
    const implied = isHostArray(data) ? impliedDType(data, usual) : undefined;
    return implied ?? refuse(`${name}.dtype is missing, and a ${className(data)} implies none`);
  }
  if (!Object.hasOwn(DTYPES, dtype)) refuseValue(`${name}.dtype`, dtype, `one of ${Object.keys(DTYPES).join(", ")}`);
  if (isHostArray(data) && !mayHold(data, dtype)) refuse(`${name} is ${dtype}, which a ${classOf(data)} cannot hold`);
  // `upload` cannot know that a Uint8Array is to be a mask.
  return dtype === "u8" && usual === "bool" ? usual : dtype;
}

function className(data: TensorData): string {
  if (isHostArray(data)) return classOf(data);
  return data instanceof CpuBuffer ? "CpuBuffer" : "GPUBuffer";
}

function tensorOperand(name: string, tensor: Tensor, usual: DType): Operand<TensorData> {
  const { data, strides, byteOffset = 0 } = tensor;
  if (!isHostArray(data) && !isGpuBuffer(data) && !(data instanceof CpuBuffer)) {
    refuseValue(`${name}.data`, data, "a typed array, a GPUBuffer or a CpuBuffer");
  }
  // Another library's tensor may have members of its own, but one that places its elements must not be overlooked.
  const foreign = Object.keys(tensor).find((key) => /stride|offset/i.test(key) && !/^(strides|byteOffset)$/.test(key));
  if (foreign) refuse(`${name} has a member ${foreign}, but only strides and byteOffset can place its elements`);
  const operand = denseOperand(name, data, dtypeOf(name, tensor, usual), integers(`${name}.shape`, tensor.shape, 0));
  if (strides !== undefined) operand.strides = integers(`${name}.strides`, strides, -Infinity);
  if (operand.strides.length !== operand.shape.length) {
    refuse(`${name} has ${operand.shape.length} axes, but ${operand.strides.length} strides`);
  }
  if (!Number.isSafeInteger(byteOffset) || byteOffset < 0 || byteOffset % sizeOf(operand.dtype) !== 0) {
    refuseValue(`${name}.byteOffset`, byteOffset, `a multiple of ${sizeOf(operand.dtype)}, and not negative`);
  }
  operand.byteOffset = byteOffset;

  // A row-major tensor that leaves part of its array over is more likely a wrong shape than a view.
  const size = isHostArray(data) ? data.byteLength : data.size;
  const mustFill = isHostArray(data) && strides === undefined && tensor.byteOffset === undefined;
  const { begin, end } = spanOf(operand);
  if (begin < 0 || end > size || (mustFill && end !== size)) {
    const form = `${operand.dtype} (${operand.shape.join(", ")})`;
    refuse(`${name} is ${form} and takes bytes ${begin} to ${end}, but its ${className(data)} has ${size}`);
  }
  return operand;
}

/** A list gets the dtype `usual`. */
export function readOperand(name: string, given: unknown, usual: DType): Operand<TensorData> {
  const read = (): Operand<TensorData> => {
    if (Array.isArray(given)) return listOperand(name, given, usual);
    if (isHostArray(given)) return tensorOperand(name, { data: given, shape: [given.length] }, usual);
    if (typeof given === "object" && given !== null && "data" in given) {
      return tensorOperand(name, given as Tensor, usual);
    }
    refuseValue(name, given, "a tensor, such as { data, shape }");
  };
  const operand = read();
  if (operand.shape.length > MAX_RANK) refuse(`${name} has more than the ${MAX_RANK} axes that a tensor may have`);
  return operand;
}

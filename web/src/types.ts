// These are the types of the package's arguments and results.
import type { Bundle } from "./bundle.js";
import type { CpuBuffer } from "./cpu-buffer.js";

// These merge with WebGPU's own declarations where a program has them, and stand in for them where it has none.
declare global {
  interface GPUBuffer {
    unmap(): void;
    destroy(): void;
  }
  interface GPUDevice {
    destroy(): void;
  }
  interface GPUCommandEncoder {
    popDebugGroup(): void;
  }
}

export type DType = "f32" | "f16" | "bf16" | "e4m3" | "i32" | "i64" | "bool" | "u8";

/** A device is a page's own `GPUDevice`, or the CPU in WebAssembly. */
export type Device = GPUDevice | "cpu";

/** This is any typed array. */
export type HostArray = ArrayBufferView & ArrayLike<number | bigint>;

/** A typed array is copied to the device in each call. The other two lie there already. */
export type TensorData = HostArray | GPUBuffer | CpuBuffer;

export interface Tensor<Data extends TensorData = TensorData> {
  data: Data;
  shape: readonly number[];
  /** A typed array of f32, f16, i32, i64, bool or u8 implies it. */
  dtype?: DType | undefined;
  /** They count elements, and by default are row-major. */
  strides?: readonly number[] | undefined;
  /** It leads from the start of `data` to the element whose indices are all 0. */
  byteOffset?: number | undefined;
}

/** A result is row-major, unless it is a tensor that the call was given to write. */
export interface Result<Data extends TensorData = TensorData> extends Tensor<Data> {
  dtype: DType;
}

/** A result lies where q does. */
export type DataLike<Data extends TensorData> = Data extends GPUBuffer
  ? GPUBuffer
  : Data extends CpuBuffer
    ? CpuBuffer
    : Data extends Float32Array
      ? Float32Array
      : HostArray;

export type List = readonly (number | bigint | boolean | List)[];

/** A small operand may also be a nested list, or a typed array for one axis. */
export type TensorLike = Tensor | HostArray | List;

type Optional<Members> = { [Name in keyof Members]?: Members[Name] | null | undefined };

export interface PlacementOptions
  extends Optional<{
    /** A `GPUBuffer` needs its device named. For typed arrays the default is `bestDevice()`. */
    device: Device;
    /** The call records its commands here, and submits nothing. Await it before you use the encoder again. */
    encoder: GPUCommandEncoder | Bundle;
  }> {}

export interface CacheOptions
  extends PlacementOptions,
    Optional<{
      /** The axes of q, k, v, out and their gradients are (batch, heads, length, head dim), or "bshd". */
      layout: "bhsd" | "bshd";
      /** With a block format, the tensor is u8 and its last axis is a row's bytes. */
      kFormat: "q8_0" | "q4_0";
      vFormat: "q8_0" | "q4_0";
      /** An e4m3 element means its value times the scale. */
      kScale: number;
      vScale: number;
      /** These give a scale for each KV head, or for each sequence and KV head. */
      kScales: TensorLike;
      vScales: TensorLike;
    }> {}

/** Both passes take these, and backward needs the same as forward had. */
export interface AttentionOptions
  extends CacheOptions,
    Optional<{
      causal: boolean;
      /** It is [left, right], the inclusive distances from a query's position. A null is no bound. */
      window: readonly (number | null)[];
      /** This is the first query's position. By default the last query stands at the last key. */
      qOffset: number;
      /** The default is 1 / √D. */
      scale: number;
      softcap: number;
      /** It needs a seed. */
      dropout: number;
      /** A tensor holds one i64, which is read when the kernel runs. */
      seed: number | bigint | TensorLike;
      /** It broadcasts to (B, H, Lq, Lk), and true is visible. */
      mask: TensorLike;
      /** It broadcasts likewise, and is added to the scores. */
      bias: TensorLike;
      /** It broadcasts to (B, H, Lq, 2R), and a row sees the union of its R ranges of keys [lo, hi). */
      keyRanges: TensorLike;
      /** It broadcasts to (B, H, ⌈Lq / 64⌉, ⌈Lk / 64⌉). An entry is -1 for hidden, -2 for visible, or a pattern. */
      blockMask: TensorLike;
      /** It is (P, 64, 2) of i32, with a bit for each key of a block's row. */
      blockPatterns: TensorLike;
      /** It is (H, 2R + 1), and a score gains the column for the distance from its query to its key. */
      relativeBias: TensorLike;
      alibiSlopes: TensorLike;
      sinks: TensorLike;
      /** These four have an i32 for each sequence. */
      qLengths: TensorLike;
      kvLengths: TensorLike;
      kvStarts: TensorLike;
      qOffsets: TensorLike;
      /** These are the offsets of a varlen batch, whose tensors are (tokens, heads, head dim). */
      cuSeqlensQ: TensorLike;
      cuSeqlensK: TensorLike;
      maxSeqlenQ: number;
      maxSeqlenK: number;
      /** It is (B, pages), and the first axis of k and v then counts pages. */
      pageTable: TensorLike;
      /** It is (B, Hkv or 1, Lq, K), and a row sees only the keys that it lists. */
      keyIndices: TensorLike;
      qScale: number;
      qScales: TensorLike;
      deterministic: boolean;
      batchInvariant: boolean;
      /** These force a kernel and its tile sizes. */
      kernel: string;
      blockQ: number;
      blockKv: number;
    }> {}

/** Results that are given here are written in place. */
export interface ForwardOptions<Data extends TensorData = TensorData>
  extends AttentionOptions,
    Optional<{
      out: Tensor<Data>;
      /** Backward needs the log-sum-exp of each row. There is one only if this is true or a tensor. */
      lse: boolean | Tensor<Data>;
    }> {}

export interface BackwardOptions<Data extends TensorData = TensorData>
  extends AttentionOptions,
    Optional<{
      /** This is the gradient of lse. */
      dLse: Tensor;
      dq: Tensor<Data>;
      dk: Tensor<Data>;
      dv: Tensor<Data>;
      /** The bias gets a gradient only if this is true or a tensor. */
      dbias: boolean | Tensor<Data>;
      /** Sinks get a gradient unless this is false. */
      dsinks: boolean | Tensor<Data>;
      /** So does the relative bias. */
      dRelativeBias: boolean | Tensor<Data>;
    }> {}

export interface Output<Data extends TensorData = TensorData> {
  out: Result<Data>;
  lse?: Result<Data>;
}

export interface Gradients<Data extends TensorData = TensorData> {
  dq: Result<Data>;
  dk: Result<Data>;
  dv: Result<Data>;
  dbias?: Result<Data>;
  dsinks?: Result<Data>;
  dRelativeBias?: Result<Data>;
}

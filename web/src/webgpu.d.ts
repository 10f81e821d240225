// TypeScript's DOM library lacks WebGPU, so this declares the part of it that the package and the page use.

interface Navigator {
  readonly gpu?: { requestAdapter(options?: { powerPreference: "high-performance" }): Promise<GPUAdapter | null> };
}

interface GPUSupportedLimits {
  readonly maxBufferSize: number;
  readonly maxStorageBufferBindingSize: number;
  readonly maxStorageBuffersPerShaderStage: number;
  readonly maxComputeWorkgroupsPerDimension: number;
  readonly maxComputeWorkgroupStorageSize: number;
  readonly maxComputeInvocationsPerWorkgroup: number;
  readonly maxComputeWorkgroupSizeX: number;
}

interface GPUAdapterInfo {
  readonly vendor: string;
  readonly architecture: string;
  readonly device: string;
  readonly description: string;
  readonly isFallbackAdapter?: boolean;
}

interface GPUAdapter {
  readonly info?: GPUAdapterInfo;
  readonly limits: GPUSupportedLimits;
  requestDevice(descriptor?: { requiredLimits: Partial<GPUSupportedLimits> }): Promise<GPUDevice>;
}

interface GPUBuffer {
  readonly size: number;
  readonly usage: number;
  mapAsync(mode: number): Promise<void>;
  getMappedRange(): ArrayBuffer;
}

type GPUOpaque<Name> = { readonly opaque?: Name };
type GPUBindGroup = GPUOpaque<"bind group">;
type GPUBindGroupLayout = GPUOpaque<"bind group layout">;
type GPUCommandBuffer = GPUOpaque<"command buffer">;
type GPUPipelineLayout = GPUOpaque<"pipeline layout">;
type GPUShaderModule = GPUOpaque<"shader module">;
type GPUBufferBindingType = "uniform" | "storage" | "read-only-storage";

interface GPUBufferBinding {
  buffer: GPUBuffer;
  offset?: number;
  size?: number;
}

interface GPUComputePipeline {
  getBindGroupLayout(index: number): GPUBindGroupLayout;
}

interface GPUComputePassEncoder {
  setPipeline(pipeline: GPUComputePipeline): void;
  setBindGroup(index: number, group: GPUBindGroup): void;
  dispatchWorkgroups(x: number, y?: number, z?: number): void;
  end(): void;
}

interface GPUCommandEncoder {
  beginComputePass(descriptor?: { label: string }): GPUComputePassEncoder;
  copyBufferToBuffer(from: GPUBuffer, fromOffset: number, to: GPUBuffer, toOffset: number, size: number): void;
  finish(): GPUCommandBuffer;
}

interface GPUQueue {
  submit(commands: GPUCommandBuffer[]): void;
  writeBuffer(buffer: GPUBuffer, offset: number, data: ArrayBufferView): void;
  onSubmittedWorkDone(): Promise<void>;
}

interface GPUDevice {
  readonly adapterInfo?: GPUAdapterInfo;
  readonly limits: GPUSupportedLimits;
  readonly lost: Promise<{ readonly reason: string; readonly message: string }>;
  readonly queue: GPUQueue;
  createBuffer(descriptor: { label?: string; size: number; usage: number }): GPUBuffer;
  createShaderModule(descriptor: { label?: string; code: string }): GPUShaderModule;
  createBindGroupLayout(descriptor: {
    entries: { binding: number; visibility: number; buffer: { type: GPUBufferBindingType } }[];
  }): GPUBindGroupLayout;
  createPipelineLayout(descriptor: { bindGroupLayouts: GPUBindGroupLayout[] }): GPUPipelineLayout;
  createComputePipelineAsync(descriptor: {
    label?: string;
    layout: GPUPipelineLayout | "auto";
    compute: { module: GPUShaderModule; entryPoint: string; constants?: Record<string, number> };
  }): Promise<GPUComputePipeline>;
  createBindGroup(descriptor: {
    layout: GPUBindGroupLayout;
    entries: { binding: number; resource: GPUBufferBinding }[];
  }): GPUBindGroup;
  createCommandEncoder(): GPUCommandEncoder;
  pushErrorScope(filter: "validation" | "out-of-memory" | "internal"): void;
  popErrorScope(): Promise<{ readonly message: string } | null>;
}

declare const GPUBufferUsage: Readonly<Record<"MAP_READ" | "COPY_SRC" | "COPY_DST" | "UNIFORM" | "STORAGE", number>>;
declare const GPUMapMode: { readonly READ: number };
declare const GPUShaderStage: { readonly COMPUTE: number };

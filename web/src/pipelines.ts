// This compiles the library's programs for one device.
import { AnyattnError, messageOf } from "./errors.js";
import { checked } from "./scopes.js";

/** The index is a binding's access, as in drivers/webgpu/aliasing.hpp. */
const STORAGE_TYPES = [undefined, "read-only-storage", "storage"] as const;

export interface Compiled {
  pipeline: GPUComputePipeline;
  layout: GPUBindGroupLayout;
}

/** A pipeline is a program with its specialisation constants. It is compiled when it is first needed. */
export class Pipeline {
  /** The uniform block follows the storage bindings. A binding that the program lacks has no type. */
  readonly bindingTypes: (GPUBufferBindingType | undefined)[];
  readonly #name: string;
  readonly #code: string;
  readonly #constants: number[];
  #compiled: Promise<Compiled> | undefined;

  constructor(name: string, code: string, constants: number[], accesses: Uint8Array) {
    this.#name = name;
    this.#code = code;
    this.#constants = constants;
    this.bindingTypes = [...Array.from(accesses, (access) => STORAGE_TYPES[access]), "uniform"];
  }

  /** After a failure, the next call tries again. */
  compiled(device: GPUDevice): Promise<Compiled> {
    this.#compiled ??= this.#compile(device).catch((cause) => {
      this.#compiled = undefined;
      if (cause instanceof AnyattnError) throw cause;
      const message = `WebGPU failed while compiling ${this.#name}: ${messageOf(cause)}`;
      throw new AnyattnError("device-error", message, { cause });
    });
    return this.#compiled;
  }

  async #compile(device: GPUDevice): Promise<Compiled> {
    const label = `anyattn ${this.#name}`;
    const entries = this.bindingTypes.flatMap((type, binding) =>
      type ? [{ binding, visibility: GPUShaderStage.COMPUTE, buffer: { type } }] : [],
    );
    const { layout, module } = await checked(device, `compiling ${this.#name}`, () => ({
      layout: device.createBindGroupLayout({ entries }),
      module: device.createShaderModule({ label, code: this.#code }),
    }));
    // Setting a constant that the program does not declare would be an error.
    const declared = [...this.#constants.entries()].filter(([id]) => this.#code.includes(`@id(${id})`));
    const pipeline = await device.createComputePipelineAsync({
      label,
      layout: device.createPipelineLayout({ bindGroupLayouts: [layout] }),
      compute: { module, entryPoint: "main", constants: Object.fromEntries(declared) },
    });
    return { pipeline, layout };
  }
}

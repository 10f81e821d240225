// This runs the conformance cases of ../native/kit.cpp through the package, and has their results judged there.
import type * as Anyattn from "../src/index.js";
import { Wasm } from "../src/wasm.js";

export type Pass = "forward" | "backward" | "append";

export interface Case {
  number: number;
  name: string;
  description: string;
  passes: Pass[];
}

export interface Verdict {
  pass: Pass;
  faults: string[];
  largestError: number | null;
  /** This is the largest ratio of an element's error to its allowance. It is null where it is infinite. */
  worstRatio: number | null;
}

/** All operands of an open case lie in one arena, in the kit's memory. */
interface OpenCase {
  address: number;
  bytes: number;
  operands: Record<string, Omit<Anyattn.Tensor, "data">>;
  options: Anyattn.AttentionOptions;
  seed: string;
  badOperand: string;
}

interface Exports {
  kit_version(): number;
  kit_list_cases(): number;
  kit_open_case(number: number): number;
  kit_judge(isBackward: boolean): number;
}

const GRADIENTS = ["dOut", "dLse", "dq", "dk", "dv", "dbias", "dsinks", "dRelativeBias"];

export class Kit {
  readonly version: string;
  readonly cases: Case[];
  readonly #wasm: Wasm<Exports>;
  readonly #anyattn: typeof Anyattn;

  private constructor(wasm: Wasm<Exports>, anyattn: typeof Anyattn) {
    this.#wasm = wasm;
    this.#anyattn = anyattn;
    this.version = wasm.text(wasm.exports.kit_version());
    this.cases = this.#value(wasm.exports.kit_list_cases());
  }

  /** `anyattn` is the package under test. */
  static async load(anyattn: typeof Anyattn): Promise<Kit> {
    return new Kit(await Wasm.load<Exports>(new URL("kit.wasm", import.meta.url)), anyattn);
  }

  named(name: string): Case {
    const found = this.cases.find((each) => each.name === name);
    if (!found) throw new Error(`there is no conformance case ${name}`);
    return found;
  }

  /** Runs the passes of a case until one fails. */
  async check(spec: Case, device: Anyattn.Device, passes = spec.passes): Promise<Verdict[]> {
    const open = this.#value<OpenCase>(this.#wasm.exports.kit_open_case(spec.number));
    const arena = () => this.#wasm.bytes(open.address, open.bytes);
    const tensor = await this.#anyattn.upload(device, { data: arena(), shape: [open.bytes] });
    const verdicts: Verdict[] = [];
    try {
      for (const pass of passes) {
        const refusal = await this.#run(pass, open, tensor.data, device).then(() => "", String);
        if (device === "cpu" && open.badOperand) {
          const faults = refusal.includes(open.badOperand) ? [] : [`${open.badOperand} must be refused: ${refusal}`];
          verdicts.push({ pass, faults, largestError: 0, worstRatio: 0 });
        } else if (refusal) {
          verdicts.push({ pass, faults: [refusal], largestError: null, worstRatio: null });
        } else {
          const { data } = await this.#anyattn.download(device, tensor);
          arena().set(data as Uint8Array);
          verdicts.push({
            pass,
            ...this.#value<Omit<Verdict, "pass">>(this.#wasm.exports.kit_judge(pass === "backward")),
          });
        }
        if (verdicts.at(-1)?.faults.length) break;
      }
    } finally {
      tensor.data.destroy();
    }
    return verdicts;
  }

  async #run(pass: Pass, open: OpenCase, data: Anyattn.TensorData, device: Anyattn.Device): Promise<unknown> {
    const tensors = Object.entries(open.operands)
      .map(([name, view]) => [name.replace(/_(.)/g, (_, letter) => letter.toUpperCase()), { ...view, data }] as const)
      .filter(([name]) => pass === "backward" || !GRADIENTS.includes(name));
    type Positional = Record<"q" | "k" | "v" | "dOut" | "out" | "lse" | "kCache" | "vCache" | "slots", Anyattn.Tensor>;
    const { q, k, v, dOut, out, lse, kCache, vCache, slots, ...more } = Object.fromEntries(tensors) as Positional;
    const { attention, attentionBackward, appendKv } = this.#anyattn;
    if (pass === "append") return appendKv(kCache, vCache, k, v, slots, { ...open.options, ...more, device });
    const options = { ...open.options, seed: BigInt(open.seed), ...more, device };
    const unasked = { dsinks: false, dRelativeBias: false };
    if (pass === "backward") return attentionBackward(dOut, q, k, v, out, lse, { ...unasked, ...options });
    return attention(q, k, v, { ...options, out, lse });
  }

  #value<Value>(address: number): Value {
    const { value, error } = JSON.parse(this.#wasm.text(address));
    if (error) throw new Error(error);
    return value;
  }
}

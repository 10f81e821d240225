// This turns the arguments of a public function into the fields of the C structs. The library then validates them.
import { isHostArray } from "./dtypes.js";
import { classOf, refuse, refuseValue } from "./errors.js";
import type { CallKind, Layout, Layouts, SettingType } from "./library.js";
import { denseOperand, type Operand, readOperand } from "./operands.js";
import type { DType } from "./types.js";

export type Setting = number | bigint | string;
export type Arguments = Record<string, unknown>;

/** A call's settings and operands go by the names of their C fields. */
export interface Call {
  kind: CallKind;
  settings: Map<string, Setting>;
  operands: Map<string, Operand>;
}

const FUNCTIONS = { forward: "attention", backward: "attentionBackward", append: "appendKv" };
const FORMATS = { q8_0: 1, q4_0: 2 };
const CHOICES: Record<string, Record<string, number>> = {
  layout: { bhsd: 0, bshd: 1 },
  k_format: FORMATS,
  v_format: FORMATS,
};
const OPTIONAL_RESULTS = ["lse", "dbias", "dsinks", "dRelativeBias"];
const GRADIENTS = { q: "dq", k: "dk", v: "dv", bias: "dbias", sinks: "dsinks", relative_bias: "d_relative_bias" };
const BLOCK_ELEMENTS = 32;
const BLOCK_BYTES: Record<number, number> = { [FORMATS.q8_0]: 34, [FORMATS.q4_0]: 18 };
const LARGEST_I32 = 2 ** 31 - 1;

/** Copies the lists and plain objects among the arguments, so that the caller may change them while the call waits. */
export function snapshot(value: unknown, depth = 6): unknown {
  if (depth > 0 && Array.isArray(value)) return Array.from(value, (each) => snapshot(each, depth - 1));
  if (depth === 0 || classOf(value) !== "Object" || Object.getPrototypeOf(value) !== Object.prototype) return value;
  return Object.fromEntries(Object.entries(value as object).map(([name, each]) => [name, snapshot(each, depth - 1)]));
}

/** Gives a snapshot of the options, with those that are inherited or are getters of a class. */
export function snapshotOptions(options: unknown): Arguments {
  if (classOf(options) !== "Object") refuseValue("options", options, "an object");
  const members: Arguments = {};
  for (let level = options; level !== null && level !== Object.prototype; level = Object.getPrototypeOf(level)) {
    for (const name of Object.getOwnPropertyNames(level)) {
      const value = (options as Arguments)[name];
      if (level === options || typeof value !== "function") members[name] = snapshot(value);
    }
  }
  return members;
}

function camelCase(name: string): string {
  return name.replace(/_(.)/g, (_, letter: string) => letter.toUpperCase());
}

function readSetting(field: string, type: SettingType, name: string, value: unknown): Setting {
  const choices = CHOICES[field];
  if (choices) {
    if (typeof value === "string" && Object.hasOwn(choices, value)) return choices[value] as number;
    refuseValue(name, value, `"${Object.keys(choices).join('" or "')}"`);
  }
  switch (type) {
    case "flag":
      return typeof value === "boolean" ? Number(value) : refuseValue(name, value, "true or false");
    case "i32":
      return typeof value === "number" && (value | 0) === value ? value : refuseValue(name, value, "a 32-bit integer");
    case "u64": {
      const number = typeof value === "bigint" || Number.isSafeInteger(value) ? BigInt(value as number) : undefined;
      if (number !== undefined && number >= -(2n ** 63n) && number < 2n ** 64n) return number;
      return refuseValue(name, value, "a safe integer or a bigint of 64 bits");
    }
    case "f64":
      // The C ABI would take an operand's scale of 0 for the default, which is 1.
      if (field.endsWith("_scale") && value === 0) refuseValue(name, value, "positive");
      return typeof value === "number" ? value : refuseValue(name, value, "a number");
    case "text":
      return typeof value === "string" ? value : refuseValue(name, value, "a string");
  }
}

// Every bound beyond 32 bits means the same, and callers write "no limit" as Infinity.
function readWindow(window: unknown, settings: Map<string, Setting>): void {
  if (!Array.isArray(window) || window.length !== 2) refuseValue("window", window, "[left, right]");
  for (const [index, side] of ["left", "right"].entries()) {
    const bound = window[index] ?? Infinity;
    if (typeof bound === "number" && bound > LARGEST_I32) continue;
    settings.set(`window_${side}`, readSetting("", "i32", `window's ${side}`, bound));
  }
}

type Reader = (call: Call, value: unknown) => void;

/** Gives a reader for each argument that this kind of call takes. */
function readersOf(layouts: Layouts, kind: CallKind): Map<string, Reader> {
  const readers = new Map<string, Reader>();
  const { settings }: Layout = kind === "append" ? layouts.append : layouts.options;
  for (const [field, { type }] of Object.entries(settings)) {
    const name = camelCase(field);
    if (field.startsWith("window_")) {
      readers.set("window", (call, value) => readWindow(value, call.settings));
    } else if (!field.startsWith("has_")) {
      readers.set(name, (call, value) => call.settings.set(field, readSetting(field, type, name, value)));
    }
  }
  for (const [field, { dtype, isWritten }] of Object.entries(layouts[kind].operands)) {
    const name = camelCase(field);
    const asSetting = readers.get(name); // The seed is either.
    readers.set(name, (call, value) => {
      if (asSetting && typeof value !== "object") return asSetting(call, value);
      if (isWritten && (Array.isArray(value) || isHostArray(value))) {
        refuseValue(name, value, "a tensor, such as { data, shape }");
      }
      call.operands.set(field, { ...readOperand(name, value, dtype), isWritten });
    });
  }
  return readers;
}

const readersByKind: Partial<Record<CallKind, Map<string, Reader>>> = {};

function refuseUnknown(name: string, kind: CallKind, known: Iterable<string>): never {
  const plain = (text: string) => text.replaceAll("_", "").toLowerCase();
  const meant = [...known].find((each) => plain(each) === plain(name));
  refuse(`${FUNCTIONS[kind]} has no option ${name}${meant ? `; it has ${meant}` : ""}`);
}

// A q with the wrong number of axes gets some shape, and the library then refuses q by name.
function addResults({ kind, settings, operands }: Call, wanted: Arguments): void {
  const add = (field: string, dtype: DType, shape: readonly number[]) => {
    if (operands.has(field)) return;
    operands.set(field, { ...denseOperand(camelCase(field), undefined, dtype, shape), isWritten: true });
  };
  const [q, v] = [operands.get("q"), operands.get("v")];
  if (kind === "forward" && q && v) {
    const blockBytes = BLOCK_BYTES[settings.get("v_format") as number];
    const stored = v.shape.at(-1) ?? 0;
    const valueDim = blockBytes ? Math.floor(stored / blockBytes) * BLOCK_ELEMENTS : stored;
    add("out", q.dtype === "e4m3" ? "bf16" : q.dtype, [...q.shape.slice(0, -1), valueDim]);
    const rows = q.shape.slice(0, -1);
    const hasHeadsLast = rows.length === 2 || settings.get("layout") === CHOICES.layout?.bshd;
    if (wanted.lse) add("lse", "f32", hasHeadsLast ? [...rows.slice(0, -2), ...rows.slice(-2).reverse()] : rows);
  }
  if (kind !== "backward") return;
  for (const [field, gradient] of Object.entries(GRADIENTS)) {
    const model = operands.get(field);
    const request = wanted[camelCase(gradient)];
    if (request === true && !model) refuse(`${camelCase(gradient)} is true, but ${camelCase(field)} is missing`);
    if (model && (request ?? field !== "bias")) add(gradient, model.dtype, model.shape);
  }
}

/** `positional` are the function's tensors, and `options` the rest but for the device and the encoder. */
export function readCall(layouts: Layouts, kind: CallKind, positional: Arguments, options: Arguments): Call {
  readersByKind[kind] ??= readersOf(layouts, kind);
  const readers = readersByKind[kind];
  const call: Call = { kind, settings: new Map(), operands: new Map() };
  for (const [name, value] of Object.entries(positional)) {
    const isOptional = kind === "append" && ["v", "vCache"].includes(name);
    if (value !== undefined && value !== null) readers.get(name)?.(call, value);
    else if (name === "lse") refuse("lse is missing; attention gives it with the option lse: true");
    else if (!isOptional) refuse(`${name} is missing`);
  }
  const known = () => [...readers.keys()].filter((name) => !Object.hasOwn(positional, name));
  for (const [name, value] of Object.entries(options)) {
    if (value === undefined || value === null) continue;
    const reader = Object.hasOwn(positional, name) ? undefined : readers.get(name);
    if (!reader) refuseUnknown(name, kind, known());
    if (typeof value !== "boolean" || !OPTIONAL_RESULTS.includes(name)) reader(call, value);
  }
  const dropout = call.settings.get("dropout");
  if (dropout && !call.settings.has("seed") && !call.operands.has("seed")) {
    refuse(`dropout is ${dropout}, but there is no seed; backward needs the one forward had`);
  }
  addResults(call, options);
  return call;
}

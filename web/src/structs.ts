// This writes a call into the structs of the C ABI, and hands those to the library.
import type { Call, Setting } from "./call.js";
import { bytesOf, DTYPES } from "./dtypes.js";
import type { Layout, Library, Scope, SettingType } from "./library.js";
import { isOnHost, type Operand, spanOf } from "./operands.js";

/** An operand's element with all indices 0 lies so many bytes from a pointer or a buffer's handle. */
export interface Address {
  data: number;
  byteOffset: number;
}

type Locate = (operand: Operand, field: string) => Address;

const TENSOR = { data: 0, byteOffset: 8, dtype: 16, rank: 20, shape: 24, strides: 56 };
const PASSES = { forward: 0, backward: 1 };

function writeTensor(view: DataView, operand: Operand, { data, byteOffset }: Address): void {
  view.setUint32(TENSOR.data, data, true);
  view.setBigInt64(TENSOR.byteOffset, BigInt(byteOffset), true);
  view.setInt32(TENSOR.dtype, DTYPES[operand.dtype].code, true);
  view.setInt32(TENSOR.rank, operand.shape.length, true);
  for (const member of ["shape", "strides"] as const) {
    for (const [axis, value] of operand[member].entries()) {
      view.setBigInt64(TENSOR[member] + 8 * axis, BigInt(value), true);
    }
  }
}

function writeSetting(view: DataView, type: SettingType, value: Setting): void {
  if (type === "flag") view.setUint8(0, value as number);
  else if (type === "u64") view.setBigUint64(0, value as bigint, true);
  else if (type === "f64") view.setFloat64(0, value as number, true);
  else view.setInt32(0, value as number, true);
}

// Each value is found before its view is made, since finding it may grow the memory.
function writeStruct({ wasm }: Library, scope: Scope, layout: Layout, call: Call, locate: Locate): number {
  const struct = scope.zeros(layout.size);
  wasm.view(struct).setUint32(0, layout.size, true);
  for (const [field, given] of call.settings) {
    const [setting, flag] = [layout.settings[field], layout.settings[`has_${field}`]];
    if (!setting) continue;
    const value = typeof given === "string" ? scope.text(given) : given;
    writeSetting(wasm.view(struct + setting.offset), setting.type, value);
    if (flag) writeSetting(wasm.view(struct + flag.offset), flag.type, 1);
  }
  for (const [field, operand] of call.operands) {
    const place = layout.operands[field];
    if (!place) continue;
    const address = locate(operand, field);
    writeTensor(wasm.view(struct + place.offset), operand, address);
  }
  return struct;
}

/** Runs the call on one of the library's devices. */
export function runCall(library: Library, device: number, call: Call, locate: Locate): void {
  const { exports, layouts } = library;
  library.scoped((scope) => {
    const write = (layout: Layout) => writeStruct(library, scope, layout, call, locate);
    library.check(
      call.kind === "append"
        ? exports.anyattn_append_kv(device, write(layouts.append), 0)
        : exports.anyattn_run(device, PASSES[call.kind], write(layouts.options), write(layouts[call.kind]), 0),
    );
  });
}

/**
 * Refuses a call that breaks a rule, before any memory is taken for it. With `readsIndices` it also refuses the bad
 * lengths, offsets, pages and slots in typed arrays, which a GPU could only answer with NaN.
 */
export function checkCall(library: Library, call: Call, readsIndices: boolean): void {
  const { exports, layouts } = library;
  library.scoped((scope) => {
    const locate: Locate = (operand, field) => {
      const isIndex = layouts[call.kind].operands[field]?.dtype === "i32";
      if (!readsIndices || !isIndex || !isOnHost(operand)) return { data: 0, byteOffset: 0 };
      const { begin, end } = spanOf(operand);
      return { data: scope.copy(bytesOf(operand.data).subarray(begin, end)), byteOffset: operand.byteOffset - begin };
    };
    const write = (layout: Layout) => writeStruct(library, scope, layout, call, locate);
    library.check(
      call.kind === "append"
        ? exports.anyattn_check_slots(write(layouts.append))
        : exports.anyattn_check_indices(PASSES[call.kind], write(layouts.options), write(layouts[call.kind])),
    );
  });
}

/** These follow the values of anyattn_status, from 1. */
const STATUSES = [
  "invalid-argument",
  "unsupported",
  "device-unavailable",
  "out-of-memory",
  "device-error",
  "internal-error",
  "interrupted",
] as const;

export type Status = (typeof STATUSES)[number];

/** Every failure is one of these. After "invalid-argument" or "unsupported", nothing has been written or recorded. */
export class AnyattnError extends Error {
  override readonly name = "AnyattnError";
  readonly status: Status;

  constructor(status: Status, message: string, options?: ErrorOptions) {
    super(message, options);
    this.status = status;
  }
}

/** WebGPU itself has failed, and so some buffer that later calls would use again may be invalid. */
export class WebgpuError extends AnyattnError {}

export function statusOf(code: number): Status {
  return STATUSES[code - 1] ?? "internal-error";
}

export function codeOf(status: Status): number {
  return STATUSES.indexOf(status) + 1;
}

export function refuse(message: string): never {
  throw new AnyattnError("invalid-argument", message);
}

/** Refuses a value, which the message shows briefly. */
export function refuseValue(name: string, value: unknown, wanted: string): never {
  refuse(`${name} is ${shown(value)}, but must be ${wanted}`);
}

function shown(value: unknown): string {
  if (typeof value === "string") return JSON.stringify(value);
  if (typeof value === "bigint") return `${value}n`;
  if (Array.isArray(value) && value.length <= 8) return `[${value.map(shown).join(", ")}]`;
  if (value === null || !["object", "function"].includes(typeof value)) return String(value);
  return `of type ${classOf(value)}`;
}

/** Unlike `instanceof`, this also knows the objects of another frame. */
export function classOf(value: unknown): string {
  return Object.prototype.toString.call(value).slice("[object ".length, -1);
}

export function messageOf(error: unknown): string {
  return error instanceof Error ? error.message : String(error);
}

// Calls take turns, so that they take effect in the order in which they were made, whatever each has to wait for.
import { AnyattnError, messageOf } from "./errors.js";
import { type Library, loadLibrary } from "./library.js";

let lastTurn: Promise<void> = Promise.resolve();

/** Starts `work` when the library is loaded, and all earlier work has called `endTurn` or ended. */
export async function inTurn<Value>(
  work: (library: Library, endTurn: () => void) => Value | Promise<Value>,
): Promise<Value> {
  const earlier = lastTurn;
  let endTurn!: () => void;
  lastTurn = new Promise((resolve) => {
    endTurn = resolve;
  });
  try {
    await earlier;
    return await work(await loadLibrary(), endTurn);
  } catch (cause) {
    if (cause instanceof AnyattnError) throw cause;
    // An array that cannot be allocated gives a RangeError.
    throw new AnyattnError(cause instanceof RangeError ? "out-of-memory" : "internal-error", messageOf(cause), {
      cause,
    });
  } finally {
    endTurn();
  }
}

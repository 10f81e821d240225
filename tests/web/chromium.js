// This drives headless Chromium over its DevTools pipe.
import { spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";

const PROGRAM = process.env.ANYATTN_CHROMIUM;
export const NEEDS_CHROMIUM = { skip: !PROGRAM && "Chromium is neither installed nor to be had from apt" };

// Its sandbox refuses to run as root. It can reach no host but this one.
const FLAGS = [
  "--headless",
  "--no-sandbox",
  "--remote-debugging-pipe",
  "--enable-unsafe-webgpu",
  "--use-webgpu-adapter=swiftshader",
  "--disable-gpu-watchdog",
  "--disable-background-networking",
  "--disable-component-update",
  "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
];

export class Chromium {
  /** These are the page's uncaught errors, and the warnings and errors that the browser has logged for it. */
  complaints = [];
  #folder = mkdtempSync(join(tmpdir(), "anyattn-chromium-"));
  #process;
  #waiting = new Map();
  #lastId = 0;
  #session;

  static async start(flags = []) {
    const chromium = new Chromium(flags);
    const { targetId } = await chromium.call("Target.createTarget", { url: "about:blank" });
    chromium.#session = (await chromium.call("Target.attachToTarget", { targetId, flatten: true })).sessionId;
    for (const domain of ["Page", "Runtime", "Log"]) await chromium.call(`${domain}.enable`);
    return chromium;
  }

  constructor(flags) {
    const stdio = ["ignore", "ignore", "ignore", "pipe", "pipe"];
    this.#process = spawn(PROGRAM, [...FLAGS, ...flags, `--user-data-dir=${this.#folder}`], { stdio });
    let received = "";
    this.#process.stdio[4].setEncoding("utf8").on("data", (text) => {
      const messages = (received + text).split("\0");
      received = messages.pop();
      for (const message of messages) this.#receive(JSON.parse(message));
    });
    this.#process.on("exit", () => {
      for (const { reject } of this.#waiting.values()) reject(new Error("Chromium has ended"));
    });
  }

  call(method, params = {}) {
    const id = ++this.#lastId;
    this.#process.stdio[3].write(`${JSON.stringify({ id, method, params, sessionId: this.#session })}\0`);
    return this.#next(id);
  }

  async open(url) {
    await Promise.all([this.#next("Page.loadEventFired"), this.call("Page.navigate", { url })]);
  }

  /** Calls the function in the page, so it can use nothing from around it. Arguments and result travel as JSON. */
  async evaluate(func, ...values) {
    const expression = `(${func})(...${JSON.stringify(values)})`;
    const options = { expression, awaitPromise: true, returnByValue: true, userGesture: true };
    const { result, exceptionDetails } = await this.call("Runtime.evaluate", options);
    if (exceptionDetails) throw new Error(exceptionDetails.exception.description);
    return result.value;
  }

  async close() {
    this.#process.stdio[3].end();
    if (this.#process.exitCode === null) await once(this.#process, "exit");
    rmSync(this.#folder, { recursive: true, force: true, maxRetries: 10 });
  }

  #next(key) {
    return new Promise((resolve, reject) => this.#waiting.set(key, { resolve, reject }));
  }

  #receive({ id, method, params, result, error }) {
    if (method === "Runtime.exceptionThrown") this.complaints.push(params.exceptionDetails.exception?.description);
    if (method === "Log.entryAdded" && ["warning", "error"].includes(params.entry.level)) {
      this.complaints.push(params.entry.text);
    }
    if (method === "Inspector.targetCrashed") this.#process.kill();
    const waiter = this.#waiting.get(id ?? method);
    this.#waiting.delete(id ?? method);
    if (error) waiter?.reject(new Error(error.message));
    else waiter?.resolve(result);
  }
}

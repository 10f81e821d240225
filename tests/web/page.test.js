// These tests use the page as a visitor does, served by the manual's command.
import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { createInterface } from "node:readline";
import { after, before, suite, test } from "node:test";
import { Chromium, NEEDS_CHROMIUM } from "./chromium.js";
import { ROOT } from "./installed.js";

const MARKUP = '<img src="x" onerror="document.title = 1"> & <b>';

/** Presses the button, and gives what the page shows in the end and the statuses on the way. */
async function visit() {
  const byId = (id) => document.getElementById(id);
  const untilEnabled = async () => {
    while (byId("run").disabled) await new Promise((resolve) => setTimeout(resolve, 50));
  };
  const statuses = [];
  new MutationObserver(() => statuses.push(byId("status").textContent)).observe(byId("status"), { childList: true });
  await untilEnabled();
  byId("run").click();
  await untilEnabled();
  const texts = (selector) => [...document.querySelectorAll(selector)].map(({ textContent }) => textContent);
  const bars = [...document.querySelectorAll(".fill")].map((bar) => bar.getBoundingClientRect().width);
  return { statuses, bars, facts: texts("dd"), results: texts("td:last-child"), report: byId("report").value };
}

suite("the page", NEEDS_CHROMIUM, () => {
  let server;
  let url;
  let chromium;

  async function open(query, prologue) {
    const { identifier } = await chromium.call("Page.addScriptToEvaluateOnNewDocument", { source: prologue });
    await chromium.open(url + query);
    await chromium.call("Page.removeScriptToEvaluateOnNewDocument", { identifier });
    const shown = await chromium.evaluate(visit);
    assert.deepEqual(chromium.complaints.splice(0), []);
    return shown;
  }

  before(async () => {
    server = spawn("python3", ["scripts/web.py", "serve", "--port", "0"], {
      cwd: ROOT,
      stdio: ["ignore", "pipe", "ignore"],
    });
    for await (const line of createInterface({ input: server.stdout })) {
      url = line.match(/^Open (http:\/\/127\.0\.0\.1:\d+\/)/)?.[1];
      if (url) break;
    }
    chromium = await Chromium.start();
  });
  after(() => {
    server.kill();
    return chromium.close();
  });

  test("it checks and times a GPU, shows the adapter's text as text, and fits a phone", async () => {
    const rename = `Object.defineProperty(GPUAdapterInfo.prototype, "description", { value: ${JSON.stringify(MARKUP)} })`;
    const { statuses, bars, facts, results, report } = await open("", rename);
    assert.equal(statuses.at(-1), "All 4 checks and 2 timings passed.", report);
    assert.ok(statuses.includes("Step 1 of 5: compiling and checking founding/causal-128/f32"));
    assert.deepEqual(results, Array(4).fill("passed"));
    assert.deepEqual(
      bars.map((width) => width > 0),
      Array(4).fill(true),
    );
    assert.match(report, /^Version: \d+\.\d+/m);
    assert.ok(facts[0].includes(MARKUP) && report.includes(MARKUP));
    assert.match(report, /passed founding\/causal-128\/f32 backward: error \d\.\de-\d, [\d.]+% of the bound/);
    assert.match(report, /128 tokens .* ms, [\d.]+ GFLOP\/s, [\d.]+ times as fast as unfused/);

    await chromium.call("Emulation.setDeviceMetricsOverride", {
      width: 320,
      height: 640,
      deviceScaleFactor: 1,
      mobile: false,
    });
    const measure = ({ documentElement: page } = document) => [
      page.scrollWidth <= page.clientWidth,
      page.querySelector("img"),
    ];
    assert.deepEqual(await chromium.evaluate(measure), [true, null]);

    await chromium.call("Emulation.setFocusEmulationEnabled", { enabled: true });
    await chromium.call("Browser.grantPermissions", { permissions: ["clipboardReadWrite", "clipboardSanitizedWrite"] });
    const copy = async () => {
      document.getElementById("copy").click();
      while (!document.getElementById("copied").textContent) await new Promise((resolve) => setTimeout(resolve, 20));
      return navigator.clipboard.readText();
    };
    assert.equal(await chromium.evaluate(copy), report);
  });

  test("it reports a GPU that computes wrongly", async () => {
    const skipWork = "GPUComputePassEncoder.prototype.dispatchWorkgroups = () => {}";
    const skipCompiling = `const create = GPUDevice.prototype.createComputePipelineAsync;
      GPUDevice.prototype.createComputePipelineAsync = function (descriptor) {
        return /Forward|Decode/.test(descriptor.label) ? Promise.reject(new Error("no compiler")) : create.call(this, descriptor);
      }`;
    const { statuses, results, report } = await open("?cases=append/bhsd/f32,", [skipWork, skipCompiling].join(";"));
    assert.deepEqual([statuses.at(-1), results], ["Of 1 check and 2 timings, 3 failed.", ["failed"]]);
    assert.match(report, /FAILED append\/bhsd\/f32 .*\n {2}k_cache: \d+ bytes of the given slots are wrong/);
    assert.match(report, /FAILED: WebGPU failed while compiling TallForward: no compiler/);
  });

  test("it names the case at which the device failed", async () => {
    const lose = "GPUQueue.prototype.writeBuffer = () => { throw new Error('gone'); }";
    const { statuses } = await open("?cases=append/bhsd/f32", lose);
    assert.match(statuses.at(-1), /^The run ended early, while compiling and checking append\/bhsd\/f32: .*gone/);
  });

  test("without WebGPU it says so, and checks the CPU", async () => {
    const { statuses, bars, facts } = await open("", "delete Navigator.prototype.gpu");
    assert.match(facts[0], /^the CPU, in WebAssembly, since this browser offers no WebGPU/);
    assert.match(statuses.at(-1), /^All \d\d checks and 5 timings passed/);
    assert.equal(bars.length, 5);
  });
});

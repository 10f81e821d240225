// These tests run the installed package in Chromium, on a device that has WebGPU's default limits and no features.
import assert from "node:assert/strict";
import { readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { after, before, suite, test } from "node:test";
import { Chromium, NEEDS_CHROMIUM } from "./chromium.js";
import { GPU_SCENARIOS } from "./gpu-scenarios.js";
import { BUILD, IS_FULL, PACKAGE, ROOT, SITE } from "./installed.js";
import { SCENARIOS } from "./scenarios.js";
import { serve } from "./server.js";

suite("WebGPU in Chromium", NEEDS_CHROMIUM, () => {
  let chromium;
  // An error that escaped the package's scopes would be among the complaints.
  const evaluate = async (...values) => {
    const result = await chromium.evaluate(...values);
    assert.deepEqual(chromium.complaints.splice(0), []);
    return result;
  };

  before(async () => {
    chromium = await Chromium.start();
    await chromium.open(await serve({ package: PACKAGE, site: SITE, tests: join(ROOT, "tests/web") }));
    await evaluate(async () => {
      const { GPU_SCENARIOS, newDevice } = await import("/tests/gpu-scenarios.js");
      window.scenarios = { ...(await import("/tests/scenarios.js")).SCENARIOS, ...GPU_SCENARIOS };
      window.anyattn = await import("anyattn");
      window.device = await newDevice();
    });
  });
  after(() => chromium.close());

  test("every program compiles without a warning", async () => {
    const examine = async (code) => {
      device.pushErrorScope("validation");
      const { messages } = await device.createShaderModule({ code }).getCompilationInfo();
      await device.popErrorScope();
      return messages.map(({ message }) => message).join();
    };
    const folder = join(BUILD, "src/shader/programs");
    const names = readdirSync(folder).filter((name) => name.endsWith(".wgsl"));
    assert.ok(names.length > 20);
    for (const name of names) assert.equal(await evaluate(examine, readFileSync(join(folder, name), "utf8")), "", name);
    const unevenBarrier = `@compute @workgroup_size(2) fn main(@builtin(local_invocation_index) thread: u32) {
      if (thread == 0) { workgroupBarrier(); } }`;
    assert.match(await evaluate(examine, unevenBarrier), /uniform control flow/);
  });

  for (const name of Object.keys(SCENARIOS))
    test(name, () => evaluate((each) => scenarios[each](anyattn, device), name));

  test("conformance cases pass", async () => {
    const check = async (isFull) => {
      const kit = await (await import("/site/page/kit.js")).Kit.load(anyattn);
      const few = ["paged/window-q1/f32", "append/q4_0/f16"];
      const more = [...(await import("/site/page/sample.js")).SAMPLE, "mix/119/f16"];
      const verdicts = [];
      for (const name of isFull ? [...few, ...more] : few) {
        for (const { faults } of await kit.check(kit.named(name), device))
          verdicts.push(faults.map((each) => `${name}: ${each}`));
      }
      return verdicts;
    };
    const verdicts = await evaluate(check, IS_FULL);
    assert.ok(verdicts.length >= 2);
    assert.deepEqual(verdicts.flat(), []);
  });

  test("the manual's example for an engine runs", async () => {
    const code = readFileSync(join(ROOT, "docs/javascript.md"), "utf8").match(/^```js\n(.*?)^```/gms)[1];
    const run = async (source) =>
      (await import(URL.createObjectURL(new Blob([source], { type: "text/javascript" })))).found;
    const check = `export const found = [...(await (await import("anyattn")).download(device, out)).data];`;
    assert.deepEqual([...new Set(await evaluate(run, `${code.slice(5, -3)}${check}`))], [0.5]);
  });

  for (const name of Object.keys(GPU_SCENARIOS))
    test(name, () => evaluate((each) => scenarios[each](anyattn, device), name));
});

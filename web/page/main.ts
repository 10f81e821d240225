// The page checks the visitor's GPU against the f64 reference, times it, and words a report. It sends nothing.
import { messageOf } from "../src/errors.js";
import * as anyattn from "../src/index.js";
import { SMALL_WORKLOADS, time, WORKLOADS } from "./benchmark.js";
import { type Findings, failureCount, summary } from "./findings.js";
import { type Case, Kit } from "./kit.js";
import { SAMPLE, SMALL_SAMPLE } from "./sample.js";
import { byId, draw } from "./view.js";

const button = byId<HTMLButtonElement>("run");
const progress = byId<HTMLProgressElement>("progress");
const status = byId("status");

async function requestAdapter(): Promise<GPUAdapter | undefined> {
  return (await navigator.gpu?.requestAdapter({ powerPreference: "high-performance" })) ?? undefined;
}

function describe(adapter: GPUAdapter | undefined): Findings["system"] {
  const browser: [string, string] = ["Browser", navigator.userAgent];
  if (!adapter) {
    const reason = isSecureContext ? "this browser offers no WebGPU" : "WebGPU needs https or localhost";
    return [["Device", `the CPU, in WebAssembly, since ${reason}`], browser];
  }
  const { info, limits } = adapter;
  const name = [info?.vendor, info?.architecture, info?.device, info?.description].filter(Boolean).join(", ");
  const memory = `${limits.maxComputeWorkgroupStorageSize / 2 ** 10} KiB of shared memory`;
  return [
    ["Device", `${name || "a GPU that gives no name"}${info?.isFallbackAdapter ? " (emulated on the CPU)" : ""}`],
    ["Adapter's limits", `bindings of ${Math.round(limits.maxStorageBufferBindingSize / 2 ** 20)} MiB, ${memory}`],
    browser,
  ];
}

/** The address may name other cases, as in ?cases=decode/,paged/. Each is a part of their names. */
function chosenCases(kit: Kit, sample: string[]): Case[] {
  const parts = new URLSearchParams(location.search).get("cases")?.split(",").filter(Boolean);
  if (!parts?.length) return sample.map((name) => kit.named(name));
  const cases = kit.cases.filter(({ name }) => parts.some((part) => name.includes(part)));
  if (cases.length === 0) throw new Error(`no conformance case has ${parts.join(" or ")} in its name`);
  return cases;
}

async function examine(findings: Findings, device: anyattn.Device, isEmulated: boolean): Promise<void> {
  const [kit] = await Promise.all([Kit.load(anyattn), anyattn.load()]);
  findings.system.push(["Version", kit.version]);
  const cases = chosenCases(kit, isEmulated ? SMALL_SAMPLE : SAMPLE);
  const workloads = isEmulated ? SMALL_WORKLOADS : WORKLOADS;
  progress.max = cases.length + workloads.length;
  progress.value = 0;
  const step = async (title: string, work: () => Promise<unknown>) => {
    status.textContent = `Step ${progress.value + 1} of ${progress.max}: ${title}`;
    findings.step = title;
    draw(findings);
    await new Promise((resolve) => setTimeout(resolve));
    await work();
    findings.step = undefined;
    progress.value += 1;
  };
  for (const spec of cases) {
    await step(`compiling and checking ${spec.name}`, async () => {
      for (const verdict of await kit.check(spec, device)) findings.checks.push({ spec, verdict });
    });
  }
  for (const workload of workloads) {
    await step(`timing ${workload.name}`, async () => {
      findings.timings.push(await time(device, workload).catch((error) => ({ workload, fault: messageOf(error) })));
    });
  }
}

async function run(): Promise<void> {
  button.disabled = true;
  // A driver that hangs still leaves a report of all that came before.
  byId("sharing").hidden = false;
  progress.hidden = false;
  progress.removeAttribute("value");
  status.className = "";
  status.textContent = "Loading";
  const findings: Findings = { system: [], checks: [], timings: [] };
  let device: GPUDevice | undefined;
  try {
    const adapter = await requestAdapter();
    findings.system = describe(adapter);
    draw(findings);
    device = await adapter?.requestDevice();
    await examine(findings, device ?? "cpu", adapter?.info?.isFallbackAdapter === true);
  } catch (error) {
    findings.fault = messageOf(error);
  }
  device?.destroy();
  draw(findings);
  status.textContent = summary(findings);
  status.className = failureCount(findings) > 0 ? "failed" : "passed";
  progress.hidden = true;
  byId("copied").textContent = "";
  button.textContent = "Run again";
  button.disabled = false;
}

async function copyReport(): Promise<void> {
  const report = byId<HTMLTextAreaElement>("report");
  report.select();
  try {
    await navigator.clipboard.writeText(report.value);
    byId("copied").textContent = "Copied.";
  } catch {
    byId("copied").textContent = "The browser has refused. The report is selected, so copy it yourself.";
  }
}

button.addEventListener("click", run);
byId("copy").addEventListener("click", copyReport);
const adapter = await requestAdapter().catch(() => undefined);
draw({ system: describe(adapter), checks: [], timings: [] });
button.textContent = adapter ? "Check this GPU" : "Check this CPU";
button.disabled = false;

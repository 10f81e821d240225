// Findings are what the page has learned so far. This file also words them, for the page and for the report.
import type { Timing, Workload } from "./benchmark.js";
import type { Case, Verdict } from "./kit.js";

export interface Findings {
  /** These facts about the device and the browser are somebody else's text. */
  system: [name: string, value: string][];
  checks: { spec: Case; verdict: Verdict }[];
  timings: (Timing | { workload: Workload; fault: string })[];
  /** This is what ended the run early. */
  fault?: string;
  /** This is the step that is under way, or at which the run ended early. */
  step?: string | undefined;
}

export function rounded(value: number): string {
  return Number(value.toPrecision(3)).toString();
}

export function errorText({ largestError }: Verdict): string {
  return largestError === null ? "none given" : largestError === 0 ? "0" : largestError.toExponential(1);
}

export function shareText({ worstRatio }: Verdict): string {
  return worstRatio === null ? "beyond it" : `${rounded(100 * worstRatio)}%`;
}

export function sizesText({ heads, queries, keys, dim, causal }: Workload): string {
  return `${heads} heads of ${dim}, ${queries} × ${keys}${causal ? ", causal" : ""}`;
}

export function speedText({ milliseconds, gigaflops, unfusedMilliseconds }: Timing): string {
  const rate = `${rounded(gigaflops)} GFLOP/s`;
  return unfusedMilliseconds
    ? `${rate}, ${rounded(unfusedMilliseconds / milliseconds)} times as fast as unfused`
    : rate;
}

export function failureCount({ checks, timings, fault }: Findings): number {
  const failed = checks.filter(({ verdict }) => verdict.faults.length > 0);
  return failed.length + timings.filter((each) => "fault" in each).length + (fault ? 1 : 0);
}

export function summary(findings: Findings): string {
  const { checks, timings, fault, step } = findings;
  if (fault) return `The run ended early${step ? `, while ${step}` : ""}: ${fault}`;
  if (step) return `The run has not ended, and is ${step}.`;
  const failed = failureCount(findings);
  const all = `${checks.length} ${checks.length === 1 ? "check" : "checks"} and ${timings.length} timings`;
  return failed > 0 ? `Of ${all}, ${failed} failed.` : `All ${all} passed.`;
}

export function report(findings: Findings): string {
  const checks = findings.checks.flatMap(({ spec, verdict }) => [
    `${verdict.faults.length > 0 ? "FAILED" : "passed"} ${spec.name} ${verdict.pass}: ` +
      `error ${errorText(verdict)}, ${shareText(verdict)} of the bound`,
    ...verdict.faults.map((fault) => `  ${fault}`),
  ]);
  const timings = findings.timings.map((each) => {
    const result = "fault" in each ? `FAILED: ${each.fault}` : `${rounded(each.milliseconds)} ms, ${speedText(each)}`;
    return `${each.workload.name} (${sizesText(each.workload)}): ${result}`;
  });
  const system = findings.system.map(([name, value]) => `${name}: ${value}`);
  return [[`anyattn: ${summary(findings)}`], system, checks, timings].map((lines) => lines.join("\n")).join("\n\n");
}

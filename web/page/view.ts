// This draws the findings. Every string becomes a text node, and none is parsed as HTML.
import type { Timing } from "./benchmark.js";
import { errorText, type Findings, report, rounded, shareText, sizesText, speedText } from "./findings.js";

export function byId<Kind extends HTMLElement = HTMLElement>(id: string): Kind {
  return document.getElementById(id) as Kind;
}

function element(tag: string, className: string, ...children: (Node | string)[]): HTMLElement {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

function bar(kind: string, milliseconds: number, longest: number): HTMLElement {
  const fill = element("span", `fill ${kind}`);
  fill.style.width = `${(100 * milliseconds) / longest}%`;
  const time = element("span", "time", `${rounded(milliseconds)} ms`);
  return element("div", "bar", element("span", "who", kind), element("span", "track", fill), time);
}

function bars(timing: Timing, longestOfAll: number): HTMLElement[] {
  const { milliseconds, unfusedMilliseconds } = timing;
  const longest = unfusedMilliseconds ? Math.max(milliseconds, unfusedMilliseconds) : longestOfAll;
  const peer = unfusedMilliseconds ? [bar("unfused", unfusedMilliseconds, longest)] : [];
  return [bar("anyattn", milliseconds, longest), ...peer, element("p", "note", speedText(timing))];
}

function drawChart({ timings }: Findings): void {
  const longest = Math.max(...timings.map((each) => ("fault" in each ? 0 : each.milliseconds)));
  const figures = timings.map((each) => {
    const caption = element("figcaption", "", each.workload.name, element("span", "note", sizesText(each.workload)));
    return element(
      "figure",
      "",
      caption,
      ...("fault" in each ? [element("p", "failed", each.fault)] : bars(each, longest)),
    );
  });
  byId("chart").replaceChildren(...figures);
  byId("speed").hidden = timings.length === 0;
}

function drawChecks({ checks }: Findings): void {
  const rows = checks.map(({ spec, verdict }) => {
    const result = verdict.faults.length > 0 ? "failed" : "passed";
    const about = [element("span", "note", `${verdict.pass}; ${spec.description}`)];
    const faults = verdict.faults.map((fault) => element("span", "note failed", fault));
    return element(
      "tr",
      "",
      element("td", "", spec.name, ...about, ...faults),
      element("td", "number", errorText(verdict)),
      element("td", "number", shareText(verdict)),
      element("td", result, result),
    );
  });
  byId("checks").replaceChildren(...rows);
  byId("accuracy").hidden = checks.length === 0;
}

export function draw(findings: Findings): void {
  const facts = findings.system.flatMap(([name, value]) => [element("dt", "", name), element("dd", "", value)]);
  byId("system").replaceChildren(...facts);
  drawChart(findings);
  drawChecks(findings);
  byId<HTMLTextAreaElement>("report").value = report(findings);
}

import { execFileSync } from "node:child_process";
import { mkdtempSync, readdirSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { after } from "node:test";
import { fileURLToPath } from "node:url";

export const ROOT = fileURLToPath(new URL("../..", import.meta.url));
export const BUILD = join(ROOT, "build/web");
export const SITE = join(BUILD, "site");
export const TARBALL = join(
  BUILD,
  readdirSync(BUILD).find((name) => name.endsWith(".tgz")),
);
export const IS_FULL = Boolean(process.env.ANYATTN_FULL);

/** This is a user's project, in which npm has installed the package's tarball. */
export const PROJECT = mkdtempSync(join(tmpdir(), "anyattn José's project "));
export const PACKAGE = join(PROJECT, "node_modules/anyattn");
writeFileSync(join(PROJECT, "package.json"), JSON.stringify({ type: "module" }));
const offline = ["--offline", "--no-audit", "--no-fund", "--cache", join(PROJECT, "cache")];
execFileSync("npm", ["install", ...offline, TARBALL], { cwd: PROJECT, stdio: ["ignore", "ignore", "inherit"] });
after(() => rmSync(PROJECT, { recursive: true }));

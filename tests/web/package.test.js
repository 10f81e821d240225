// These tests look at the tarball as a user's project sees it.
import assert from "node:assert/strict";
import { execFileSync, spawnSync } from "node:child_process";
import { readdirSync, readFileSync, statSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { pathToFileURL } from "node:url";
import { PACKAGE, PROJECT, ROOT, TARBALL } from "./installed.js";

test("the tarball is under 600 KB, and has the library's version and its contents' licences", () => {
  assert.ok(statSync(TARBALL).size < 600_000, `${statSync(TARBALL).size} bytes`);
  const [, version] = readFileSync(join(ROOT, "CMakeLists.txt"), "utf8").match(/project\(anyattn VERSION (\S+)/);
  assert.equal(JSON.parse(readFileSync(join(PACKAGE, "package.json"))).version, version);
  const licensed = readdirSync(join(PACKAGE, "dist/licenses")).map((name) => name.split(/[-.]/)[0]);
  assert.deepEqual(licensed.sort(), ["anyattn", "emscripten", "fmt", "libcxx", "libhwy", "musl"]);
});

for (const page of ["docs/javascript.md", "web/README.md"]) {
  test(`the first example of ${page} prints what it says`, () => {
    const [, code] = readFileSync(join(ROOT, page), "utf8").match(/^```js\n(.*?)^```/ms);
    writeFileSync(join(PROJECT, "example.js"), code);
    const promised = [...code.matchAll(/^console\.log.*\/\/ (.*)\n/gm)].map(([, line]) => `${line}\n`).join("");
    assert.ok(promised);
    assert.equal(execFileSync("node", ["example.js"], { cwd: PROJECT, encoding: "utf8" }), promised);
  });
}

const CONSUMER = `
import { AnyattnError, attention, attentionBackward, appendKv, Bundle, download, upload, type Tensor } from "anyattn";
declare const device: GPUDevice;
declare const encoder: GPUCommandEncoder;
const x = { data: new Float32Array(8), shape: [1, 1, 2, 4] };
const options = { causal: true, window: [8, null] };
const { out, lse } = await attention(x, x, x, { ...options, kvLengths: [2], lse: true });
export const first: number | undefined = out.data[0];
export const dq: Float32Array = (await attentionBackward(x, x, x, x, out, lse, { dbias: false })).dq.data;
const y: Tensor<GPUBuffer> = await upload(device, x);
export const buffer: GPUBuffer = (await attention(y, y, y, { device, encoder })).out.data;
await appendKv(y, null, x, null, [[0, 1]], { device, encoder: new Bundle() });
(await attention(await upload("cpu", x), x, x)).out.data.destroy();
export const downloaded: Float32Array = (await download<Float32Array>(device, y)).data;
export const lengths: Tensor<GPUBuffer> = await upload(device, Int32Array.of(1));
export const written: GPUBuffer = (await attention(y, y, y, { device, out: y })).out.data;
// @ts-expect-error
export const misread: Float32Array = (await attention(x, x, x, { device, out: y })).out.data;
// @ts-expect-error
(await attention(x, x, x)).lse.data;
export const status: string = new AnyattnError("unsupported", (await download(device, y)).dtype).status;
// @ts-expect-error
await attention(x, x, x, { kv_lengths: [2] });
// @ts-expect-error
await attention(x, x, x, { layout: "hbsd" });
// @ts-expect-error
await attention({ data: [1], shape: [1] }, x, x);
`;
const WEBGPU_TYPES = `
interface GPUBuffer { readonly size: number; destroy(): undefined; unmap(): undefined }
interface GPUDevice { readonly label: string; destroy(): undefined }
interface GPUCommandEncoder { popDebugGroup(): undefined }`;

for (const [name, declarations] of Object.entries({ with: WEBGPU_TYPES, without: "" })) {
  test(`the types serve a strict program ${name} WebGPU's own`, () => {
    writeFileSync(join(PROJECT, "consumer.ts"), CONSUMER);
    writeFileSync(join(PROJECT, "webgpu.d.ts"), declarations);
    const flags = [
      "--strict",
      "--exactOptionalPropertyTypes",
      "--noEmit",
      "--module",
      "nodenext",
      "--target",
      "es2022",
    ];
    const { status, stdout } = spawnSync("tsc", [...flags, "consumer.ts", "webgpu.d.ts"], {
      cwd: PROJECT,
      encoding: "utf8",
    });
    assert.deepEqual([stdout, status], ["", 0]);
  });
}

test("the types name every option that the library has", async () => {
  const { layouts } = await (await import(pathToFileURL(join(PACKAGE, "dist/library.js")))).loadLibrary();
  const declarations = ["types", "attention"]
    .map((name) => readFileSync(join(PACKAGE, `dist/${name}.d.ts`), "utf8"))
    .join();
  const fields = Object.values(layouts).flatMap(({ settings, operands }) => Object.keys({ ...settings, ...operands }));
  const names = fields
    .filter((field) => !/^(has|window)_/.test(field))
    .map((field) => field.replace(/_(.)/g, (_, letter) => letter.toUpperCase()));
  assert.ok(names.includes("kvLengths"));
  assert.deepEqual(
    names.filter((name) => !new RegExp(`\\b${name}:`).test(declarations)),
    [],
  );
});

// This serves the installed package, the conformance kit and the tests to Chromium.
import { once } from "node:events";
import { readFile } from "node:fs/promises";
import { createServer } from "node:http";
import { extname, join } from "node:path";

const TYPES = { ".js": "text/javascript", ".wasm": "application/wasm" };
const PAGE = `<!doctype html><link rel="icon" href="data:,">
<script type="importmap">{ "imports": { "anyattn": "/package/dist/index.js" } }</script>`;

/** `folders` maps the first part of a path to a folder. */
export async function serve(folders) {
  const server = createServer(async (request, response) => {
    const [, first, ...rest] = new URL(request.url, "http://127.0.0.1").pathname.split("/");
    try {
      const body = first === "" ? PAGE : await readFile(join(folders[first], ...rest));
      response.writeHead(200, { "content-type": TYPES[extname(request.url)] ?? "text/html" }).end(body);
    } catch {
      response.writeHead(404).end();
    }
  });
  server.on("connection", (socket) => socket.unref());
  await once(server.listen(0, "127.0.0.1"), "listening");
  server.unref();
  return `http://127.0.0.1:${server.address().port}/`;
}

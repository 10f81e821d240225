// These helpers run in Node and in Chromium. The reference is attention over one sequence, in f64 and by its definition.

export function random(shape, seed) {
  const count = shape.reduce((product, extent) => product * extent, 1);
  return { data: Float32Array.from({ length: count }, (_, index) => 2 * Math.sin(seed + index * index * 0.37)), shape };
}

/** Gives a function of a head, a row and a column for a row-major (1, H, L, D) tensor. */
function reader({ data, shape: [, , rows, columns] }) {
  return (head, row, column) => data[(head * rows + row) * columns + column];
}

const range = (count) => Array.from({ length: count }, (_, index) => index);
const sum = (count, term) => range(count).reduce((total, index) => total + term(index), 0);

/** Every row must see some key. */
export function reference(q, k, v, dOut, sees) {
  const [[, heads, rows, dim], [, kvHeads, keys]] = [q.shape, k.shape];
  const [Q, K, V, G] = [q, k, v, dOut].map(reader);
  const results = { out: [], lse: [], dq: [], dk: Array(k.data.length).fill(0), dv: Array(v.data.length).fill(0) };
  for (const h of range(heads)) {
    const g = Math.floor(h / (heads / kvHeads));
    for (const i of range(rows)) {
      const e = range(keys).map((j) =>
        sees(i, j) ? Math.exp(sum(dim, (c) => Q(h, i, c) * K(g, j, c)) / dim ** 0.5) : 0,
      );
      const total = sum(keys, (j) => e[j]);
      const out = range(dim).map((c) => sum(keys, (j) => (e[j] / total) * V(g, j, c)));
      const ds = range(keys).map(
        (j) => ((e[j] / total) * sum(dim, (c) => G(h, i, c) * (V(g, j, c) - out[c]))) / dim ** 0.5,
      );
      results.out.push(...out);
      results.lse.push(Math.log(total));
      results.dq.push(...range(dim).map((c) => sum(keys, (j) => ds[j] * K(g, j, c))));
      for (const j of range(keys)) {
        for (const c of range(dim)) {
          results.dk[(g * keys + j) * dim + c] += ds[j] * Q(h, i, c);
          results.dv[(g * keys + j) * dim + c] += (e[j] / total) * G(h, i, c);
        }
      }
    }
  }
  return results;
}

export function expectClose(name, actual, expected, tolerance = 5e-5) {
  if (actual.length !== expected.length)
    throw new Error(`${name} has ${actual.length} elements, not ${expected.length}`);
  const at = Array.from(expected).findIndex((value, index) => !(Math.abs(actual[index] - value) <= tolerance));
  if (at >= 0) throw new Error(`${name}[${at}] is ${actual[at]}, not ${expected[at]}`);
}

export function expectEqual(actual, expected) {
  const [found, wanted] = [actual, expected].map((value) => JSON.stringify(value));
  if (found !== wanted) throw new Error(`${found} is not ${wanted}`);
}

export async function expectRejection(promise, status, message) {
  const error = await promise.then(
    () => new Error("the call succeeded"),
    (thrown) => thrown,
  );
  const matches = typeof message === "string" ? error.message === message : message.test(error.message);
  if (error.name !== "AnyattnError" || error.status !== status || !matches) {
    throw new Error(`expected ${status}: ${message}, but got ${error.status}: ${error.stack}`);
  }
}

#include "cli/bench/precompile.hpp"

#include <utility>

#include "testkit/parallel.hpp"

namespace anyattn::cli {
namespace {

bool has_only_dense_operands(const Workload& workload) {
  return workload.q_lengths.empty() && workload.kv_lengths.empty() && !workload.page_size && !workload.top_k &&
         !workload.formats.any() && !workload.masking.any() && !workload.relative_radius;
}

// Describes a Fixture's operands without their memory.
Operands operands_of(const PlannedRow& row) {
  const Sizes& sizes = row.workload.sizes;
  const auto matrix = [&](int64_t heads, int64_t rows, int64_t columns) {
    if (row.options.layout == Layout::bshd) std::swap(heads, rows);
    return View(nullptr, row.dtype, {sizes.batch, heads, rows, columns});
  };
  Operands operands;
  operands.q = operands.dq = matrix(sizes.heads, sizes.q_len, sizes.head_dim);
  operands.k = operands.dk = matrix(sizes.kv_heads, sizes.kv_len, sizes.head_dim);
  operands.v = operands.dv = matrix(sizes.kv_heads, sizes.kv_len, sizes.value_dim);
  operands.out = operands.d_out = matrix(sizes.heads, sizes.q_len, sizes.value_dim);
  operands.lse = View(nullptr, DType::f32, {sizes.batch, sizes.heads, sizes.q_len});
  if (row.workload.has_padding) operands.mask = View(nullptr, DType::boolean, {sizes.batch, 1, 1, sizes.kv_len});
  if (row.workload.has_bias) {
    operands.bias = operands.dbias = View(nullptr, row.dtype, {1, sizes.heads, sizes.q_len, sizes.kv_len});
  }
  return operands;
}

}  // namespace

void precompile(const Device& device, std::span<const PlannedRow> rows) {
  if (!testkit::compiles_in_parallel(device)) return;
  testkit::parallel_for(std::ssize(rows), [&](int64_t index) {
    const PlannedRow& row = rows[index];
    try {
      if (has_only_dense_operands(row.workload)) const Plan plan(device, row.pass, row.options, operands_of(row));
    } catch (const Error& error) {
      // The row meets any other error again, but a validation layer's finding is thrown only once.
      if (error.status() == ANYATTN_INTERNAL_ERROR) throw;
    }
  });
}

}  // namespace anyattn::cli

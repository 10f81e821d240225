#include "cpu/kv_loader.hpp"

#include <algorithm>
#include <stdexcept>

#include "rules/paging.h"

namespace anyattn::cpu {
namespace {

// A row in any of these formats is a plain array of floats, which the routines convert as they read it.
DType element_type_of(core::Format format) {
  switch (format) {
    case core::Format::f32: return DType::f32;
    case core::Format::f16: return DType::f16;
    case core::Format::bf16: return DType::bf16;
    case core::Format::e4m3: return DType::e4m3;
    case core::Format::q8_0:
    case core::Format::q4_0: return DType::u8;
  }
  throw std::logic_error("unknown format of k or v");
}

bool may_gather(const core::Problem& problem) { return problem.has(Feature::paged) || problem.may_hide_first_keys(); }

// Counts how many of `keys` come before the sequence's first key in use.
int count_unused(const GqaGroup& group, Range keys) {
  return length_of(overlap(keys, {0, rules::first_key_in_use(group.sequence.band)}));
}

}  // namespace

KvLoader::KvLoader(const Call& call, Operand operand, core::Format format, Transpose transpose, Arena& arena)
    : call_(call),
      tensor_(call[operand]),
      element_type_(element_type_of(format)),
      transpose_(transpose),
      rows_(arena.array<const std::byte*>(call.block_kv + kRowsAhead)),
      gathered_(arena.array<std::byte>(
          may_gather(call.problem) ? call.block_kv * traits_of(format).bytes_of(tensor_.columns) : 0)),
      pack_buffer_(transpose == Transpose::yes ? arena.pack_buffer(tensor_.columns, call.block_kv)
                                               : arena.pack_buffer(call.block_kv, tensor_.columns)) {}

Matrix KvLoader::first_run(const GqaGroup& group, Range keys) const {
  const Tensor& table = call_[Operand::page_table];
  if (!table) return group.key_rows(tensor_, keys);
  const core::Problem& problem = call_.problem;
  const rules::PageRow place = rules::page_row(keys.lo, problem.page_size);
  const int page =
      rules::listed_page(*table.at<int32_t>(group.sequence.batch_index, 0, place.page), problem.page_count);
  return tensor_.rows(page, group.kv_head, place.row, std::min(length_of(keys), problem.page_size - place.row));
}

Matrix KvLoader::gather(const GqaGroup& group, Range keys) const {
  const Matrix together{gathered_, element_type_, length_of(keys), tensor_.columns, tensor_.columns, 1};
  const int unused = count_unused(group, keys);
  if (unused > 0) fill_with_zeros(together.slice(0, unused));
  for (int key = keys.lo + unused; key < keys.hi;) {
    const Matrix run = first_run(group, {key, keys.hi});
    if (run.rows == together.rows) return run;
    copy_elements(run, together.slice(key - keys.lo, run.rows));
    key += run.rows;
  }
  return together;
}

Panel KvLoader::panel(const TileInfo& tile, int64_t queries) {
  const bool transposes = transpose_ == Transpose::yes;
  const GqaGroup& group = tile.group;
  const std::array<int64_t, 5> source{group.sequence.batch_index, group.kv_head, tile.block.lo, tile.block.hi, queries};
  if (source_ != source) {
    const Matrix rows = gather(group, tile.block);
    panel_ = call_.routines.gemm.pack_kv(transposes ? rows.transposed() : rows, queries, pack_buffer_);
    source_ = source;
  }
  return transposes ? panel_.from(tile.skipped_keys(), 0) : panel_.from(0, tile.skipped_keys());
}

RowList KvLoader::list(const TileInfo& tile) const {
  const int unused = count_unused(tile.group, tile.keys);
  const std::byte** next = rows_ + unused;
  for (int key = tile.keys.lo + unused; key < tile.keys.hi;) {
    const Matrix run = first_run(tile.group, {key, tile.keys.hi});
    const int64_t stride = run.row_stride * tensor_.element_bytes;
    for (int row = 0; row < run.rows; ++row) *next++ = run.data + row * stride;
    key += run.rows;
  }
  std::fill_n(rows_, unused, rows_[unused]);
  std::fill_n(next, kRowsAhead, next[-1]);
  return {rows_, length_of(tile.keys), tensor_.columns, element_type_};
}

void KvLoader::prefetch(const GqaGroup& group, Range keys, Prefetcher& prefetcher) const {
  // Half of the prefetcher is left for the other of k and v.
  for (int runs = 0; runs < Prefetcher::kCapacity / 2 && !is_empty(keys); ++runs) {
    const Matrix run = first_run(group, keys);
    prefetcher.add(run);
    keys.lo += run.rows;
  }
}

}  // namespace anyattn::cpu

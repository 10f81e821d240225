#include "cpu/kv_loader.hpp"

#include <algorithm>

#include "rules/paging.h"

namespace anyattn::cpu {
namespace {

// Gives the bytes that `gather` needs for a row.
int64_t gathered_bytes(const core::Problem& problem, const core::FormatTraits& format, int dim) {
  if (format.has_blocks()) return dim * int64_t{sizeof(float)};
  const bool may_gather =
      problem.features.has_any({Feature::paged, Feature::key_indices}) || problem.may_hide_first_keys();
  return may_gather ? format.bytes_of(dim) : 0;
}

// Counts how many of `keys` come before the sequence's first key in use.
int count_unused(const GqaGroup& group, Range keys) {
  return length_of(overlap(keys, {0, rules::first_key_in_use(group.sequence.band)}));
}

}  // namespace

KvLoader::KvLoader(const Call& call, Operand operand, core::Format format, Transpose transpose, Arena& arena)
    : call_(call),
      tensor_(call[operand]),
      format_(traits_of(format)),
      dim_(operand == Operand::k ? call.problem.head_dim : call.problem.value_dim),
      transpose_(transpose),
      rows_(arena.array<const std::byte*>(call.decode_block_kv + kSpareRows)),
      gathered_(arena.array<std::byte>(call.block_kv * gathered_bytes(call.problem, format_, dim_))),
      pack_buffer_(transpose == Transpose::yes ? arena.pack_buffer(dim_, call.block_kv)
                                               : arena.pack_buffer(call.block_kv, dim_)) {}

Matrix KvLoader::first_run(const GqaGroup& group, Range keys) const {
  const Tensor& table = call_[Operand::page_table];
  if (!table) return group.key_rows(tensor_, keys);
  const core::Problem& problem = call_.problem;
  const rules::PageRow place = rules::page_row(keys.lo, problem.page_size);
  const int page =
      rules::listed_page(*table.at<int32_t>(group.sequence.batch_index, 0, place.page), problem.page_count);
  return tensor_.rows(page, group.kv_head, place.row, std::min(length_of(keys), problem.page_size - place.row));
}

Matrix KvLoader::gather(const TileInfo& tile) const {
  const GqaGroup& group = tile.group;
  const Range keys = tile.block;
  if (format_.has_blocks()) {
    const Tile decoded{reinterpret_cast<float*>(gathered_), dim_};
    call_.routines.load_blocks(list(tile, keys), decoded);
    return decoded.matrix(length_of(keys), dim_);
  }
  const Matrix together{gathered_, tensor_.dtype, length_of(keys), dim_, dim_, 1};
  if (tile.is_listed()) {
    for (int place = 0; const int key : tile.listed) {
      copy_elements(first_run(group, {key, key + 1}), together.slice(place++, 1));
    }
    return together;
  }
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
    const Matrix rows = gather(tile);
    panel_ = call_.routines.gemm.pack_kv(transposes ? rows.transposed() : rows, queries, pack_buffer_);
    source_ = source;
  }
  return transposes ? panel_.from(tile.skipped_keys(), 0) : panel_.from(0, tile.skipped_keys());
}

RowList KvLoader::list(const TileInfo& tile, Range keys) const {
  if (!tile.is_listed()) return list(tile.group, keys);
  for (const std::byte** next = rows_; const int key : tile.listed)
    *next++ = first_run(tile.group, {key, key + 1}).data;
  return finish_list(length_of(keys));
}

RowList KvLoader::list(const GqaGroup& group, Range keys) const {
  if (is_empty(keys)) return {};
  const int unused = count_unused(group, keys);
  const std::byte** next = rows_ + unused;
  for (int key = keys.lo + unused; key < keys.hi;) {
    const Matrix run = first_run(group, {key, keys.hi});
    const int64_t stride = run.row_stride * tensor_.element_bytes;
    for (int row = 0; row < run.rows; ++row) *next++ = run.data + row * stride;
    key += run.rows;
  }
  std::fill_n(rows_, unused, rows_[unused]);
  return finish_list(length_of(keys));
}

RowList KvLoader::finish_list(int count) const {
  std::fill_n(rows_ + count, kSpareRows, rows_[count - 1]);
  return {rows_, count, dim_, format_.format};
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

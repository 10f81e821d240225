// These are the numbers of the bindings, for both the host and the kernels. They are macros because Metal's register
// names are made by pasting tokens.
//
// WebGPU's default limits allow eight storage bindings, and backward uses them all. An operand that is small, such as
// one number for each head, therefore goes into the table instead; see Table in params.h.
#pragma once

// NOLINTBEGIN(modernize-macro-to-enum)
// Every program that writes a tensor has its result here, and all but the copies, merge and append have the table.
#define BIND_TABLE 6
#define BIND_RESULT 7
#define BIND_PARAMS 8

// The kernels that compute scores have these. Backward reads the lse from the table, so d_out takes its binding.
#define BIND_Q 0
#define BIND_K 1
#define BIND_V 2
#define BIND_LSE 3
#define BIND_D_OUT 3
#define BIND_MASK 4
#define BIND_BIAS 5

// Split-KV writes no lse, which leaves that binding to key_indices.
#define BIND_KEY_INDICES 3

// dk and dv need one binding too many, so dv takes the mask's. With plain scores the mask then takes the bias's.
// Otherwise, with a mask, each gets a dispatch of its own.
#define BIND_DV 4

// The kernel that computes the row statistics has these, and d_out.
#define BIND_SAVED_OUT 0
#define BIND_SAVED_LSE 1
#define BIND_D_LSE 2

// The kernels that check varlen offsets and page numbers have these. Only the former has cu_seqlens_k.
#define BIND_CU_SEQLENS_Q 4
#define BIND_CU_SEQLENS_K 5
#define BIND_PAGE_TABLE 5

// These i32 operands have one element for each sequence. A row gives the operand's number, its name, and the member of
// rules::SequenceArguments that it sets. The number is its place in the table and its binding in the check of pages, so
// it must stay below BIND_CU_SEQLENS_Q.
#define ANYATTN_SEQUENCE_OPERANDS(ROW) \
  ROW(0, q_lengths, q_length)          \
  ROW(1, kv_lengths, kv_length)        \
  ROW(2, q_offsets, q_offset)          \
  ROW(3, kv_starts, kv_start)

// Copy, merge, append, split-KV's combine and d_relative_bias read from the first of these. Merge also has an lse, and
// append its slots and scales.
#define BIND_SOURCE 0
#define BIND_SOURCE_LSE 1
#define BIND_SLOTS 1
#define BIND_SCALES 2
// NOLINTEND(modernize-macro-to-enum)

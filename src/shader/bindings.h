// The numbers of the bindings, for both the host and the kernels. They are macros because Metal's register names are
// made by pasting tokens.
//
// WebGPU's default limits allow eight storage bindings, and backward uses them all. An operand that is small, such as
// one number for each head, therefore goes into the table instead; see Table in params.h.
#pragma once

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

// dk and dv need one binding too many, so dv takes the mask's. With a mask, each gets a dispatch of its own.
#define BIND_DV 4

// The kernel that computes the row statistics has these, and d_out.
#define BIND_SAVED_OUT 0
#define BIND_SAVED_LSE 1
#define BIND_D_LSE 2

// The kernels that check varlen offsets and page numbers have these.
#define BIND_PAGE_TABLE 0
#define BIND_Q_LENGTHS 1
#define BIND_KV_LENGTHS 2
#define BIND_Q_OFFSETS 3
#define BIND_CU_SEQLENS_Q 4
#define BIND_CU_SEQLENS_K 5

// Copy, merge, append and split-KV's combine read from the first of these. Merge also has an lse, and append its slots.
#define BIND_SOURCE 0
#define BIND_SOURCE_LSE 1
#define BIND_SLOTS 1

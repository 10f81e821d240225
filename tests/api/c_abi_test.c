/* This C99 program on the C ABI checks known answers in both passes, and that each option changes the result. */
#include <anyattn/anyattn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The problem is one head of two queries and two keys, with a head dim of 1. */
static float q[] = {1, 2};
static float k[] = {0, 1};
static float v[] = {4, 8};

static void require(int holds, const char* what) {
  if (holds) return;
  fprintf(stderr, "failed: %s (last error: %s)\n", what, anyattn_last_error());
  exit(EXIT_FAILURE);
}

#define REQUIRE(condition) require(condition, #condition)

static anyattn_tensor tensor(void* data, int32_t dtype, int32_t rank, const int64_t* shape) {
  anyattn_tensor result;
  REQUIRE(anyattn_tensor_contiguous(data, dtype, rank, shape, &result) == ANYATTN_OK);
  return result;
}

static anyattn_tensor vector(void* data, int32_t dtype, int64_t count) { return tensor(data, dtype, 1, &count); }

/* With rank 3, the tensor has the shape of lse. */
static anyattn_tensor rows(float* data, int32_t rank) {
  const int64_t shape[] = {1, 1, 2, 1};
  return tensor(data, ANYATTN_F32, rank, shape);
}

static int is_near(const float* values, float first, float second) {
  const float errors[] = {values[0] - first, values[1] - second};
  return errors[0] * errors[0] + errors[1] * errors[1] < 1e-9F;
}

static void check_both_passes(anyattn_device* device) {
  const anyattn_options options = {.size = sizeof options, .causal = 1, .has_scale = 1, .scale = 0};
  float out[2];
  float lse[2];
  float d_out[] = {1, 10};
  float dq[2];
  float dk[2];
  float dv[2];
  const anyattn_operands operands = {.size = sizeof operands,
                                     .q = rows(q, 4),
                                     .k = rows(k, 4),
                                     .v = rows(v, 4),
                                     .out = rows(out, 4),
                                     .lse = rows(lse, 3),
                                     .d_out = rows(d_out, 4),
                                     .dq = rows(dq, 4),
                                     .dk = rows(dk, 4),
                                     .dv = rows(dv, 4)};
  REQUIRE(anyattn_run(device, ANYATTN_FORWARD, &options, &operands, NULL) == ANYATTN_OK);
  REQUIRE(is_near(out, 4, 6) && is_near(lse, 0, 0.693147F));

  anyattn_plan* plan = NULL;
  anyattn_plan_info info = {.size = sizeof info};
  anyattn_launch launch = {.size = sizeof launch};
  REQUIRE(anyattn_plan_create(device, ANYATTN_BACKWARD, &options, &operands, &plan) == ANYATTN_OK);
  REQUIRE(anyattn_plan_get_info(plan, &info) == ANYATTN_OK);
  launch.workspace_bytes = info.workspace_bytes;
  REQUIRE(anyattn_buffer_allocate(device, info.workspace_bytes, &launch.workspace) == ANYATTN_OK);
  REQUIRE(anyattn_plan_run(plan, &operands, &launch) == ANYATTN_OK);
  REQUIRE(is_near(dq, 0, 0) && is_near(dk, 0, 0) && is_near(dv, 6, 5));
  anyattn_buffer_free(device, launch.workspace);
  anyattn_plan_destroy(plan);
}

/* Returns the sum of out, with q, k and v added to `operands`. */
static float attend(anyattn_device* device, anyattn_options options, anyattn_operands operands) {
  float out[2];
  options.size = sizeof options;
  operands.size = sizeof operands;
  operands.q = rows(q, 4);
  operands.k = rows(k, 4);
  operands.v = rows(v, 4);
  operands.out = rows(out, 4);
  REQUIRE(anyattn_run(device, ANYATTN_FORWARD, &options, &operands, NULL) == ANYATTN_OK);
  return out[0] + out[1];
}

#define WITH_OPTIONS(...) attend(device, (anyattn_options){__VA_ARGS__}, (anyattn_operands){.size = 0})
#define WITH_OPERAND(...) attend(device, (anyattn_options){.causal = 1}, (anyattn_operands){__VA_ARGS__})

static void check_options(anyattn_device* device) {
  const float plain = WITH_OPTIONS(.size = 0);
  REQUIRE(WITH_OPTIONS(.causal = 1) != plain);
  REQUIRE(WITH_OPTIONS(.has_window_left = 1) != plain);
  REQUIRE(WITH_OPTIONS(.has_window_right = 1) != plain);
  REQUIRE(WITH_OPTIONS(.has_scale = 1, .scale = 2) != plain);
  REQUIRE(WITH_OPTIONS(.softcap = 1) != plain);
  REQUIRE(WITH_OPTIONS(.dropout = 0.5) != plain);
  REQUIRE(WITH_OPTIONS(.dropout = 0.5, .seed = 1) != WITH_OPTIONS(.dropout = 0.5, .seed = 2));
  REQUIRE(WITH_OPTIONS(.causal = 1, .has_q_offset = 1, .q_offset = -1) == v[0]);
}

static int is_refused(anyattn_device* device, anyattn_options options, const char* message) {
  float out[8];
  anyattn_operands operands = {.size = sizeof operands};
  options.size = sizeof options;
  operands.q = operands.k = operands.v = rows(v, 4);
  operands.out = rows(out, 4);
  return anyattn_run(device, ANYATTN_FORWARD, &options, &operands, NULL) == ANYATTN_INVALID_ARGUMENT &&
         strcmp(anyattn_last_error(), message) == 0;
}

static void check_flags(anyattn_device* device) {
  REQUIRE(is_refused(device, (anyattn_options){.scale = 1}, "scale is 1, but has_scale is not set"));
  REQUIRE(is_refused(device, (anyattn_options){.window_left = 3}, "window_left is 3, but has_window_left is not set"));
  REQUIRE(
      is_refused(device, (anyattn_options){.window_right = -1}, "window_right is -1, but has_window_right is not set"));
  REQUIRE(is_refused(device, (anyattn_options){.q_offset = 2}, "q_offset is 2, but has_q_offset is not set"));
}

static void check_operands(anyattn_device* device) {
  const float causal = WITH_OPTIONS(.causal = 1);
  int32_t one = 1;
  int64_t seed = 1;
  unsigned char shown[] = {1, 0};
  REQUIRE(WITH_OPERAND(.q_lengths = vector(&one, ANYATTN_I32, 1)) != causal);
  REQUIRE(WITH_OPERAND(.kv_lengths = vector(&one, ANYATTN_I32, 1)) != causal);
  REQUIRE(WITH_OPERAND(.kv_starts = vector(&one, ANYATTN_I32, 1)) != causal);
  REQUIRE(WITH_OPERAND(.q_offsets = vector(&one, ANYATTN_I32, 1)) != causal);
  REQUIRE(WITH_OPERAND(.mask = vector(shown, ANYATTN_BOOL, 2)) != causal);
  REQUIRE(WITH_OPERAND(.bias = vector(q, ANYATTN_F32, 2)) != causal);
  REQUIRE(WITH_OPERAND(.alibi_slopes = vector(q, ANYATTN_F32, 1)) != causal);
  REQUIRE(WITH_OPERAND(.sinks = vector(q, ANYATTN_F32, 1)) != causal);
  const anyattn_operands seeded = {.seed = vector(&seed, ANYATTN_I64, 1)};
  REQUIRE(attend(device, (anyattn_options){.dropout = 0.5, .seed = 2}, seeded) ==
          WITH_OPTIONS(.dropout = 0.5, .seed = 1));
}

int main(void) {
  anyattn_device* device = NULL;
  REQUIRE(anyattn_device_open("abacus", &device) == ANYATTN_DEVICE_UNAVAILABLE);
  REQUIRE(strstr(anyattn_last_error(), "abacus") != NULL);
  REQUIRE(anyattn_device_open("cpu", &device) == ANYATTN_OK);
  check_both_passes(device);
  check_options(device);
  check_flags(device);
  check_operands(device);
  anyattn_device_close(device);
  return EXIT_SUCCESS;
}

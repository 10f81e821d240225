/* A query of zero weighs its two keys alike, so attention gives the mean of their values. */
#include <anyattn/anyattn.h>
#include <stdio.h>

static anyattn_tensor rows_of(float* values, int64_t count) {
  const int64_t shape[] = {1, 1, count, 1};
  anyattn_tensor tensor = {0};
  anyattn_tensor_contiguous(values, ANYATTN_F32, 4, shape, &tensor);
  return tensor;
}

int main(void) {
  float q[] = {0}, k[] = {1, 2}, v[] = {3, 5}, out[] = {0};
  const anyattn_options options = {.size = sizeof options};
  const anyattn_operands operands = {
      .size = sizeof operands, .q = rows_of(q, 1), .k = rows_of(k, 2), .v = rows_of(v, 2), .out = rows_of(out, 1)};
  anyattn_device* device = NULL;
  if (anyattn_device_open("cpu", &device) || anyattn_run(device, ANYATTN_FORWARD, &options, &operands, NULL)) {
    fprintf(stderr, "%s\n", anyattn_last_error());
    return 1;
  }
  anyattn_device_close(device);
  printf("%.3f\n", out[0]);
  return 0;
}

/* Defines what the manual's C fragments take for granted. Each becomes the body of RUN, and must cause no error. */
#include <anyattn/anyattn.h>
#include <stdio.h>

#define RUN \
  static void run(anyattn_device* device, anyattn_tensor q, anyattn_tensor k, anyattn_tensor v, anyattn_tensor out)
RUN;

int main(void) {
  float in[] = {1}, result[] = {0};
  const anyattn_tensor input = {in, 0, ANYATTN_F32, 4, {1, 1, 1, 1}, {0}};
  const anyattn_tensor output = {result, 0, ANYATTN_F32, 4, {1, 1, 1, 1}, {0}};
  anyattn_device* device = NULL;
  anyattn_device_open("cpu", &device);
  run(device, input, input, input, output);
  anyattn_device_close(device);
  return *anyattn_last_error() != '\0';
}

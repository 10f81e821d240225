// This is the little of Apple's SDK that metal-cpp's headers mention. The build makes each SDK header that they include
// an alias of this one, and tests/metal/mock defines the functions.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>

#define TARGET_OS_OSX 1
#define __MAC_OS_X_VERSION_MIN_REQUIRED 140000

struct objc_object {
  void* isa;
};
using id = objc_object*;
using SEL = struct objc_selector*;
using Class = struct objc_class*;
using Protocol = objc_object;

extern "C" {
SEL sel_registerName(const char* name);
Class objc_lookUpClass(const char* name);
Protocol* objc_getProtocol(const char* name);
void objc_msgSend();
void objc_msgSend_fpret();
void objc_msgSend_stret();
}

using CFTimeInterval = double;
using CFTypeRef = const void*;
using CFStringRef = const struct __CFString*;
#define CFSTR(text) static_cast<CFStringRef>(nullptr)
using IOSurfaceRef = struct __IOSurface*;
using dispatch_data_t = struct dispatch_data_s*;
using dispatch_queue_t = struct dispatch_queue_s*;
using kern_return_t = int;
using task_id_token_t = unsigned;

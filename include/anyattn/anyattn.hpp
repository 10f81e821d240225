// anyattn's C++ API, inline over the C ABI. Failures throw anyattn::Error.
#pragma once

#include <anyattn/attention.hpp>  // IWYU pragma: export
#include <anyattn/cache.hpp>      // IWYU pragma: export
#include <anyattn/device.hpp>     // IWYU pragma: export
#include <anyattn/error.hpp>      // IWYU pragma: export
#include <anyattn/options.hpp>    // IWYU pragma: export
#include <anyattn/plan.hpp>       // IWYU pragma: export
#include <anyattn/tensor.hpp>     // IWYU pragma: export
#include <anyattn/view.hpp>       // IWYU pragma: export

// Lists the options, each as a change to a case.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "testkit/case.hpp"
#include "testkit/random.hpp"

namespace anyattn::testkit {

struct Option {
  std::string_view name;
  void (*apply)(Case&, Random&);
};

// They apply in this order, so one may read what those before it set. Paging is the last.
std::span<const Option> all_options();

bool is_forward_only(const Option& option);
bool is_backward_only(const Option& option);
// `first` must come before `second` in that order.
bool can_combine(const Option& first, const Option& second);

// Returns a random mix of options that can combine.
std::vector<Option> draw_options(Random& random);

Case combined(const std::string& name, const Sizes& sizes, const std::vector<Option>& options);

}  // namespace anyattn::testkit

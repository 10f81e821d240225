// Runs parts of the conformance list, for devices that are too slow for all of it.
#pragma once

#include <string>
#include <vector>

#include "testkit/conformance.hpp"

namespace anyattn::tests {

// Returns every `step`th of the cases that take little arithmetic.
std::vector<testkit::Case> small_cases(size_t step);

// Returns a few cases that between them run all the shaders for masks and the relative bias. One has more tiles along
// each axis than a word of the tile mask holds.
std::vector<testkit::Case> mask_cases();

struct Tally {
  int passed = 0;
  std::vector<std::string> faults;
};

// An empty `kernel` means each in turn.
Tally conformance_of(const Device& device, const std::vector<testkit::Case>& cases, const std::string& kernel = "");

// Fails the test on any fault, or if nothing ran.
void expect_conformance(const Device& device, const std::vector<testkit::Case>& cases);

}  // namespace anyattn::tests

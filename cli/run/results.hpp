// Makes the tensors that `anyattn run` computes. They are described first, without addresses, and allocated after
// planning.
#pragma once

#include <anyattn/device.hpp>
#include <anyattn/options.hpp>
#include <optional>
#include <vector>

#include "cli/run/axes.hpp"
#include "cli/run/destination.hpp"
#include "cli/run/sources.hpp"

namespace anyattn::cli {

// out has q's type, or bf16 for an e4m3 q, unless `dtype` is given.
void describe_output(Operands& operands, const Options& options, std::optional<DType> dtype, bool with_lse);
void describe_gradients(Operands& operands, bool with_dbias);

// Without queries nothing needs to run, however many sequences and heads the shape claims: all results are zero.
inline bool has_queries(const Operands& operands) { return operands.q.element_count() > 0; }

// Points the described operands at new tensors, which have the axes that the input files had. out is the first.
std::vector<NamedTensor> allocate_results(const Device& device, Operands& operands, const Sources& sources,
                                          const MissingAxes& axes);

}  // namespace anyattn::cli

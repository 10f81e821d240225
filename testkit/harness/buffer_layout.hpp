// Lays all the operands of a case one after another in a single buffer.
#pragma once

#include <anyattn/options.hpp>
#include <array>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "testkit/case.hpp"
#include "testkit/harness/placement.hpp"

namespace anyattn::testkit {

using Images = std::map<std::string, Image>;  // The keys are the names of operands.

// Each integer operand takes its values from one member of Lengths.
struct IntegerOperand {
  const char* name;
  std::vector<int32_t> Lengths::* values;
};

inline constexpr auto kIntegerOperands = std::to_array<IntegerOperand>({
    {"q_lengths", &Lengths::q_lengths},
    {"kv_lengths", &Lengths::kv_lengths},
    {"kv_starts", &Lengths::kv_starts},
    {"q_offsets", &Lengths::q_offsets},
    {"cu_seqlens_q", &Lengths::cu_seqlens_q},
    {"cu_seqlens_k", &Lengths::cu_seqlens_k},
});

class BufferLayout {
 public:
  // Lays the operands out. It takes no memory, however large they are.
  explicit BufferLayout(const Case& spec);

  [[nodiscard]] uint64_t bytes() const { return bytes_; }
  [[nodiscard]] const Placement& operator[](const std::string& name) const { return placements_.at(name); }
  [[nodiscard]] const std::vector<std::string>& outputs(Pass pass) const {
    return pass == Pass::forward ? forward_outputs_ : backward_outputs_;
  }

  // With a null buffer, the operands serve for planning.
  [[nodiscard]] Operands operands(void* buffer) const;
  // The view is absent where the case has no such operand.
  [[nodiscard]] View view(const std::string& name, void* buffer) const;
  // Names one part of out or lse in a case that checks merge.
  [[nodiscard]] static std::string part_name(const char* result, int part);

  // Poison fills whatever the definition says has no influence. A bad sequence gets none wherever clamping may lead, so
  // that NaN in its results can come only from a kernel that noticed.
  [[nodiscard]] Images images_of(const Inputs& inputs) const;
  void add_scale_images(const Inputs& inputs, Images& images) const;

 private:
  void add(Operand operand, std::vector<std::string>* outputs = nullptr);
  void add_attention();
  void add_gradients();
  void add_integers();
  void add_score_operands();
  void add_scale_operands();
  void add_parts();
  void add_append(const Appending& append);
  void add_integer_images(const Lengths& lengths, Images& images) const;
  void add_cache_images(const Inputs& inputs, const std::vector<Sequence>& sequences, Images& images) const;
  [[nodiscard]] Operand per_query(std::string name, DType dtype, int64_t columns) const;
  [[nodiscard]] Operand per_key(std::string name, const Encoding& encoding, int64_t columns) const;
  [[nodiscard]] Operand like_lse(std::string name) const;

  const Case& spec_;
  uint64_t bytes_ = 0;
  std::map<std::string, Placement> placements_;
  std::vector<std::string> forward_outputs_, backward_outputs_;
};

}  // namespace anyattn::testkit

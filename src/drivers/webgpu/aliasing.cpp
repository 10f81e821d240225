#include "drivers/webgpu/aliasing.hpp"

#include <algorithm>
#include <bitset>

#include "core/error.hpp"
#include "core/rounding.hpp"

namespace anyattn::drivers::webgpu {
namespace {

using Slots = std::bitset<kStorageBindings>;

// It is a dispatch and not a copy command, because an engine's buffers need no usage but Storage.
#define ANYATTN_TRANSFER                                                                            \
  "@id(0) override is_xor: u32 = 0;"                                                                \
  "@binding(0) @group(0) var<storage, read> source: array<Unit>;"                                   \
  "@binding(1) @group(0) var<storage, read_write> result: array<Unit>;"                             \
  "@compute @workgroup_size(256)"                                                                   \
  "fn main(@builtin(global_invocation_id) thread: vec3u, @builtin(num_workgroups) groups: vec3u) {" \
  "  for (var i = thread.x; i < arrayLength(&result); i += 256 * groups.x) {"                       \
  "    var words = source[i];"                                                                      \
  "    if (is_xor != 0) { words ^= result[i]; }"                                                    \
  "    result[i] = words;"                                                                          \
  "  }"                                                                                             \
  "}"
constexpr Program kTransfer{.name = "Transfer", .threads = 256, .wgsl = "alias Unit = vec4u;" ANYATTN_TRANSFER};
constexpr Program kWordTransfer{.name = "WordTransfer", .threads = 256, .wgsl = "alias Unit = u32;" ANYATTN_TRANSFER};
constexpr uint64_t kBytesPerThread = 16;

// Moving an input takes one transfer, and moving an output takes this many.
constexpr uint64_t kTransfersPerOutput = 3;

// A program may see a binding as an array of vectors, which would lack the last words of such a one.
bool is_ragged(const Binding& binding) { return binding.bytes % kBytesPerThread != 0; }

bool overlap(const Binding& a, const Binding& b) {
  return a.memory == b.memory && a.offset < b.offset + b.bytes && b.offset < a.offset + a.bytes;
}

// For each buffer that breaks a rule, this picks either all the inputs or all the outputs. Where there is a choice it
// takes the cheaper, so a large cache stays where it is.
Slots slots_to_move(const Bindings& bindings, const Accesses& accesses) {
  Slots moved;
  for (const Binding& each : bindings) {
    Slots inputs;
    Slots outputs;
    uint64_t input_bytes = 0;
    uint64_t output_bytes = 0;
    bool outputs_overlap = false;
    for (size_t slot = 0; slot < kStorageBindings; ++slot) {
      if (!each.memory || bindings[slot].memory != each.memory || accesses[slot] == Access::none) continue;
      if (accesses[slot] == Access::read) {
        inputs.set(slot);
        input_bytes += bindings[slot].bytes;
        continue;
      }
      for (size_t other = 0; other < slot; ++other) {
        outputs_overlap |= outputs[other] && overlap(bindings[other], bindings[slot]);
      }
      outputs.set(slot);
      output_bytes += bindings[slot].bytes;
    }
    if (outputs.none()) continue;
    moved |= outputs_overlap || kTransfersPerOutput * output_bytes < input_bytes ? outputs : inputs;
  }
  for (size_t slot = 0; slot < kStorageBindings; ++slot) {
    if (accesses[slot] != Access::none && is_ragged(bindings[slot])) moved.set(slot);
  }
  return moved;
}

}  // namespace

Accesses accesses_of(const Program& program) {
  Accesses accesses{};
  for (uint32_t slot = 0; slot < kStorageBindings; ++slot) {
    const size_t start = program.wgsl.find(fmt::format("@binding({})", slot));
    if (start == std::string_view::npos) continue;
    const std::string_view declaration = program.wgsl.substr(start, program.wgsl.find('>', start) - start);
    accesses[slot] = declaration.ends_with("read_write") ? Access::write : Access::read;
  }
  return accesses;
}

std::vector<Command> Aliasing::resolved(const Command& command) {
  const auto [known, is_new] = accesses_.try_emplace(command.pipeline.program);
  if (is_new) known->second = accesses_of(*command.pipeline.program);
  const Accesses& accesses = known->second;
  const Slots moved = slots_to_move(command.bindings, accesses);

  // Outputs may interleave, as dk and dv do in the gradient of a fused QKV, so none may be copied back whole. Each
  // spare is first reduced to the bits that the dispatch changed, and then those bits are flipped in the real buffer.
  std::vector<Command> commands;
  std::vector<Command> differences;
  std::vector<Command> flips;
  Command separated = command;
  for (size_t slot = 0; slot < kStorageBindings; ++slot) {
    if (!moved[slot]) continue;
    const Binding& real = command.bindings[slot];
    const Binding copy = spare(slot, real.bytes);
    separated.bindings[slot] = {copy.memory, 0, round_up(real.bytes, kBytesPerThread)};
    commands.push_back(transfer(real, copy, false));
    if (accesses[slot] == Access::read) continue;
    differences.push_back(transfer(real, copy, true));
    flips.push_back(transfer(copy, real, true));
  }
  commands.push_back(separated);
  commands.insert(commands.end(), differences.begin(), differences.end());
  commands.insert(commands.end(), flips.begin(), flips.end());
  return commands;
}

Binding Aliasing::spare(size_t slot, uint64_t bytes) {
  Binding& whole = spares_[slot];
  if (whole.bytes < bytes) {
    const uint64_t rounded = round_up(bytes, kBindingAlignment);
    whole = {};  // The old buffer goes first, so that the two never take memory at once.
    whole = {driver_.allocate(rounded), 0, rounded};
  }
  return {whole.memory, 0, bytes};
}

Command Aliasing::transfer(const Binding& from, const Binding& to, bool is_xor) {
  const Pipeline pipeline{.program = is_ragged(to) ? &kWordTransfer : &kTransfer, .constants = {is_xor ? 1U : 0U}};
  driver_.compile(pipeline);
  const uint64_t groups = divide_up(to.bytes, kBytesPerThread * kTransfer.threads);
  return {.pipeline = pipeline,
          .bindings = {from, to},
          .groups = static_cast<uint32_t>(std::min<uint64_t>(groups, kMaxGroups))};
}

}  // namespace anyattn::drivers::webgpu

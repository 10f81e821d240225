#include "testkit/harness/target.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>

namespace anyattn::testkit {
namespace {

// The odd size leaves the workspace only the alignment that the ABI asks for.
constexpr uint64_t kWorkspaceGuardBytes = kGuardBytes + 16;

}  // namespace

bool Target::responds() const { return anyattn_device_synchronize(device_.c(), nullptr) == ANYATTN_OK; }

void Target::attempt(Outcome& outcome, const std::function<void()>& work) {
  const std::scoped_lock lock(mutex_);
  if (lost_) {
    outcome.skip("the device was lost");
    return;
  }
  try {
    work();
  } catch (const Error& error) {
    lost_ = !responds();
    if (error.status() == ANYATTN_UNSUPPORTED && !lost_) {
      outcome.skip(error.what());
    } else {
      outcome.fail(fmt::format("{}{}", error.what(), lost_ ? "; the device is lost, and runs no more cases" : ""));
    }
  }
}

void Target::fill(uint64_t offset, uint64_t bytes, uint16_t pattern) const {
  constexpr uint64_t kChunkBytes = 1 << 22;
  const Image chunk((std::min(bytes, kChunkBytes) + 1) / 2, pattern);
  for (uint64_t done = 0; done < bytes; done += kChunkBytes) {
    buffer_.upload(chunk.data(), std::min(kChunkBytes, bytes - done), offset + done);
  }
}

bool Target::is_marked(uint64_t offset, uint64_t bytes) const {
  Image guard(bytes / 2);
  buffer_.download(guard.data(), bytes, offset);
  return std::ranges::count(guard, kMarker) == std::ssize(guard);
}

Images Target::run_once(const Call& call, Pass pass, const Launch& launch) const {
  const BufferLayout& layout = call.layout;
  for (const std::string& name : layout.outputs(pass)) layout[name].upload(buffer_, layout[name].filled(kMarker));
  call.launch(buffer_.data(), launch);
  device_.synchronize();
  Images outputs;
  for (const std::string& name : layout.outputs(pass)) outputs[name] = layout[name].download(buffer_);
  return outputs;
}

void Target::reserve(const Call& call) {
  const uint64_t needed = call.layout.bytes() + call.workspace_bytes + 2 * kWorkspaceGuardBytes;
  if (buffer_.size() >= needed) return;
  buffer_ = {};
  buffer_ = Buffer(device_, needed);
}

bool Target::can_hold(const Call& call) try {
  reserve(call);
  return true;
} catch (const Error& error) {
  if (error.status() != ANYATTN_OUT_OF_MEMORY) throw;
  return false;
}

Images Target::execute(const Call& call, Outcome& outcome) {
  const uint64_t workspace = call.layout.bytes() + kWorkspaceGuardBytes;
  const std::array guards = {call.layout.bytes(), workspace + call.workspace_bytes};
  reserve(call);
  for (const Images* images : call.inputs) {
    for (const auto& [name, image] : *images) call.layout[name].upload(buffer_, image);
  }
  for (const uint64_t guard : guards) fill(guard, kWorkspaceGuardBytes, kMarker);
  fill(workspace, call.workspace_bytes, kPoison);

  // Later runs find the workspace as the one before left it.
  const Launch launch{
      .workspace = buffer_.data(), .workspace_offset = workspace, .workspace_bytes = call.workspace_bytes};
  Images outputs = run_once(call, outcome.pass, launch);
  for (int run = 2; run <= call.runs && outcome.status == Status::passed; ++run) {
    for (const auto& [name, image] : run_once(call, outcome.pass, launch)) {
      if (image != outputs[name]) outcome.fail(fmt::format("{}: run {} gave other bits than the first", name, run));
    }
  }

  if (!is_marked(guards[0], kWorkspaceGuardBytes)) outcome.fail("workspace: the guard before it was written");
  if (!is_marked(guards[1], kWorkspaceGuardBytes)) outcome.fail("workspace: the guard after it was written");
  for (const Images* images : call.inputs) {
    for (const auto& [name, image] : *images) {
      if (call.layout[name].download(buffer_) != image) outcome.fail(name + ": this input or its guard was written");
    }
  }
  return outputs;
}

}  // namespace anyattn::testkit

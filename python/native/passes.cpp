#include "passes.hpp"

#include <fmt/format.h>
#include <nanobind/stl/string_view.h>

#include <algorithm>
#include <anyattn/operands.hpp>
#include <array>
#include <cstddef>
#include <memory>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include "call.hpp"
#include "errors.hpp"
#include "names.hpp"
#include "plans.hpp"
#include "settings.hpp"
#include "unlocked.hpp"

namespace anyattn::python {
namespace {

using detail::kOperands;
using detail::OperandTraits;

uint64_t forward_count = 0;  // The GIL guards it.

void bind_all(Call& call, const nb::dict& arrays, Access access, anyattn_operands& operands) {
  for (const auto [key, array] : arrays) {
    const auto name = nb::cast<std::string_view>(key);
    const auto* operand = std::ranges::find(kOperands, name, &OperandTraits::name);
    if (operand == kOperands.end()) raise_type_error("there is no operand {}", name);
    call.bind(name, array, access, operands.*operand->field);
  }
}

void broadcast_if_single(anyattn_tensor& tensor, int64_t count) {
  if (tensor.dtype == ANYATTN_NONE || tensor.rank != 0) return;
  tensor.rank = 1;
  tensor.shape[0] = count;
}

int64_t heads_of(const anyattn_tensor& k, int32_t layout) {
  return k.shape[k.rank == 4 && layout == ANYATTN_BSHD ? 2 : 1];
}

// Binds one of append_kv's arrays of scales, unless it is None.
void bind_scales(Call& call, std::string_view name, const nb::object& scales, int64_t heads, anyattn_tensor& slot) {
  if (scales.is_none()) return;
  call.bind(name, scales, Access::read, slot);
  broadcast_if_single(slot, heads);
}

// On mps, PyTorch's current stream takes the place of the launch's.
template <class Run>
void launch_at(Place place, anyattn_launch& launch, const Run& run) {
  if (!place.is_mps()) {
    check(run());
    return;
  }
  on_mps_stream([&](void* stream) {
    launch.stream = stream;
    check(run());
  });
}

void run_plan(Place place, const KeptPlan& kept, const anyattn_operands& operands, std::optional<uintptr_t> stream,
              const anyattn_tensor& workspace) {
  Unlocked unlocked;
  anyattn_launch launch = unlocked.launch(stream);
  launch.workspace = workspace.data;
  launch.workspace_offset = workspace.byte_offset;
  launch.workspace_bytes = kept.workspace_bytes;
  launch_at(place, launch, [&] { return anyattn_plan_run(kept.plan.get(), &operands, &launch); });
}

// Workspace from the caller's allocator is counted with their memory, and lives in their graphs' pools.
void run_in_callers_workspace(const Call& call, const KeptPlan& kept, const anyattn_operands& operands,
                              std::optional<uintptr_t> stream, nb::handle allocate, nb::handle q) {
  nb::object workspace;
  anyattn_tensor memory{};
  if (kept.workspace_bytes > 0) {
    workspace = allocate(q, (kept.workspace_bytes + sizeof(float) - 1) / sizeof(float));
    memory = call.importer()("workspace", workspace, Access::written).tensor;
  }
  run_plan(call.place(), kept, operands, stream, memory);
}

// This holds the tiles of many threads, and only the pages that a run touches take memory.
struct alignas(64) SmallWorkspace {
  std::array<std::byte, size_t{16} << 20U> bytes;
};

// A run takes the spare workspace while it holds the GIL, so a run beside it, or in a signal handler, makes its own.
void run_in_small_workspace(const KeptPlan& kept, const anyattn_operands& operands) {
  static auto& spare = *new std::unique_ptr<SmallWorkspace>;
  auto workspace = spare ? std::move(spare) : std::make_unique_for_overwrite<SmallWorkspace>();
  anyattn_tensor memory{};
  memory.data = workspace.get();
  run_plan({}, kept, operands, std::nullopt, memory);
  spare = std::move(workspace);
}

// Plans and runs at once, in the device's own scratch memory.
void run_once(const Call& call, const Settings& settings, int32_t pass, const anyattn_operands& operands,
              std::optional<uintptr_t> stream) {
  const Device device = call.device(settings.device);
  const anyattn_options options = settings.options.c();
  Unlocked unlocked;
  const anyattn_launch launch = unlocked.launch(stream);
  const auto run = [&] {
    check(anyattn_run(device.c(), pass, &options, &operands, &launch));
    if (!stream) device.synchronize();
  };
  if (settings.always_stage || device.name() != call.place().name()) {
    check(anyattn_check_indices(pass, &options, &operands));
    call.staged(device, run);
  } else {
    run();
  }
}

// Runs one of the library's calls that need no plan.
template <class Operands>
void run_in_place(anyattn_status (*function)(anyattn_device*, const Operands*, const anyattn_launch*), const Call& call,
                  const Operands& operands, std::optional<uintptr_t> stream) {
  const Device device = call.device(std::nullopt);
  Unlocked unlocked;
  anyattn_launch launch = unlocked.launch(stream);
  launch_at(call.place(), launch, [&] { return function(device.c(), &operands, &launch); });
  if (!stream) device.synchronize();
}

}  // namespace

void broadcast_single_values(anyattn_operands& operands, int32_t layout) {
  const bool varlen = operands.cu_seqlens_q.dtype != ANYATTN_NONE;
  broadcast_if_single(operands.q_offsets,
                      varlen ? std::max<int64_t>(operands.cu_seqlens_q.shape[0] - 1, 0) : operands.q.shape[0]);
  for (anyattn_tensor* scales : {&operands.q_scales, &operands.k_scales, &operands.v_scales}) {
    broadcast_if_single(*scales, heads_of(operands.k, layout));
  }
}

void check_originals(const nb::dict& on_host, nb::handle exchange, int32_t pass, const anyattn_options& options,
                     anyattn_operands operands) {
  for (const OperandTraits& operand : kOperands) (operands.*operand.field).data = nullptr;
  Call originals(exchange);
  bind_all(originals, on_host, Access::read, operands);
  broadcast_single_values(operands, options.layout);
  check(anyattn_check_indices(pass, &options, &operands));
}

void attend(bool backward, nb::handle options, nb::handle tuning, const nb::dict& inputs, const nb::dict& on_host,
            const nb::dict& outputs, nb::handle exchange, std::optional<uintptr_t> stream, nb::handle allocate) {
  const Settings settings = read_settings(options, tuning);
  anyattn_operands operands{};
  operands.size = sizeof operands;
  Call call(exchange);
  bind_all(call, inputs, Access::read, operands);
  bind_all(call, outputs, Access::written, operands);
  const Pass pass = backward ? Pass::backward : Pass::forward;
  if (!on_host.empty()) check_originals(on_host, exchange, static_cast<int32_t>(pass), settings.options.c(), operands);
  run_pass(pass, settings, call, operands, stream, allocate, inputs[ANYATTN_NAME(q)]);
}

void run_pass(Pass pass, const Settings& settings, const Call& call, anyattn_operands& operands,
              std::optional<uintptr_t> stream, nb::handle allocate, nb::handle q) {
  const auto c_pass = static_cast<int32_t>(pass);
  const anyattn_options c_options = settings.options.c();
  broadcast_single_values(operands, c_options.layout);
  if (!allocate.is_none()) {
    if (settings.device) std::ignore = call.device(settings.device);  // This refuses the name of another.
    run_in_callers_workspace(call, plan_for(call.place(), c_pass, c_options, operands), operands, stream, allocate, q);
  } else {
    const bool stays_on_host = call.place().is_host() && !settings.device && !settings.always_stage;
    const KeptPlan kept = stays_on_host ? plan_for(call.place(), c_pass, c_options, operands) : KeptPlan{};
    if (kept.plan && kept.workspace_bytes <= sizeof(SmallWorkspace)) {
      run_in_small_workspace(kept, operands);
    } else {
      run_once(call, settings, c_pass, operands, stream);
    }
  }
  if (pass == Pass::forward) ++forward_count;
}

uint64_t forward_passes() { return forward_count; }

void merge(const nb::list& outs, const nb::list& lses, nb::handle out, nb::handle lse, nb::handle layout,
           nb::handle exchange, std::optional<uintptr_t> stream) {
  std::vector<anyattn_tensor> part_outs(outs.size());
  std::vector<anyattn_tensor> part_lses(outs.size());
  anyattn_merge_operands operands{};
  operands.size = sizeof operands;
  operands.count = outs.size();
  operands.outs = part_outs.data();
  operands.lses = part_lses.data();
  operands.layout = static_cast<int32_t>(read_layout(layout));
  Call call(exchange);
  for (size_t part = 0; part < outs.size(); ++part) {
    call.bind(fmt::format("outs[{}]", part), outs[part], Access::read, part_outs[part]);
    call.bind(fmt::format("lses[{}]", part), lses[part], Access::read, part_lses[part]);
  }
  call.bind("out", out, Access::written, operands.out);
  call.bind("lse", lse, Access::written, operands.lse);
  run_in_place(anyattn_merge, call, operands, stream);
}

void append_kv(nb::handle k_cache, nb::handle v_cache, nb::handle k, nb::handle v, nb::handle slots, nb::handle on_host,
               nb::handle layout, nb::handle quantisation, nb::handle exchange, std::optional<uintptr_t> stream) {
  anyattn_append_operands operands =
      detail::append_operands({}, {}, {}, {}, {}, read_layout(layout), read_quantisation(quantisation));
  Call call(exchange);
  call.bind("k_cache", k_cache, Access::written, operands.k_cache);
  call.bind("k", k, Access::read, operands.k);
  if (!v_cache.is_none()) call.bind("v_cache", v_cache, Access::written, operands.v_cache);
  if (!v.is_none()) call.bind("v", v, Access::read, operands.v);
  call.bind("slots", slots, Access::read, operands.slots);
  const int64_t heads = heads_of(operands.k_cache, operands.layout);
  bind_scales(call, "k_scales", ANYATTN_GET(quantisation, k_scales), heads, operands.k_scales);
  bind_scales(call, "v_scales", ANYATTN_GET(quantisation, v_scales), heads, operands.v_scales);
  if (!on_host.is_none()) {
    anyattn_append_operands originals = operands;
    const Array original = call.importer()("slots", on_host, Access::read);
    originals.slots = original.tensor;
    check(anyattn_check_slots(&originals));
  }
  run_in_place(anyattn_append_kv, call, operands, stream);
}

}  // namespace anyattn::python

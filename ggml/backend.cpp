#include "backend.hpp"

#include <algorithm>
#include <atomic>
#include <exception>
#include <new>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <variant>

#include "attention.hpp"
#include "host.hpp"

namespace anyattn::ggml {
namespace {

constexpr std::array<uint8_t, 16> kGuid = {0x7c, 0x1e, 0xa4, 0x53, 0x9b, 0x20, 0x4f, 0x6d,
                                           0x88, 0xe7, 0x35, 0xc2, 0x0a, 0xd9, 0x61, 0xbf};
constexpr int kDefaultThreads = 4;  // ggml's CPU back end begins with as many.

std::atomic<int> latest_count = 0;
std::atomic<int> unstarted_count = 0;

using Older = BackendLayout<3>;
using Newer = BackendLayout<5>;

class Backend {
 public:
  explicit Backend(Device* device) {
    ++unstarted_count;
    if (host_.has_2d_copies) {
      layout_ = layout<Newer>(device);
    } else {
      layout_ = layout<Older>(device);
    }
  }

  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;

  ~Backend() {
    start();
    if (computed_ == 0) return;
    host_.log(LogLevel::info, "anyattn: computed %zu attention nodes on %s threads\n", computed_,
              openmp_ == nullptr ? "its own" : "ggml's OpenMP");
  }

  void* handle() {
    Newer* const newer = std::get_if<Newer>(&layout_);
    return newer == nullptr ? static_cast<void*>(std::get_if<Older>(&layout_)) : newer;
  }

  static Backend& of(void* handle) {
    void* const self =
        Host::get().has_2d_copies ? static_cast<Newer*>(handle)->context : static_cast<Older*>(handle)->context;
    return *static_cast<Backend*>(self);
  }

  static void set_threads(void* handle, int threads) {
    of(handle).start();
    latest_count = of(handle).threads_ = threads > 0 ? threads : kDefaultThreads;
  }

 private:
  void start() {
    if (!std::exchange(has_started_, true)) --unstarted_count;
  }

  template <class Layout>
  Layout layout(Device* device) {
    return {.guid = &kGuid,
            .name = [](void* /*handle*/) { return kName; },
            .free = [](void* handle) { delete &of(handle); },
            .copies = {},
            .synchronization_and_plans = {},
            .compute = [](void* handle, Graph* graph) { return of(handle).compute(graph); },
            .events_and_optimizer = {},
            .device = device,
            .context = this};
  }

  Status compute(Graph* graph) noexcept {
    try {
      for (int index = 0; index < host_.node_count(graph); ++index) compute(*host_.node(graph, index));
      return Status::success;
    } catch (const std::exception& error) {
      host_.log(LogLevel::error, "anyattn: %s\n", error.what());
      return Status::failed;
    }
  }

  void compute(const Tensor& node) {
    if (!host_.is_to_be_computed(node) || host_.needs_no_work(node) || std::ranges::count(node.shape, 0) > 0) return;
    if (!host_.is_attention(node)) {
      throw std::runtime_error(std::string("the plug-in cannot compute ") + host_.operation_name(node.operation));
    }
    attend(node, threads_, {.run_team = openmp_ == nullptr ? nullptr : run_team, .team_context = this});
    ++computed_;
  }

  // ggml's threads spin between its operations, so others would have to fight them for the cores. The team always has
  // ggml's size, because a smaller one would make GNU's runtime end the rest, and start them again.
  static void run_team(void* context, void (*work)(void*), void* argument) {
    const Backend& self = *static_cast<Backend*>(context);
    self.openmp_(work, argument, self.threads_, 0);
  }

  const Host& host_ = Host::get();
  OpenMpParallel openmp_ = host_.openmp();
  std::variant<Older, Newer> layout_;
  int threads_ = kDefaultThreads;
  size_t computed_ = 0;
  bool has_started_ = false;
};

}  // namespace

void* open_backend(Device* device) noexcept {
  auto* const backend = new (std::nothrow) Backend(device);
  return backend == nullptr ? nullptr : backend->handle();
}

int latest_threads() { return latest_count; }

int unstarted_backends() { return unstarted_count; }

void* find_extension(Registry* /*registry*/, const char* name) noexcept {
  const bool sets_threads = std::string_view(name) == "ggml_backend_set_n_threads";
  return sets_threads ? reinterpret_cast<void*>(&Backend::set_threads) : nullptr;
}

}  // namespace anyattn::ggml

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <system_error>

#include "cli/os/files.hpp"
#include "cli/os/signal_cleanup.hpp"

namespace anyattn::cli::os {

namespace fs = std::filesystem;

namespace {

[[noreturn]] void fail(int cause = errno) { throw std::system_error(cause, std::generic_category()); }

}  // namespace

fs::path resolved(const fs::path& path) { return fs::weakly_canonical(fs::absolute(path)); }

void require_writable(const fs::path& path) {
  if (access(path.c_str(), W_OK) != 0) fail();
}

std::shared_ptr<void> map_file(const fs::path& path, size_t size) {
  const int descriptor = open(path.c_str(), O_RDONLY);
  if (descriptor < 0) fail();
  void* address = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, descriptor, 0);
  const int cause = errno;
  close(descriptor);
  if (address == MAP_FAILED) fail(cause);
  return {address, [size](void* mapped) { munmap(mapped, size); }};
}

struct Replacement::State {
  fs::path path, target;
  RemoveOnSignal remove_on_signal{path};
  std::FILE* file = nullptr;
};

Replacement::Replacement(const fs::path& path, const fs::path& target)
    : state_(new State{.path = path, .target = target}) {
  state_->file = std::fopen(path.c_str(), "wbx");
  if (state_->file == nullptr) fail();
  std::error_code error;
  if (fs::exists(target, error)) fs::permissions(path, fs::status(target, error).permissions(), error);
}

Replacement::~Replacement() {
  std::fclose(state_->file);
  std::remove(state_->path.c_str());  // After commit() it is already gone.
}

void Replacement::write(std::span<const std::byte> bytes) {
  if (!bytes.empty() && std::fwrite(bytes.data(), bytes.size(), 1, state_->file) != 1) fail();
}

void Replacement::commit() {
  if (std::fflush(state_->file) != 0 || fsync(fileno(state_->file)) != 0) fail();
  if (std::rename(state_->path.c_str(), state_->target.c_str()) != 0) fail();
}

}  // namespace anyattn::cli::os

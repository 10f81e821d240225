#include "cli/files/disk.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <random>
#include <system_error>

#include "cli/failure.hpp"

namespace anyattn::cli {

namespace fs = std::filesystem;

namespace {

fs::path replaceable_file(const fs::path& given) {
  std::error_code error;
  fs::path path = fs::weakly_canonical(fs::absolute(given), error);  // A symbolic link is written through.
  if (error) refuse("{}", error.message());
  if (fs::exists(path)) {
    if (!fs::is_regular_file(path)) refuse("it exists, and is not a regular file");
    if (access(path.c_str(), W_OK) != 0) refuse("{}", std::strerror(errno));
  }
  return path;
}

}  // namespace

InputFile::InputFile(const fs::path& path) {
  std::error_code error;
  const fs::file_status status = fs::status(path, error);
  if (error) refuse("{}", error.message());
  if (!fs::is_regular_file(status))
    refuse("{}", fs::is_directory(status) ? "it is a folder" : "it is not a regular file");
  size_ = fs::file_size(path);
  if (size_ == 0) refuse("it is empty");
  const int descriptor = open(path.c_str(), O_RDONLY);
  if (descriptor < 0) refuse("{}", std::strerror(errno));
  void* address = mmap(nullptr, size_, PROT_READ, MAP_PRIVATE, descriptor, 0);
  const int cause = errno;
  close(descriptor);
  if (address == MAP_FAILED) refuse("{}", std::strerror(cause));
  mapping_ = {address, [size = size_](void* mapped) { munmap(mapped, size); }};
}

OutputFile::OutputFile(const fs::path& path)
    : path_(replaceable_file(path)),
      temporary_(path_.parent_path() / fmt::format(".anyattn-{}.tmp", std::random_device()())),
      remove_on_signal_(temporary_) {
  file_ = std::fopen(temporary_.c_str(), "wbx");
  if (file_ == nullptr) refuse("cannot write in its folder: {}", std::strerror(errno));
  std::error_code error;
  if (fs::exists(path_, error)) fs::permissions(temporary_, fs::status(path_, error).permissions(), error);
}

OutputFile::~OutputFile() {
  std::fclose(file_);
  std::remove(temporary_.c_str());  // After commit() it is already gone.
}

void OutputFile::write(std::span<const std::byte> bytes) {
  if (!bytes.empty() && std::fwrite(bytes.data(), bytes.size(), 1, file_) != 1) fail();
}

void OutputFile::commit() {
  if (std::fflush(file_) != 0 || fsync(fileno(file_)) != 0) fail();
  if (std::rename(temporary_.c_str(), path_.c_str()) != 0) fail();
}

void OutputFile::fail() const {
  const int cause = errno;
  throw std::system_error(cause, std::generic_category(), "cannot write " + path_.string());
}

}  // namespace anyattn::cli

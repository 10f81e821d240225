#include "cli/files/disk.hpp"

#include <fmt/format.h>

#include <random>
#include <system_error>

#include "cli/failure.hpp"
#include "cli/files/paths.hpp"

namespace anyattn::cli {

namespace fs = std::filesystem;

namespace {

template <typename Work>
auto refusing_failure(const Work& work, std::string_view preamble = "") {
  try {
    return work();
  } catch (const std::system_error& error) {
    refuse("{}{}", preamble, error.code().message());
  }
}

template <typename Work>
void writing(const fs::path& path, const Work& work) {
  try {
    work();
  } catch (const std::system_error& error) {
    throw std::system_error(error.code(), "cannot write " + text_of(path));
  }
}

fs::path replaceable_file(const fs::path& given) {
  fs::path path = os::resolved(given);  // A symbolic link is written through.
  if (fs::exists(path)) {
    if (!fs::is_regular_file(path)) refuse("it exists, and is not a regular file");
    os::require_writable(path);
  }
  return path;
}

os::Replacement replacement_for(const fs::path& path) {
  return {path.parent_path() / fmt::format(".anyattn-{}.tmp", std::random_device()()), path};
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
  mapping_ = refusing_failure([&] { return os::map_file(path, size_); });
}

OutputFile::OutputFile(const fs::path& path)
    : path_(refusing_failure([&] { return replaceable_file(path); })),
      replacement_(refusing_failure([&] { return replacement_for(path_); }, "cannot write in its folder: ")) {}

void OutputFile::write(std::span<const std::byte> bytes) {
  writing(path_, [&] { replacement_.write(bytes); });
}

void OutputFile::commit() {
  writing(path_, [&] { replacement_.commit(); });
}

}  // namespace anyattn::cli

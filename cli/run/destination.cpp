#include "cli/run/destination.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <filesystem>
#include <span>
#include <system_error>
#include <utility>

#include "cli/failure.hpp"
#include "cli/files/disk.hpp"
#include "cli/files/formats.hpp"
#include "cli/files/paths.hpp"
#include "cli/files/zip.hpp"

namespace anyattn::cli {
namespace {

void write_text(OutputFile& file, std::string_view text) { file.write(std::as_bytes(std::span(text))); }

// NumPy has no bf16, so that becomes f32.
std::string npy_file(const Tensor& tensor) {
  const bool widens = tensor.dtype() == DType::bf16;
  const View stored(nullptr, widens ? DType::f32 : tensor.dtype(), tensor.shape());
  std::string bytes = npy_header(stored);
  const size_t start = bytes.size();
  bytes.resize(start + stored.element_count() * size_of(stored.dtype()));
  if (widens) {
    convert(tensor.to_bytes().data(), DType::bf16, bytes.data() + start, DType::f32, stored.element_count());
  } else {
    tensor.buffer().download(bytes.data() + start, bytes.size() - start);
  }
  return bytes;
}

void write_archive(OutputFile& file, const std::vector<NamedTensor>& results) {
  std::vector<FileToZip> members;
  members.reserve(results.size());
  for (const NamedTensor& result : results)
    members.push_back({result.name + ".npy", [&] { return npy_file(result.tensor); }});
  write_zip(members, [&](std::string_view bytes) { write_text(file, bytes); });
}

void write_safetensors(OutputFile& file, std::vector<NamedTensor> results) {
  // Wider elements come first, so that each tensor is aligned for readers that map the file.
  std::ranges::stable_partition(results, [](const NamedTensor& result) { return result.tensor.dtype() == DType::f32; });
  std::vector<NamedView> views;
  views.reserve(results.size());
  for (const auto& [name, tensor] : results) views.push_back({name, View(tensor.c())});
  write_text(file, safetensors_header(views));
  for (const NamedTensor& result : results) file.write(result.tensor.to_bytes());
}

}  // namespace

Destination::Destination(std::string path, const std::vector<std::string>& input_paths) : path_(std::move(path)) {
  concerning(path_, [&] {
    const std::string extension = lowercase(text_of(path_of(path_).extension()));
    if (extension == ".npy") {
      format_ = Format::npy;
    } else if (extension == ".npz") {
      format_ = Format::npz;
    } else if (extension != ".safetensors") {
      refuse("the output's name must end in .npz, .safetensors or .npy");
    }
    for (const std::string& input : input_paths) {
      std::error_code absent;
      if (std::filesystem::equivalent(path_of(input), path_of(path_), absent))
        refuse("the output would replace the input {}", input);
    }
    const OutputFile probe(path_of(path_));  // It is not kept, so that killing the computation leaves nothing behind.
  });
}

void Destination::write(const std::vector<NamedTensor>& results, Console& console) const {
  OutputFile file(path_of(path_));
  switch (format_) {
    case Format::npy: write_text(file, npy_file(results.front().tensor)); break;
    case Format::npz: write_archive(file, results); break;
    case Format::safetensors: write_safetensors(file, results); break;
  }
  file.commit();

  std::vector<std::string> widened;
  for (const auto& [name, tensor] : results) {
    if (format_ != Format::safetensors && tensor.dtype() == DType::bf16) widened.push_back(name);
  }
  if (!widened.empty())
    console.notice(fmt::format("writing {} as f32, since NumPy has no bf16", fmt::join(widened, ", ")));
}

}  // namespace anyattn::cli

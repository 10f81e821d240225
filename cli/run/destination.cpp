#include "cli/run/destination.hpp"

#include <algorithm>
#include <cctype>
#include <filesystem>
#include <span>
#include <system_error>
#include <utility>

#include "cli/failure.hpp"
#include "cli/files/disk.hpp"
#include "cli/files/formats.hpp"

namespace anyattn::cli {
namespace {

void write_text(OutputFile& file, const std::string& text) { file.write(std::as_bytes(std::span(text))); }

void write_npy(OutputFile& file, const Tensor& tensor, Console& console) {
  if (tensor.dtype() != DType::bf16) {
    write_text(file, npy_header(tensor));
    file.write(tensor.to_bytes());
    return;
  }
  console.notice("writing out as f32, since .npy has no bf16");
  const std::vector<float> values = tensor.to_host();
  write_text(file, npy_header(View(nullptr, DType::f32, tensor.shape())));
  file.write(std::as_bytes(std::span(values)));
}

void write_safetensors(OutputFile& file, std::vector<NamedTensor> results) {
  // Wider elements first, so that each tensor is aligned for readers that map the file.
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
    std::string extension = std::filesystem::path(path_).extension();
    for (char& letter : extension) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
    is_npy_ = extension == ".npy";
    if (!is_npy_ && extension != ".safetensors") refuse("the output's name must end in .safetensors or .npy");
    for (const std::string& input : input_paths) {
      std::error_code absent;
      if (std::filesystem::equivalent(input, path_, absent)) refuse("the output would replace the input ", input);
    }
    const OutputFile trial(path_);  // not kept, so that interrupting the computation leaves nothing behind
  });
}

void Destination::write(std::vector<NamedTensor> results, Console& console) const {
  OutputFile file(path_);
  if (is_npy_) {
    write_npy(file, results.front().tensor, console);
  } else {
    write_safetensors(file, std::move(results));
  }
  file.commit();
}

}  // namespace anyattn::cli

// NumPy's .npz file is a zip archive of .npy files, stored or deflated.
#include <algorithm>
#include <memory>
#include <utility>

#include "cli/failure.hpp"
#include "cli/files/formats.hpp"
#include "cli/files/zip.hpp"

namespace anyattn::cli {
namespace {

constexpr std::string_view kExtension = ".npy";

// The result grows with the data that is really there, and the work stops early unless that is a .npy file of the
// claimed size.
std::string npy_file(const ZippedFile& member, uint64_t archive_size) {
  static_assert(kZipChunkBytes >= 2 * kLargestNpyHeader);
  std::string data;
  data.reserve(std::min(member.claimed_size, archive_size));
  member.unzip([&](std::string_view chunk) {
    data += chunk;
    if (data.size() == kZipChunkBytes) require_npy_of_size(data, member.claimed_size);
  });
  return data;
}

}  // namespace

bool is_npz(std::string_view file) { return file.starts_with("PK\3\4") || file.starts_with("PK\5\6"); }

Archive parse_npz(std::string_view file) {
  Archive archive;
  for (const ZippedFile& member : list_zip(file)) {
    const std::string& name = member.name;
    if (name.ends_with("/data.pkl")) refuse("it is a PyTorch pickle; save it with safetensors.torch.save_file");
    if (!name.ends_with(kExtension) || name.starts_with("__MACOSX/")) continue;
    archive[name.substr(0, name.size() - kExtension.size())] = [member, file] {
      auto unzipped = std::make_shared<const std::string>(npy_file(member, file.size()));
      StoredTensor tensor = parse_npy(*unzipped);
      tensor.unzipped = std::move(unzipped);
      return tensor;
    };
  }
  return archive;
}

}  // namespace anyattn::cli

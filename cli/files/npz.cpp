// NumPy's .npz: a zip archive of .npy files, stored or deflated. The field offsets are those of PKWARE's APPNOTE.TXT.
#define ZLIB_CONST
#include <zlib.h>

#include <algorithm>
#include <array>
#include <memory>
#include <new>
#include <utility>

#include "cli/failure.hpp"
#include "cli/files/formats.hpp"

namespace anyattn::cli {
namespace {

constexpr std::string_view kLocalHeader = "PK\3\4";
constexpr std::string_view kDirectoryEntry = "PK\1\2";
constexpr std::string_view kDirectoryEnd = "PK\5\6";
constexpr std::string_view kZip64Locator = "PK\6\7";
constexpr std::string_view kZip64DirectoryEnd = "PK\6\6";

// A structure in the archive that begins with a signature.
class Record {
 public:
  Record(std::string_view file, uint64_t offset, std::string_view signature) : file_(file), offset_(offset) {
    if (bytes(0, signature.size()) != signature) refuse("the zip archive is damaged at byte ", offset);
  }

  [[nodiscard]] std::string_view bytes(uint64_t at, uint64_t size) const {
    return part_of(file_, offset_ + at, size, "the zip archive");
  }

  [[nodiscard]] uint64_t number(uint64_t at, uint64_t size) const { return from_little_endian(bytes(at, size)); }

 private:
  std::string_view file_;
  uint64_t offset_;
};

struct Member {
  uint64_t flags, method, crc, packed_size, size, header_offset;
};

struct Directory {
  uint64_t entries, offset;
};

Directory find_directory(std::string_view file) {
  constexpr size_t kLongestEnd = 22 + 0xffff;  // with a comment
  constexpr size_t kLocatorBytes = 20;
  const size_t tail = file.size() - std::min(file.size(), kLongestEnd);
  const size_t found = file.substr(tail).rfind(kDirectoryEnd);
  if (found == std::string_view::npos) refuse("the zip archive has no directory; is the file truncated?");
  const size_t end_at = tail + found;
  if (end_at >= kLocatorBytes && file.substr(end_at - kLocatorBytes).starts_with(kZip64Locator)) {
    const Record locator(file, end_at - kLocatorBytes, kZip64Locator);
    const Record end(file, locator.number(8, 8), kZip64DirectoryEnd);
    return {.entries = end.number(32, 8), .offset = end.number(48, 8)};
  }
  const Record end(file, end_at, kDirectoryEnd);
  return {.entries = end.number(10, 2), .offset = end.number(16, 4)};
}

// Values too large for 32 bits lie in the extra field with ID 1.
void read_zip64_values(std::string_view extras, Member& member) {
  while (extras.size() >= 4) {
    const std::string_view body = part_of(extras, 4, from_little_endian(extras.substr(2, 2)), "an extra field");
    if (from_little_endian(extras.substr(0, 2)) == 1) {
      size_t used = 0;
      for (uint64_t* value : {&member.size, &member.packed_size, &member.header_offset}) {
        if (*value == 0xffffffff) *value = from_little_endian(part_of(body, 8 * used++, 8, "an extra field"));
      }
    }
    extras.remove_prefix(4 + body.size());
  }
}

// Grows with the data that is really there, and gives up early unless that is a .npy file of the claimed size.
std::string inflated(std::string_view packed, uint64_t claimed_size) {
  z_stream stream{};
  if (inflateInit2(&stream, -MAX_WBITS) != Z_OK) throw std::bad_alloc();
  const std::unique_ptr<z_stream, int (*)(z_stream*)> cleanup(&stream, inflateEnd);
  std::string data;
  bool header_is_checked = false;
  std::array<char, 1 << 16> chunk{};
  for (int status = Z_OK; status != Z_STREAM_END;) {
    const auto offered = static_cast<uInt>(std::min(packed.size(), chunk.size()));
    stream.next_in = reinterpret_cast<const Bytef*>(packed.data());
    stream.avail_in = offered;
    stream.next_out = reinterpret_cast<Bytef*>(chunk.data());
    stream.avail_out = chunk.size();
    status = inflate(&stream, Z_NO_FLUSH);
    packed.remove_prefix(offered - stream.avail_in);
    data.append(chunk.data(), chunk.size() - stream.avail_out);
    if ((status != Z_OK && status != Z_STREAM_END) || data.size() > claimed_size) refuse("its data is damaged");
    if (!header_is_checked && data.size() > 2 * kLargestNpyHeader) {
      require_npy_of_size(data, claimed_size);
      header_is_checked = true;
    }
  }
  return data;
}

StoredTensor read_member(std::string_view file, const Member& member) {
  if ((member.flags & 1) != 0) refuse("it is encrypted");
  if (member.method != 0 && member.method != Z_DEFLATED) refuse("zip method ", member.method, " is not deflate");
  const Record header(file, member.header_offset, kLocalHeader);
  std::string_view data = header.bytes(30 + header.number(26, 2) + header.number(28, 2), member.packed_size);
  std::shared_ptr<const std::string> owner;
  if (member.method == Z_DEFLATED) {
    owner = std::make_shared<const std::string>(inflated(data, member.size));
    data = *owner;
  }
  if (crc32_z(0, reinterpret_cast<const Bytef*>(data.data()), data.size()) != member.crc) {
    refuse("its data is damaged: the checksum differs");
  }
  StoredTensor tensor = parse_npy(data);
  tensor.inflated = std::move(owner);
  return tensor;
}

}  // namespace

bool is_npz(std::string_view file) { return file.starts_with(kLocalHeader) || file.starts_with(kDirectoryEnd); }

Archive parse_npz(std::string_view file) {
  constexpr std::string_view kExtension = ".npy";
  constexpr uint64_t kNameAt = 46;
  Archive archive;
  for (auto [entries, offset] = find_directory(file); entries > 0; --entries) {
    const Record entry(file, offset, kDirectoryEntry);
    Member member{.flags = entry.number(8, 2),
                  .method = entry.number(10, 2),
                  .crc = entry.number(16, 4),
                  .packed_size = entry.number(20, 4),
                  .size = entry.number(24, 4),
                  .header_offset = entry.number(42, 4)};
    std::string_view name = entry.bytes(kNameAt, entry.number(28, 2));
    const std::string_view extras = entry.bytes(kNameAt + name.size(), entry.number(30, 2));
    read_zip64_values(extras, member);
    offset += kNameAt + name.size() + extras.size() + entry.number(32, 2);
    if (name.ends_with("/data.pkl")) refuse("it is a PyTorch pickle; save it with safetensors.torch.save_file");
    if (!name.ends_with(kExtension)) continue;
    name.remove_suffix(kExtension.size());
    archive[std::string(name)] = [file, member] { return read_member(file, member); };
  }
  return archive;
}

}  // namespace anyattn::cli

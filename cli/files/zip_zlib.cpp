// This serves Windows, for which no miniz can be installed beside mingw-w64. The offsets are those of PKWARE's
// APPNOTE.TXT.
#define ZLIB_CONST
#include <zlib.h>

#include <algorithm>
#include <initializer_list>
#include <memory>
#include <new>
#include <utility>

#include "cli/failure.hpp"
#include "cli/files/stored_tensor.hpp"
#include "cli/files/zip.hpp"

namespace anyattn::cli {
namespace {

constexpr std::string_view kLocalHeader = "PK\3\4";
constexpr std::string_view kDirectoryEntry = "PK\1\2";
constexpr std::string_view kDirectoryEnd = "PK\5\6";
constexpr std::string_view kZip64Locator = "PK\6\7";
constexpr std::string_view kZip64DirectoryEnd = "PK\6\6";
constexpr uint64_t kInZip64 = 0xffffffff;  // A field with this value has its real one in the extra field kZip64Extra.
constexpr uint64_t kZip64Extra = 1;

uint64_t checksum(uint64_t before, std::string_view bytes) {
  return crc32_z(static_cast<uLong>(before), reinterpret_cast<const Bytef*>(bytes.data()), bytes.size());
}

// A Record is a structure in the archive that begins with a signature.
class Record {
 public:
  Record(std::string_view archive, uint64_t offset, std::string_view signature) : archive_(archive), offset_(offset) {
    if (bytes(0, signature.size()) != signature) refuse("the zip archive is damaged at byte {}", offset);
  }

  [[nodiscard]] std::string_view bytes(uint64_t at, uint64_t size) const {
    return part_of(archive_, offset_ + at, size, "the zip archive");
  }

  [[nodiscard]] uint64_t number(uint64_t at, uint64_t size) const { return from_little_endian(bytes(at, size)); }

 private:
  std::string_view archive_;
  uint64_t offset_;
};

struct Member {
  uint64_t flags, method, crc, packed_size, size, header_offset;
};

struct Directory {
  uint64_t entries, offset;
};

Directory find_directory(std::string_view archive) {
  constexpr size_t kEndBytes = 22;
  constexpr size_t kLongestComment = 0xffff;
  constexpr size_t kLocatorBytes = 20;
  const size_t tail = archive.size() - std::min(archive.size(), kEndBytes + kLongestComment);
  const size_t found = archive.substr(tail).rfind(kDirectoryEnd);
  if (found == std::string_view::npos) refuse("the zip archive has no directory; is the file truncated?");
  const size_t end_at = tail + found;
  if (end_at >= kLocatorBytes && archive.substr(end_at - kLocatorBytes).starts_with(kZip64Locator)) {
    const Record locator(archive, end_at - kLocatorBytes, kZip64Locator);
    const Record end(archive, locator.number(8, 8), kZip64DirectoryEnd);
    return {.entries = end.number(32, 8), .offset = end.number(48, 8)};
  }
  const Record end(archive, end_at, kDirectoryEnd);
  return {.entries = end.number(10, 2), .offset = end.number(16, 4)};
}

void read_zip64_values(std::string_view extras, Member& member) {
  while (extras.size() >= 4) {
    const std::string_view body = part_of(extras, 4, from_little_endian(extras.substr(2, 2)), "an extra field");
    if (from_little_endian(extras.substr(0, 2)) == kZip64Extra) {
      size_t used = 0;
      for (uint64_t* value : {&member.size, &member.packed_size, &member.header_offset}) {
        if (*value == kInZip64) *value = from_little_endian(part_of(body, 8 * used++, 8, "an extra field"));
      }
    }
    extras.remove_prefix(4 + body.size());
  }
}

void inflate_into(const ByteSink& sink, std::string_view packed) {
  z_stream stream{};
  if (inflateInit2(&stream, -MAX_WBITS) != Z_OK) throw std::bad_alloc();
  const std::unique_ptr<z_stream, decltype(&inflateEnd)> cleanup(&stream, inflateEnd);
  std::string chunk(kZipChunkBytes, '\0');
  for (int status = Z_OK; status != Z_STREAM_END;) {
    stream.next_out = reinterpret_cast<Bytef*>(chunk.data());
    stream.avail_out = kZipChunkBytes;
    while (status == Z_OK && stream.avail_out > 0) {
      const auto offered = static_cast<uInt>(std::min(packed.size(), kZipChunkBytes));
      stream.next_in = reinterpret_cast<const Bytef*>(packed.data());
      stream.avail_in = offered;
      status = inflate(&stream, Z_NO_FLUSH);
      packed.remove_prefix(offered - stream.avail_in);
    }
    if (status != Z_OK && status != Z_STREAM_END) refuse("its data is damaged");
    sink({chunk.data(), kZipChunkBytes - stream.avail_out});
  }
}

void unzip(std::string_view archive, const Member& member, const ByteSink& sink) {
  if ((member.flags & 1U) != 0) refuse("it cannot be unzipped: it is encrypted");
  if (member.method != 0 && member.method != Z_DEFLATED) refuse("it cannot be unzipped: its method is not deflate");
  const Record header(archive, member.header_offset, kLocalHeader);
  const std::string_view packed = header.bytes(30 + header.number(26, 2) + header.number(28, 2), member.packed_size);
  uint64_t size = 0;
  uint64_t crc = 0;
  const auto take = [&](std::string_view chunk) {
    size += chunk.size();
    if (size > member.size) refuse("its data is damaged");
    crc = checksum(crc, chunk);
    sink(chunk);
  };
  if (member.method == Z_DEFLATED) {
    inflate_into(take, packed);
  } else {
    while (size < packed.size()) take(packed.substr(size, kZipChunkBytes));
  }
  if (size != member.size || crc != member.crc) refuse("its data is damaged");
}

// Each field is a value and its width in bytes.
std::string fields(std::initializer_list<std::pair<uint64_t, size_t>> values) {
  std::string bytes;
  for (const auto& [value, width] : values) bytes += to_little_endian(value, width);
  return bytes;
}

}  // namespace

std::vector<ZippedFile> list_zip(std::string_view archive) {
  constexpr uint64_t kNameAt = 46;
  std::vector<ZippedFile> files;
  for (auto [entries, offset] = find_directory(archive); entries > 0; --entries) {
    const Record entry(archive, offset, kDirectoryEntry);
    Member member{.flags = entry.number(8, 2),
                  .method = entry.number(10, 2),
                  .crc = entry.number(16, 4),
                  .packed_size = entry.number(20, 4),
                  .size = entry.number(24, 4),
                  .header_offset = entry.number(42, 4)};
    const std::string_view name = entry.bytes(kNameAt, entry.number(28, 2));
    const std::string_view extras = entry.bytes(kNameAt + name.size(), entry.number(30, 2));
    read_zip64_values(extras, member);
    offset += kNameAt + name.size() + extras.size() + entry.number(32, 2);
    files.push_back({std::string(name), member.size, [=](const ByteSink& sink) { unzip(archive, member, sink); }});
  }
  return files;
}

// Every size and offset takes zip64's form, so a large archive is written as a small one is.
void write_zip(std::span<const FileToZip> files, const ByteSink& write) {
  constexpr uint64_t kVersion = 45;
  constexpr uint64_t kFirstOfJanuary1980 = 0x21;
  uint64_t offset = 0;
  std::string directory;
  for (const auto& [name, make_data] : files) {
    const std::string data = make_data();
    // These are the version, flags, method, time, date, checksum, both sizes and the name's length.
    const std::string common = fields({{kVersion, 2}, {0, 2}, {0, 2}, {0, 2}, {kFirstOfJanuary1980, 2}}) +
                               fields({{checksum(0, data), 4}, {kInZip64, 4}, {kInZip64, 4}, {name.size(), 2}});
    const std::string sizes = fields({{data.size(), 8}, {data.size(), 8}});
    const std::string local_extra = fields({{kZip64Extra, 2}, {16, 2}}) + sizes;
    const std::string extra = fields({{kZip64Extra, 2}, {24, 2}}) + sizes + fields({{offset, 8}});
    const std::string header =
        fmt::format("{}{}{}{}{}", kLocalHeader, common, fields({{local_extra.size(), 2}}), name, local_extra);
    // The zeros are the comment's length, the disk and the attributes.
    directory += fmt::format("{}{}{}{}{}{}", kDirectoryEntry, fields({{kVersion, 2}}), common,
                             fields({{extra.size(), 2}, {0, 2}, {0, 2}, {0, 6}, {kInZip64, 4}}), name, extra);
    write(header);
    write(data);
    offset += header.size() + data.size();
  }
  const uint64_t count = files.size();
  write(directory);
  write(kZip64DirectoryEnd);
  write(fields({{44, 8}, {kVersion, 2}, {kVersion, 2}, {0, 8}, {count, 8}, {count, 8}}));
  write(fields({{directory.size(), 8}, {offset, 8}}));
  write(kZip64Locator);
  write(fields({{0, 4}, {offset + directory.size(), 8}, {1, 4}}));
  write(kDirectoryEnd);
  write(fields({{0, 4}, {count, 2}, {count, 2}, {directory.size(), 4}, {kInZip64, 4}, {0, 2}}));
}

}  // namespace anyattn::cli

// NumPy's .npz file is a zip archive of .npy files, stored or deflated.
#include <fmt/format.h>
#include <miniz/miniz.h>

#include <algorithm>
#include <array>
#include <ctime>
#include <exception>
#include <memory>
#include <new>
#include <utility>

#include "cli/failure.hpp"
#include "cli/files/formats.hpp"

namespace anyattn::cli {
namespace {

constexpr std::string_view kExtension = ".npy";

// miniz keeps the address of an open archive, so this cannot be copied or moved.
struct Zip : mz_zip_archive {
  Zip() : mz_zip_archive{} {}
  Zip(const Zip&) = delete;
  Zip& operator=(const Zip&) = delete;
  ~Zip() { mz_zip_end(this); }

  std::string last_error() {
    if (mz_zip_peek_last_error(this) == MZ_ZIP_ALLOC_FAILED) throw std::bad_alloc();
    return mz_zip_get_error_string(mz_zip_get_last_error(this));
  }
};

class ZipReader {
 public:
  explicit ZipReader(std::string_view file) : file_(file) {
    // Every read passes through this function, so no offset in a damaged archive can lead outside the file.
    zip_.m_pIO_opaque = &file_;
    zip_.m_pRead = [](void* source, mz_uint64 offset, void* to, size_t size) -> size_t {
      const auto& bytes = *static_cast<const std::string_view*>(source);
      return offset > bytes.size() ? 0 : bytes.copy(static_cast<char*>(to), size, offset);
    };
    if (mz_zip_reader_init(&zip_, file.size(), MZ_ZIP_FLAG_DO_NOT_SORT_CENTRAL_DIRECTORY) != 0) return;
    if (mz_zip_peek_last_error(&zip_) == MZ_ZIP_FAILED_FINDING_CENTRAL_DIR) {
      refuse("the zip archive has no directory; is the file truncated?");
    }
    refuse("the zip archive cannot be read: {}", zip_.last_error());
  }

  [[nodiscard]] mz_uint count() const { return zip_.m_total_files; }

  std::string name(mz_uint index) {
    std::string text(mz_zip_reader_get_filename(&zip_, index, nullptr, 0), '\0');
    mz_zip_reader_get_filename(&zip_, index, text.data(), text.size());
    text.pop_back();  // This drops the terminating NUL.
    return text;
  }

  // Unzips one member. The result grows with the data that is really there, and the work stops early unless that is a
  // .npy file of the claimed size.
  std::string npy_file(mz_uint index) {
    std::unique_ptr<mz_zip_reader_extract_iter_state, decltype(&mz_zip_reader_extract_iter_free)> member(
        mz_zip_reader_extract_iter_new(&zip_, index, 0), mz_zip_reader_extract_iter_free);
    if (!member) refuse("it cannot be unzipped: {}", zip_.last_error());
    std::string data;
    data.reserve(std::min<uint64_t>(member->file_stat.m_uncomp_size, file_.size()));
    std::array<char, 2 * kLargestNpyHeader> chunk{};
    for (size_t size = chunk.size(); size == chunk.size();) {
      size = mz_zip_reader_extract_iter_read(member.get(), chunk.data(), chunk.size());
      data.append(chunk.data(), size);
      if (data.size() == chunk.size()) require_npy_of_size(data, member->file_stat.m_uncomp_size);
    }
    if (mz_zip_reader_extract_iter_free(member.release()) == 0) refuse("its data is damaged");
    return data;
  }

 private:
  std::string_view file_;
  Zip zip_;
};

}  // namespace

bool is_npz(std::string_view file) { return file.starts_with("PK\3\4") || file.starts_with("PK\5\6"); }

Archive parse_npz(std::string_view file) {
  const auto reader = std::make_shared<ZipReader>(file);
  Archive archive;
  for (mz_uint index = 0; index < reader->count(); ++index) {
    const std::string name = reader->name(index);
    if (name.ends_with("/data.pkl")) refuse("it is a PyTorch pickle; save it with safetensors.torch.save_file");
    if (!name.ends_with(kExtension) || name.starts_with("__MACOSX/")) continue;
    archive[name.substr(0, name.size() - kExtension.size())] = [reader, index] {
      auto unzipped = std::make_shared<const std::string>(reader->npy_file(index));
      StoredTensor tensor = parse_npy(*unzipped);
      tensor.unzipped = std::move(unzipped);
      return tensor;
    };
  }
  return archive;
}

void write_npz(std::span<const NpzMember> members, const std::function<void(std::string_view)>& write) {
  // An exception must not pass through miniz, which is C.
  struct Sink {
    const std::function<void(std::string_view)>* write;
    std::exception_ptr failure;
  } sink{&write, nullptr};
  Zip zip;
  zip.m_pIO_opaque = &sink;
  zip.m_pWrite = [](void* target, mz_uint64 /*offset*/, const void* bytes, size_t size) -> size_t {
    auto& to = *static_cast<Sink*>(target);
    try {
      (*to.write)({static_cast<const char*>(bytes), size});
      return size;
    } catch (...) {
      to.failure = std::current_exception();
      return 0;
    }
  };
  const auto require = [&](mz_bool succeeded) {
    if (sink.failure) std::rethrow_exception(sink.failure);
    if (succeeded == 0) throw std::runtime_error("cannot write the zip archive: " + zip.last_error());
  };

  // Members are dated 1 January 1980, as NumPy's are, so that equal results give equal files.
  std::tm date{};
  date.tm_year = 80;
  date.tm_mday = 1;
  date.tm_isdst = -1;
  std::time_t time = std::mktime(&date);

  require(mz_zip_writer_init(&zip, 0));
  for (const NpzMember& member : members) {
    const std::string npy = member.npy_file();
    require(mz_zip_writer_add_mem_ex_v2(&zip, fmt::format("{}{}", member.name, kExtension).c_str(), npy.data(),
                                        npy.size(), nullptr, 0, MZ_NO_COMPRESSION, 0, 0, &time, nullptr, 0, nullptr,
                                        0));
  }
  require(mz_zip_writer_finalize_archive(&zip));
}

}  // namespace anyattn::cli

#include <miniz/miniz.h>

#include <array>
#include <ctime>
#include <exception>
#include <memory>
#include <new>

#include "cli/failure.hpp"
#include "cli/files/zip.hpp"

namespace anyattn::cli {
namespace {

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

  // The size is 0 if the entry is damaged, which `unzip` then reports.
  uint64_t claimed_size(mz_uint index) {
    mz_zip_archive_file_stat entry{};
    return mz_zip_reader_file_stat(&zip_, index, &entry) != 0 ? entry.m_uncomp_size : 0;
  }

  void unzip(mz_uint index, const ByteSink& sink) {
    std::unique_ptr<mz_zip_reader_extract_iter_state, decltype(&mz_zip_reader_extract_iter_free)> member(
        mz_zip_reader_extract_iter_new(&zip_, index, 0), mz_zip_reader_extract_iter_free);
    if (!member) refuse("it cannot be unzipped: {}", zip_.last_error());
    std::array<char, kZipChunkBytes> chunk{};
    for (size_t size = chunk.size(); size == chunk.size();) {
      size = mz_zip_reader_extract_iter_read(member.get(), chunk.data(), chunk.size());
      sink({chunk.data(), size});
    }
    if (mz_zip_reader_extract_iter_free(member.release()) == 0) refuse("its data is damaged");
  }

 private:
  std::string_view file_;
  Zip zip_;
};

}  // namespace

std::vector<ZippedFile> list_zip(std::string_view archive) {
  const auto reader = std::make_shared<ZipReader>(archive);
  std::vector<ZippedFile> files;
  files.reserve(reader->count());
  for (mz_uint index = 0; index < reader->count(); ++index) {
    files.push_back({reader->name(index), reader->claimed_size(index),
                     [reader, index](const ByteSink& sink) { reader->unzip(index, sink); }});
  }
  return files;
}

void write_zip(std::span<const FileToZip> files, const ByteSink& write) {
  // An exception must not pass through miniz, which is C.
  struct Sink {
    const ByteSink* write;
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

  std::tm date{};
  date.tm_year = 80;
  date.tm_mday = 1;
  date.tm_isdst = -1;
  std::time_t time = std::mktime(&date);

  require(mz_zip_writer_init(&zip, 0));
  for (const FileToZip& file : files) {
    const std::string data = file.data();
    require(mz_zip_writer_add_mem_ex_v2(&zip, file.name.c_str(), data.data(), data.size(), nullptr, 0,
                                        MZ_NO_COMPRESSION, 0, 0, &time, nullptr, 0, nullptr, 0));
  }
  require(mz_zip_writer_finalize_archive(&zip));
}

}  // namespace anyattn::cli

// These find and make the folders in which files are kept between processes.
#pragma once

#include <filesystem>

namespace anyattn::os {

// Gives an empty path if the environment variable is not set.
std::filesystem::path path_in_variable(const char* name);

// Gives the place where this user's programs keep their caches, or an empty path.
std::filesystem::path user_cache_folder();

// Tells whether the folder exists, and no other user may write in it.
bool is_private(const std::filesystem::path& folder);

// Makes the folder if it is missing, and tells whether it is then private.
bool make_private_folder(const std::filesystem::path& folder);

}  // namespace anyattn::os

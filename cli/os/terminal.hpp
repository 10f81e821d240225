// These are the system's calls on the arguments and the standard streams, which the command takes to be in UTF-8.
#pragma once

#include <string>
#include <vector>

namespace anyattn::cli::os {

// Gives the command's arguments, without the program's name.
std::vector<std::string> arguments(int argc, char** argv);

// Has a standard stream that is closed discard what is printed.
void prepare_streams();

bool can_redraw_stderr();

}  // namespace anyattn::cli::os

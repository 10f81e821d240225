#include "tests/webgpu/chromium.hpp"

#include <fcntl.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <fstream>
#include <stdexcept>
#include <vector>

namespace anyattn::webgpu_test {
namespace {

using nlohmann::json;

constexpr int kRequestDescriptor = 3;
constexpr int kReplyDescriptor = 4;

std::filesystem::path new_folder() {
  std::string name = std::filesystem::temp_directory_path() / "anyattn-chromium-XXXXXX";
  if (mkdtemp(name.data()) == nullptr) throw std::runtime_error("cannot make " + name);
  return name;
}

pid_t spawn(std::vector<std::string> words, int channel, const std::filesystem::path& log) {
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, channel, kRequestDescriptor);
  posix_spawn_file_actions_adddup2(&actions, channel, kReplyDescriptor);
  posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, log.c_str(), O_WRONLY | O_CREAT, 0600);
  posix_spawn_file_actions_adddup2(&actions, STDERR_FILENO, STDOUT_FILENO);
  std::vector<char*> arguments;
  arguments.reserve(words.size() + 1);
  for (std::string& word : words) arguments.push_back(word.data());
  arguments.push_back(nullptr);
  pid_t process = 0;
  const int error = posix_spawn(&process, arguments[0], &actions, nullptr, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) throw std::runtime_error("cannot start " + words[0]);
  return process;
}

}  // namespace

Chromium::Chromium(const std::string& program) : folder_(new_folder()) {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) throw std::runtime_error("no socket pair");
  channel_ = ends[0];
  // Its sandbox refuses to run as root. It opens one empty local file, and can resolve no host.
  process_ = spawn(
      {program, "--headless", "--no-sandbox", "--remote-debugging-pipe", "--enable-unsafe-webgpu",
       "--use-webgpu-adapter=swiftshader", "--disable-gpu-watchdog", "--disable-background-networking",
       "--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND", "--user-data-dir=" + folder_.string()},
      ends[1], folder_ / "log");
  close(ends[1]);

  const std::filesystem::path page = folder_ / "page.html";  // about:blank has no WebGPU.
  std::ofstream(page) << "<!doctype html>";
  const json target = call("Target.createTarget", {{"url", "about:blank"}})["targetId"];
  session_ = call("Target.attachToTarget", {{"targetId", target}, {"flatten", true}})["sessionId"];
  call("Page.enable", json::object());
  call("Page.navigate", {{"url", "file://" + page.string()}});
  while (evaluate("location.protocol") != "file:") continue;
}

// It leaves when its channel closes.
Chromium::~Chromium() {
  close(channel_);
  waitpid(process_, nullptr, 0);
  std::error_code ignored;  // Its child processes may still be writing there.
  std::filesystem::remove_all(folder_, ignored);
}

json Chromium::evaluate(const std::string& expression) {
  json reply = call("Runtime.evaluate", {{"expression", expression}, {"awaitPromise", true}, {"returnByValue", true}});
  if (reply.contains("exceptionDetails")) {
    throw std::runtime_error(reply["exceptionDetails"]["exception"].value("description", "the page threw"));
  }
  return std::move(reply["result"]["value"]);
}

// Each message is JSON and then a zero byte.
json Chromium::call(const std::string& method, const json& parameters) {
  json request{{"id", ++last_id_}, {"method", method}, {"params", parameters}};
  if (!session_.empty()) request["sessionId"] = session_;
  const std::string text = request.dump();
  send(channel_, text.c_str(), text.size() + 1, MSG_NOSIGNAL);  // A failure shows in receive().
  json reply = receive();
  while (reply.value("id", 0) != last_id_) reply = receive();
  if (reply.contains("error")) throw std::runtime_error(method + ": " + reply["error"].dump());
  return std::move(reply["result"]);
}

json Chromium::receive() {
  size_t end = received_.find('\0');
  while (end == std::string::npos) {
    std::array<char, 1 << 16> chunk{};
    const ssize_t count = read(channel_, chunk.data(), chunk.size());
    if (count <= 0) throw std::runtime_error("Chromium has ended; its log is in " + folder_.string());
    received_.append(chunk.data(), count);
    end = received_.find('\0', received_.size() - count);
  }
  json message = json::parse(received_.substr(0, end));
  received_.erase(0, end + 1);
  return message;
}

}  // namespace anyattn::webgpu_test

// Tests the caller's threads, both as they do the CPU's work and as they call the library at once.
#include <gtest/gtest.h>

#include <thread>

#include "tests/api/support.hpp"

namespace anyattn::tests {
namespace {

using Schedule = void (*)(int count, const std::function<void(int)>& share);

void at_once(int count, const std::function<void(int)>& share) {
  std::vector<std::thread> threads;
  threads.reserve(count);
  for (int index = 0; index < count; ++index) threads.emplace_back(share, index);
  for (std::thread& thread : threads) thread.join();
}

void last_first(int count, const std::function<void(int)>& share) {
  for (int index = count - 1; index >= 0; --index) share(index);
}

// These are one head, many heads, and one query over many keys, which kernels divide in different ways.
constexpr std::array<testkit::Sizes, 3> kShapes = {
    {{1, 1, 400, 400, 16}, {3, 4, 40, 50, 16, 2}, {1, 2, 1, 3000, 16, 1}}};

void expect_parts_make_the_whole(Schedule schedule, const testkit::Sizes& sizes, int planned, int count) {
  const Problem problem(Device::open("cpu"),
                        {.name = "", .sizes = sizes, .options = {.causal = true, .threads = planned}});
  for (const Pass pass : {Pass::forward, Pass::backward}) {
    const Plan plan = problem.plan(pass);
    const Workspace workspace(problem.device, plan);
    // The second run finds the workspace as the first left it.
    for (int run = 0; run < 2; ++run) {
      problem.clear(pass);
      schedule(count, [&](int index) {
        Launch launch = workspace.launch();
        launch.thread_index = index;
        launch.thread_count = count;
        plan.run(problem.operands, launch);
      });
      EXPECT_EQ(problem.faults(pass), "") << count << " threads, where the plan expects " << planned;
    }
  }
}

TEST(CallersThreads, ShareAPlanAtOnceOrOneAfterAnother) {
  for (const Schedule schedule : {at_once, last_first}) {
    for (const testkit::Sizes& sizes : kShapes) {
      for (const auto& [planned, count] : {std::pair{1, 1}, {3, 3}, {8, 3}, {19, 19}}) {
        expect_parts_make_the_whole(schedule, sizes, planned, count);
      }
    }
  }
}

TEST(CallersThreads, EachDoesOnlyItsShare) {
  const Problem problem(Device::open("cpu"), {.name = "", .sizes = {4, 4, 200}});
  const Attention attention(problem.device);
  attention.run(Pass::forward, problem.operands, {.thread_index = 0, .thread_count = 2});
  EXPECT_NE(problem.faults(Pass::forward), "");
  attention.run(Pass::forward, problem.operands, {.thread_index = 1, .thread_count = 2});
  EXPECT_EQ(problem.faults(Pass::forward), "");
}

TEST(CallersThreads, NeedNoPlanOrWorkspace) {
  for (const Schedule schedule : {at_once, last_first}) {
    for (const testkit::Sizes& sizes : kShapes) {
      const Problem problem(Device::open("cpu"), {.name = "", .sizes = sizes});
      for (const Pass pass : {Pass::forward, Pass::backward}) {
        schedule(3, [&](int index) {
          Attention(problem.device).run(pass, problem.operands, {.thread_index = index, .thread_count = 3});
        });
        EXPECT_EQ(problem.faults(pass), "");
      }
    }
  }
}

// The calling thread is the team's last member.
struct Team {
  [[nodiscard]] Launch lent(Launch launch) {
    launch.team_context = this;
    launch.run_team = [](void* context, void (*work)(void*), void* argument) {
      Team& team = *static_cast<Team*>(context);
      ++team.runs;
      std::vector<std::jthread> others;
      for (int member = 1; member < team.size; ++member) {
        others.emplace_back(work, argument);
        if (team.takes_turns) others.back().join();
      }
      work(argument);
    };
    return launch;
  }

  int size;
  bool takes_turns = false;
  int runs = 0;
};

TEST(CallersThreads, FormATeamOfAnySize) {
  for (const testkit::Sizes& sizes : {kShapes[0], testkit::Sizes{1, 2, 1, 9000, 16, 1}}) {
    const Problem problem(Device::open("cpu"), {.name = "", .sizes = sizes, .options = {.causal = true, .threads = 3}});
    for (const Pass pass : {Pass::forward, Pass::backward}) {
      const Plan plan = problem.plan(pass);
      const Workspace workspace(problem.device, plan);
      for (Team team : {Team{1}, Team{2}, Team{3}, Team{7}, Team{3, true}}) {
        problem.clear(pass);
        plan.run(problem.operands, team.lent(workspace.launch()));
        EXPECT_EQ(problem.faults(pass), "") << team.size << " threads";
        EXPECT_EQ(team.runs, 1);
      }
    }
  }
}

TEST(CallersThreads, AreNotGatheredForASmallCall) {
  const Problem problem(Device::open("cpu"), {.name = "", .sizes = {1, 1, 4}, .options = {.threads = 3}});
  const Plan plan = problem.plan(Pass::forward);
  Team team{3};
  plan.run(problem.operands, team.lent(Workspace(problem.device, plan).launch()));
  EXPECT_EQ(problem.faults(Pass::forward), "");
  EXPECT_EQ(team.runs, 0);
}

TEST(CallersThreads, AreEitherATeamOrShares) {
  const Problem problem(Device::open("cpu"), {.name = "", .sizes = {1, 1, 4}});
  Team team{2};
  const Launch launch = team.lent({.thread_count = 2});
  EXPECT_EQ(refusal([&] { Attention(problem.device).run(Pass::forward, problem.operands, launch); }),
            "thread_count is 2, but run_team is given too");
}

TEST(ConcurrentCalls, ShareADeviceAndAPlan) {
  for (const Device& device : Device::all()) {
    const testkit::Sizes sizes{2, 2, 100, 130, 32};
    const Plan forward = Problem(device, {.name = "", .sizes = sizes}).plan(Pass::forward);
    at_once(4, [&](int index) {
      const Problem problem(device, {.name = std::to_string(index), .sizes = sizes});
      const Workspace workspace(device, forward);
      for (int run = 0; run < 10; ++run) {
        forward.run(problem.operands, workspace.launch());
        problem.run(Pass::backward);
      }
      EXPECT_EQ(problem.faults(Pass::forward) + problem.faults(Pass::backward), "");
    });
  }
}

}  // namespace
}  // namespace anyattn::tests

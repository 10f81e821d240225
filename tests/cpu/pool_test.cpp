#include "cpu/pool.hpp"

#include <gtest/gtest.h>
#include <sched.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <thread>
#include <vector>

#include "core/error.hpp"
#include "cpu/scheduler.hpp"

namespace anyattn::cpu {
namespace {

// Each thread waits for all the others, so this returns only if every one of them wakes.
std::vector<int> visits_of_a_meeting(int threads) {
  std::vector<int> visits(threads);
  std::atomic<int> arrived = 0;
  run_on_pool(threads, [&](int thread) {
    ++arrived;
    wait_until([&] { return arrived == threads; });
    ++visits[thread];
  });
  return visits;
}

bool does_each_task_once(int threads, int tasks, int grain = 1) {
  std::vector<int> done(tasks);
  std::atomic<int64_t> tickets = 0;
  run_on_pool(threads, [&](int /*thread*/) {
    Scheduler scheduler(threads, tickets, grain);
    for (int& count : done) {
      if (scheduler.claims(1)) ++count;
    }
  });
  return done == std::vector(tasks, 1);
}

TEST(Pool, WakesEveryThreadOnceWhetherItSpinsOrSleeps) {
  for (const int threads : {1, 2, 9, 9, 3}) {
    EXPECT_EQ(visits_of_a_meeting(threads), std::vector(threads, 1));
    EXPECT_EQ(visits_of_a_meeting(threads), std::vector(threads, 1));
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
}

TEST(Pool, ServesSeveralCallersWithJobsTooShortToWaitFor) {
  std::atomic<int> failures = 0;
  std::vector<std::thread> callers;
  for (const int threads : {2, 3, 5}) {
    callers.emplace_back([&failures, threads] {
      for (int round = 0; round < 500; ++round) failures += does_each_task_once(threads, round % 50) ? 0 : 1;
    });
  }
  for (std::thread& caller : callers) caller.join();
  EXPECT_EQ(failures, 0);
}

TEST(Pool, LetsASecondCallerWorkAloneAndHelpsItOnceFree) {
  std::atomic<int> stage = 0;
  std::thread first([&] {
    run_on_pool(2, [&](int thread) {
      if (thread != 0) return;
      stage = 1;
      wait_until([&] { return stage == 2; });
    });
  });
  wait_until([&] { return stage == 1; });
  EXPECT_TRUE(does_each_task_once(2, 10));
  std::atomic<bool> was_helped = false;
  run_on_pool(2, [&](int thread) {
    if (thread != 0) {
      was_helped = true;
      return;
    }
    stage = 2;
    wait_until([&] {
      checkpoint();
      return was_helped.load();
    });
  });
  first.join();
  EXPECT_TRUE(was_helped);
}

// Stops at the second question, and counts those that come on another thread than the one that made it.
struct Questions {
  core::StopRequest request() {
    return [this] {
      misplaced += std::this_thread::get_id() == caller ? 0 : 1;
      return ++count == 2;
    };
  }

  std::thread::id caller = std::this_thread::get_id();
  std::atomic<int> count = 0;
  std::atomic<int> misplaced = 0;
};

TEST(Pool, StopsEndlessWorkWhetherTheCallerWorksOrWaits) {
  for (const bool caller_works : {true, false}) {
    Questions questions;
    std::atomic<int> arrived = 0;
    const auto endless = [&](int thread) {
      ++arrived;
      wait_until([&] {
        checkpoint();
        return thread == 0 && !caller_works && arrived == 3;
      });
    };
    EXPECT_THROW(run_on_pool(3, endless, questions.request()), core::Error);
    EXPECT_EQ(questions.count, 2);
    EXPECT_EQ(questions.misplaced, 0);
    EXPECT_EQ(visits_of_a_meeting(3), std::vector(3, 1));
  }
}

TEST(Team, StopsEndlessWorkWhetherTheCallerWorksOrWaits) {
  const core::Team team{.run = [](void* /*context*/, void (*work)(void*), void* argument) {
    const std::jthread first(work, argument);
    const std::jthread second(work, argument);
    work(argument);
  }};
  for (const bool caller_works : {true, false}) {
    Questions questions;
    std::atomic<int> arrived = 0;
    const auto endless = [&](int thread) {
      arrived += 1 << thread;
      wait_until([&] {
        checkpoint();
        return thread == 0 && !caller_works && arrived == 0b111;
      });
    };
    EXPECT_THROW(run_on_team(team, 3, endless, questions.request()), core::Error);
    EXPECT_EQ(arrived, 0b111);
    EXPECT_EQ(questions.count, 2);
    EXPECT_EQ(questions.misplaced, 0);
  }
}

#ifdef __linux__
int cpus_of_this_thread() {
  cpu_set_t allowed{};
  sched_getaffinity(0, sizeof allowed, &allowed);
  return CPU_COUNT(&allowed);
}

TEST(Pool, IsNotPinnedByTheThreadThatStartsIt) {
  constexpr int kThreads = 24;  // This is more than any other test has started.
  std::atomic<int> cpus_of_the_last = 0;
  std::thread([&] {
    cpu_set_t one{};
    CPU_SET(sched_getcpu(), &one);
    sched_setaffinity(0, sizeof one, &one);
    run_on_pool(kThreads, [&](int thread) {
      if (thread == kThreads - 1) cpus_of_the_last = cpus_of_this_thread();
      if (thread == 0) wait_until([&] { return cpus_of_the_last > 0; });
    });
  }).join();
  EXPECT_EQ(cpus_of_the_last, cpus_of_this_thread());
}
#endif

TEST(Pool, WorksInAChildForkedDuringAJob) {
#ifdef __SANITIZE_THREAD__
  GTEST_SKIP() << "ThreadSanitizer cannot start threads after a fork";
#endif
  pid_t child = 0;
  run_on_pool(3, [&](int thread) {
    if (thread != 0) return;
    child = fork();
    if (child != 0) return;
    alarm(60);
    _exit(visits_of_a_meeting(3) == std::vector(3, 1) ? 0 : 1);
  });
  int status = -1;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
}

TEST(DynamicSchedule, ClaimsEachTaskOnceAtAnyGrain) {
  for (const int grain : {2, 7, 2000}) EXPECT_TRUE(does_each_task_once(3, 1000, grain)) << grain;
}

TEST(StaticSchedule, ClaimsEachTaskOnceAndBalancesTheCosts) {
  constexpr int kThreads = 7;
  constexpr int kTasks = 100;
  Scheduler dry_run(kThreads);
  for (int task = 1; task <= kTasks; ++task) EXPECT_FALSE(dry_run.claims(task));

  std::vector<int> claimants(kTasks);
  for (int thread = 0; thread < kThreads; ++thread) {
    Scheduler scheduler(kThreads, thread, dry_run.offered_cost());
    double cost = 0;
    for (int task = 1; task <= kTasks; ++task) {
      if (!scheduler.claims(task)) continue;
      ++claimants[task - 1];
      cost += task;
    }
    EXPECT_NEAR(cost, dry_run.offered_cost() / kThreads, kTasks);
  }
  EXPECT_EQ(claimants, std::vector(kTasks, 1));
}

}  // namespace
}  // namespace anyattn::cpu

// Running parts of a job side by side.
#pragma once

#include <dlfcn.h>
#include <pthread.h>

#include <atomic>
#include <vector>

#include "job.h"

namespace manopt {

// The threads of a pool do not survive a fork, and it would wait for them for ever.
inline std::atomic<bool> forked{false};
inline const int watching_forks = pthread_atfork(nullptr, nullptr, [] { forked = true; });

// torch's own OpenMP runtime, if it has shown this entry point: a second pool would compete with
// its threads, which spin for a while after each operation.
using Parallel = void (*)(void (*)(void*), void*, unsigned, unsigned);
inline Parallel torch_pool() {
  static const auto found = reinterpret_cast<Parallel>(dlsym(RTLD_DEFAULT, "GOMP_parallel"));
  return forked ? nullptr : found;
}

// Calls `part(begin, end)` on ranges that make up [0, total), from up to `threads` threads.
template <class Part>
void in_parallel(Index total, Index threads, const Part& part) {
  if (threads < 2 || total < 2) return part(0, total);
  struct Shared {
    const Part& part;
    Index total;
    Index parts;
    std::atomic<Index> next;
  } shared{part, total, threads, {0}};
  static constexpr auto kWorker = [](void* given) {
    auto& own = *static_cast<Shared*>(given);
    for (Index i = own.next++; i < own.parts; i = own.next++) {
      own.part(own.total * i / own.parts, own.total * (i + 1) / own.parts);
    }
  };
  if (const Parallel pool = torch_pool()) {
    return pool(kWorker, &shared, static_cast<unsigned>(threads), 0);
  }
  std::vector<pthread_t> started;
  for (Index i = 1; i < threads; ++i) {
    pthread_t thread{};
    const auto run = [](void* given) -> void* { return kWorker(given), nullptr; };
    if (pthread_create(&thread, nullptr, run, &shared) == 0) started.push_back(thread);
  }
  kWorker(&shared);
  for (const pthread_t thread : started) pthread_join(thread, nullptr);
}

}  // namespace manopt

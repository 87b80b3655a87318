// The step of `steppers/_step.py` on groups of points that stay in the cache, and the entry points.
// This file is built once for each instruction set.

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <memory>
#include <type_traits>

#include "geometry.h"
#include "job.h"
#include "pairs.h"
#include "rules.h"
#include "spaces.h"
#include "threads.h"
#include "triangles.h"

namespace manopt {
namespace {

// A job with fewer entries than this is done before a second thread has woken.
constexpr Index kLeastShared = 16384;

Index threads_for(const Job& job) {
  const Index entries = job.members * job.points * job.rows * job.columns;
  return entries < kLeastShared ? 1 : job.threads;
}

// Memory that this thread keeps from job to job; null if there is none to be had.
void* scratch(std::size_t bytes) {
  thread_local std::unique_ptr<void, decltype(&std::free)> memory(nullptr, std::free);
  thread_local std::size_t held = 0;
  if (bytes > held) {
    void* fresh = nullptr;
    held = posix_memalign(&fresh, 64, bytes) == 0 ? bytes : 0;
    memory.reset(held ? fresh : nullptr);
  }
  return memory.get();
}

// Kept out of line, since it is the rare case and would double the time to build.
template <class Space, class V>
[[gnu::noinline]] void direction_per_element(const Space& space, const Work<V>& work,
                                             const Job& job, const Schedule& schedule) {
  Rules<Space, PerElement<Space>>{space, PerElement<Space>(space), work, job, schedule}.direction();
  space.map(work.d, [d = work.d, most = Space::splat(job.longest)](auto at) {
    return at(d) > most ? most : at(d) < -most ? -most : at(d);
  });
}

// From work.x and the Euclidean gradient to work.y and new slots. Answers zero for the good points.
template <template <class> class Geometry, class Space, class V>
V step(const Space& space, Work<V>& work, const Job& job, const Schedule& schedule) {
  using T = typename Space::T;
  const auto scaled = [&](V* out, const V* a, double factor) {
    if (out == a && factor == 1) return;
    space.map(out, [a, by = static_cast<T>(factor)](auto at) { return by * at(a); });
  };
  const auto add = [&](V* out, const V* a, double factor) {
    space.map(out, [=, by = static_cast<T>(factor)](auto at) { return at(out) + by * at(a); });
  };
  scaled(work.x, work.x, 1 / job.scale);
  scaled(work.g, work.g, job.gradient_factor);
  if (job.coupled_decay != 0) add(work.g, work.x, job.coupled_decay);
  if (job.decoupled_decay != 0) scaled(work.y, work.x, 1);
  Geometry<Space> geometry(space, work, job);
  if (job.rule == Rule::retract) {
    std::swap(work.d, work.g);
    return geometry.retract();
  }
  geometry.gradient(work.g);
  if (job.rule == Rule::to_tangent) {
    std::swap(work.y, work.g);
    return V{};
  }
  if (job.per_element) {
    direction_per_element(space, work, job, schedule);
    geometry.to_tangent(work.d);
  } else {
    Rules<Space, PerPoint<Space>>{space, PerPoint<Space>(space), work, job, schedule}.direction();
  }
  if (job.decoupled_decay != 0) {
    geometry.gradient(work.y);
    add(work.d, work.y, job.decoupled_decay);
  }
  scaled(work.d, work.d, -job.lr);
  V verdict = geometry.retract();
  // Zero times a number is zero only if that is finite.
  const auto nothing = [&](const V* a) { return space.sum([a](auto at) { return 0 * at(a); }); };
  for (Index i = 0; i < job.vectors; ++i) {
    geometry.transport(work.vectors[i]);
    verdict += nothing(work.vectors[i]);
  }
  for (Index i = 0; i < job.moments; ++i) {
    verdict += job.per_element ? nothing(work.moments[i]) : 0 * *work.moments[i];
  }
  scaled(work.y, work.y, job.scale);
  return verdict;
}

// Steps `space.count` points of a member, from the point `first` on. Writes only the good ones,
// and answers with a bit for each of the others.
template <template <class> class Geometry, class Space, class V>
[[gnu::flatten]] unsigned step_group(const Space& space, V* memory, const Job& job,
                                     const Schedule& schedule, Index member, Index first) {
  using T = typename Space::T;
  Work<V> work(memory, space.footprint());
  const Index whole = 1 + job.vectors + (job.per_element ? job.moments : 0);
  const Index all = 1 + job.vectors + job.moments;
  const auto slot = [&](Index i) {
    return i <= job.vectors ? work.vectors[i - 1] : work.moments[i - 1 - job.vectors];
  };
  const auto place = [&](void* const* table, Index i) {
    const Index stride = i < whole ? job.point_stride : 1;
    return static_cast<T*>(table[i * job.members + member]) + first * stride;
  };
  const auto load = [&](V* a, const T* from) {
    space.load(a, from, job);
    // The next group's, which can arrive while this one is worked on.
    const Index ahead = std::min<Index>(job.points - first - space.count, space.count);
    const T* next = from + space.count * (ahead ? job.point_stride : 0);
    const Index entries =
        job.point_stride > 1 ? std::min<Index>(ahead * job.point_stride, 2048) : 0;
    for (Index i = 0; i < entries; i += 64 / sizeof(T)) __builtin_prefetch(next + i);
  };
  load(work.g, place(job.gradients, 0));
  for (Index i = 0; i < whole; ++i) load(i ? slot(i) : work.x, place(job.source, i));
  const bool full = space.count == Space::kWidth;
  for (Index i = whole; i < all; ++i) {
    const T* from = place(job.source, i);
    *slot(i) = full ? Space::read(from) : V{};
    if (!full) std::copy_n(from, space.count, reinterpret_cast<T*>(slot(i)));
  }
  // Not const: under its sanitizer, GCC 12 takes the wrong lane of a const vector.
  V verdict = step<Geometry>(space, work, job, schedule);
  unsigned good = 0;
  for (int k = 0; k < Space::kWidth; ++k) good |= (verdict[k] == 0 ? 1U : 0U) << k;
  const unsigned present = (1U << space.count) - 1;
  good &= present;
  for (Index i = 0; i < whole; ++i)
    space.store(place(job.target, i), i ? slot(i) : work.y, job, good);
  for (Index i = whole; i < all; ++i) {
    T* to = place(job.target, i);
    if (full && good == present) {
      Space::write(to, *slot(i));
      continue;
    }
    for (int k = 0; k < space.count; ++k) {
      if (good >> k & 1) to[k] = (*slot(i))[k];
    }
  }
  return present & ~good;
}

template <template <class> class Geometry, class Space>
Index step_all(const Space& prototype, const Job& job) {
  using V = typename Space::V;
  const Index capacity = prototype.capacity();
  const Index groups = (job.points + capacity - 1) / capacity;
  std::atomic<Index> left{0};
  constexpr bool kTall = std::is_same_v<Space, Tall<typename Space::T>>;
  in_parallel(job.members * groups, kTall ? 1 : threads_for(job), [&](Index begin, Index end) {
    Space space = prototype;
    const Index used = Work<V>::kTensors * space.footprint();
    auto* memory = static_cast<V*>(scratch(sizeof(V) * (used + space.footprint())));
    if constexpr (kTall) space.partial = memory ? memory + used : nullptr;
    for (Index member = begin / groups; member * groups < end; ++member) {
      const Schedule schedule(job, 1 + (job.counts ? *job.counts[member] : job.count));
      const Index stop = std::min(end - member * groups, groups);
      for (Index group = std::max<Index>(begin - member * groups, 0); group < stop; ++group) {
        const Index first = group * capacity;
        space.count = static_cast<int>(std::min(capacity, job.points - first));
        const unsigned bad =
            memory ? step_group<Geometry>(space, memory, job, schedule, member, first) : ~0U;
        for (int k = 0; bad && k < space.count; ++k) {
          if ((bad >> k & 1) == 0) continue;
          ++left;
          if (job.left) job.left[member * job.points + first + k] = 1;
        }
      }
    }
  });
  return left;
}

template <class T>
Index step_as(const Job& job) {
  const Rows<T> rows(job.rows, job.columns);
  const Index entries = job.rows * job.columns;
  if (job.shape == Shape::stiefel || job.shape == Shape::grassmann) {
    if (job.rows >= 512 && entries >= kLeastShared) {
      return step_all<Frames>(Tall<T>(job.rows, job.columns, job.threads), job);
    }
    switch (job.rows <= 8 ? job.columns : 0) {
      case 1: return step_all<Frames>(Lanes<T, 1>(job.rows), job);
      case 2: return step_all<Frames>(Lanes<T, 2>(job.rows), job);
      case 3: return step_all<Frames>(Lanes<T, 3>(job.rows), job);
      case 4: return step_all<Frames>(Lanes<T, 4>(job.rows), job);
      default: return step_all<Frames>(rows, job);
    }
  }
  const Lanes<T, 1> lanes(entries);
  const bool small = entries <= 80;
  if (job.shape == Shape::sphere) {
    return small ? step_all<Sphere>(lanes, job) : step_all<Sphere>(rows, job);
  }
  return small ? step_all<Hyperbolic>(lanes, job) : step_all<Hyperbolic>(rows, job);
}

template <class T>
bool all_finite(const T* a, Index size) {
  using V = typename Simd<T>::V;
  constexpr Index kBlock = 4 * Simd<T>::kWidth;
  V sums[4] = {};
  Index i = 0;
  for (; i + kBlock <= size; i += kBlock) {
    for (Index j = 0; j < 4; ++j) sums[j] += 0 * Simd<T>::read(a + i + j * Simd<T>::kWidth);
  }
  T total = Simd<T>::total(sums[0] + sums[1] + sums[2] + sums[3]);
  for (; i < size; ++i) total += 0 * a[i];
  return total == 0;
}

template <class T>
bool gradients_are_finite(const Job& job) {
  const Index size = job.points * job.rows * job.columns;
  std::atomic<bool> finite{true};
  in_parallel(job.members * size, threads_for(job), [&](Index begin, Index end) {
    for (Index member = begin / size; member * size < end; ++member) {
      const Index first = std::max<Index>(begin - member * size, 0);
      const Index stop = std::min(end - member * size, size);
      if (!all_finite(static_cast<const T*>(job.gradients[member]) + first, stop - first)) {
        finite = false;
      }
    }
  });
  return finite;
}

void work_on_pairs(const PairsJob& job) {
  const bool small = job.problems * job.pairs * job.width < kLeastShared;
  in_parallel(job.problems, small ? 1 : job.threads, [&](Index begin, Index end) {
    for (Index i = begin; i < end; ++i) {
      const Memory memory(job, i);
      const auto row = [&](int operand, Index size) {
        return static_cast<double*>(job.operands[operand]) + i * size;
      };
      if (job.task == Task::reduce) {
        memory.reduce(row(0, job.width), row(1, job.pairs));
      } else if (job.task == Task::expand) {
        memory.expand(row(0, job.width), row(1, job.pairs));
      } else if (static_cast<const std::uint8_t*>(job.operands[2])[i]) {
        memory.learn(row(0, job.width), row(1, job.width), row(3, job.width),
                     static_cast<Index*>(job.operands[4])[i]);
      }
    }
  });
}

void work_on_triangles(const TrianglesJob& job) {
  const bool small = job.problems * job.columns * (job.columns + job.rows) < kLeastShared;
  in_parallel(job.problems, small ? 1 : job.threads, [&](Index begin, Index end) {
    Triangles triangles(job);
    for (Index i = begin; i < end; ++i) {
      if (job.stage == Stage::factorise) {
        triangles.factorise(i);
      } else if (job.stage == Stage::damp) {
        triangles.damp(i);
      } else {
        triangles.solve(i, job.stage == Stage::solve_twice);
      }
    }
  });
}

}  // namespace
}  // namespace manopt

using manopt::Index;
using manopt::Job;

#pragma GCC visibility push(default)
extern "C" {

// Steps every point that it can, of which there must be some. Answers how many it has left alone.
Index manopt_step(const Job* job) {
  const Index left = job->is_double ? manopt::step_as<double>(*job) : manopt::step_as<float>(*job);
  for (Index member = 0; job->counts && member < job->members; ++member) {
    const auto* flags = job->left + member * job->points;
    if (!left || std::count(flags, flags + job->points, 1) == 0) *job->counts[member] += 1;
  }
  return left;
}

Index manopt_gradients_are_finite(const Job* job) {
  return job->is_double ? manopt::gradients_are_finite<double>(*job)
                        : manopt::gradients_are_finite<float>(*job);
}

void manopt_pairs(const manopt::PairsJob* job) { manopt::work_on_pairs(*job); }

void manopt_triangles(const manopt::TrianglesJob* job) { manopt::work_on_triangles(*job); }

Index manopt_job_size() {
  return sizeof(Job) + sizeof(manopt::PairsJob) + sizeof(manopt::TrianglesJob);
}

Index manopt_shares_threads() { return manopt::torch_pool() != nullptr; }

// 0 for the baseline alone, 1 with AVX2 and FMA, and 2 with AVX-512 too.
Index manopt_processor_level() {
#if defined(__x86_64__)
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 0;
  const bool wide = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
                    __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw");
  return wide ? 2 : 1;
#else
  return 0;
#endif
}
}
#pragma GCC visibility pop

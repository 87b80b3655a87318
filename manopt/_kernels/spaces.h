// Three ways to hold a group of points in the cache, behind one small algebra.
//
// In all, a `V*` is one tensor of the group, and a `V` is a number for each point, a lane each.
// A formula is a function of `at`, which gives either kind at the entries being worked on. No lane
// affects another, so a point's result does not depend on its group.
#pragma once

#include "job.h"
#include "lanes.h"
#include "rows.h"
#include "tall.h"

namespace manopt {

// The tensors of one step.
template <class V>
struct Work {
  V* x;
  V* g;
  V* d;
  V* y;
  V* vectors[2];
  V* moments[2];
  V* spare[3];
  static constexpr int kTensors = 11;

  Work(V* memory, Index size)
      : x(memory),
        g(x + size),
        d(g + size),
        y(d + size),
        vectors{y + size, y + 2 * size},
        moments{y + 3 * size, y + 4 * size},
        spare{y + 5 * size, y + 6 * size, y + 7 * size} {}
};

}  // namespace manopt

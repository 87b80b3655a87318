// What Python asks for. `_library.py` mirrors these declarations.
#pragma once

#include <cstdint>

namespace manopt {

using Index = std::int64_t;

enum class Shape : Index { sphere, stiefel, grassmann, ball, hyperboloid };
// The last two are single operations, which take their vector in place of the gradient.
enum class Rule : Index { descent, momentum, rmsprop, adam, to_tangent, retract };

struct Job {
  Shape shape;
  Rule rule;
  Index is_double;
  Index per_element;
  Index skew;     // Vectors are held as the Ω of xΩ.
  Index variant;  // Nesterov's momentum, centred RMSProp, or AMSGrad.
  Index vectors;  // The number of tangent slots, and of moments.
  Index moments;
  double first;  // The decay of the first moment, or the momentum.
  double second;
  double dampening;
  double eps;
  double longest;

  // A point is a matrix, or one row. Every member holds `points` of them, at these strides.
  Index rows;
  Index columns;
  Index row_stride;
  Index column_stride;
  Index point_stride;
  Index points;
  Index members;

  // A table lists each member's points, then each one's first slot, and so on: vectors first.
  void* const* source;
  void* const* target;
  void* const* gradients;
  float* const* counts;  // If null, `count` serves. One goes up if all its points have stepped.
  std::uint8_t* left;    // If not null, gets a 1 for each point that is left to the plain path.

  double count;  // The steps taken so far.
  double lr;
  double gradient_factor;
  double coupled_decay;
  double decoupled_decay;
  double scale;  // The tensor holds this multiple of the points.
  double curvature;
  double least_gap;
  Index threads;
};

constexpr Index kMostPairs = 64;
enum class Task : Index { reduce, expand, learn };

struct PairsJob {
  Index problems;
  Index pairs;
  Index width;
  double* steps;
  double* changes;
  double* inverse;
  Task task;
  Index threads;
  void* operands[5];  // In the order of `_pairs.py`.
};

constexpr Index kMostColumns = 33;

enum class Stage : Index { factorise, damp, solve, solve_twice };

struct TrianglesJob {
  Index problems;
  Index columns;
  Index rows;
  Stage stage;
  Index threads;
  double* result;
  const double* operands[kMostColumns];
};

}  // namespace manopt

// One tall matrix, whose blocks of rows are shared among threads. See `spaces.h`.
#pragma once

#include <algorithm>

#include "job.h"
#include "rows.h"
#include "threads.h"

namespace manopt {

// The blocks are fixed, and their sums added in a fixed order, so that the threads change no bit.
template <class Real>
struct Tall : Rows<Real> {
  using Block = Rows<Real>;
  using T = Real;
  using V = typename Block::V;
  using At = typename Block::At;
  using Block::columns, Block::kTerms, Block::rows, Block::span;

  Index threads;
  V* partial = nullptr;  // Room for a square matrix from each block; as large as a point will do.

  Tall(Index rows, Index columns, Index threads) : Block(rows, columns), threads(threads) {}

  template <class Formula>
  void map(V* out, Formula formula) const {
    each_block([&](const Block& block, Index /*number*/, Index at) {
      for (Index i = at, end = at + block.size; i < end; ++i) out[i] = formula(At{i, 0});
    });
  }

  template <class Formula>
  V sum(Formula formula) const {
    each_block([&](const Block& block, Index number, Index at) {
      partial[number] = block.sum([&](At own) { return formula(At{at + own.i, 0}); });
    });
    add_up(1);
    return *partial;
  }

  void gram(V* out, const V* a, const V* b, T shift) const {
    const Index each = columns * span;
    each_block([&](const Block& block, Index number, Index at) {
      block.gram(partial + number * each, a + at, b + at, 0);
    });
    add_up(each);
    std::copy_n(partial, each, out);
    this->shift_diagonal(out, shift);
  }

  void add_product(V* out, const V* base, V factor, const V* a, const V* s) const {
    each_block([&](const Block& block, Index /*number*/, Index at) {
      block.add_product(out + at, base + at, factor, a + at, s);
    });
  }

  void load(V* a, const T* from, const Job& job) const {
    each_block([&](const Block& block, Index number, Index at) {
      block.load(a + at, from + number * kTerms * job.row_stride, job);
    });
  }

  void store(T* to, const V* a, const Job& job, unsigned chosen) const {
    each_block([&](const Block& block, Index number, Index at) {
      block.store(to + number * kTerms * job.row_stride, a + at, job, chosen);
    });
  }

 private:
  Index blocks() const { return (rows + kTerms - 1) / kTerms; }

  // Sums the blocks' parts, of `each` vectors, into the first: in pairs, so that rounding stays
  // small.
  void add_up(Index each) const {
    for (Index gap = 1; gap < blocks(); gap *= 2) {
      for (Index number = 0; number + gap < blocks(); number += 2 * gap) {
        V* into = partial + number * each;
        for (Index i = 0; i < each; ++i) into[i] += into[gap * each + i];
      }
    }
  }

  // `action` gets a block, its number, and where it begins in a tensor.
  template <class Action>
  [[gnu::noinline]] void each_block(const Action& action) const {
    in_parallel(blocks(), threads, [&](Index begin, Index end) {
      for (Index number = begin; number < end; ++number) {
        const Index first = number * kTerms;
        action(Block(std::min(kTerms, rows - first), columns), number, first * span);
      }
    });
  }
};

}  // namespace manopt

// A call of `attention_backward`, and what its first kernel leaves in the workspace for the other two.
//
// As in FlashAttention, the weights are recomputed from the lse, a tile at a time:
//
//   P = exp(S - lse)      dP = dO V^T          delta = rowsum(dO * O) - d_lse      dS = P * (dP - delta)
//   dV = P^T dO           dQ = scale dS K      dK = scale dS^T Q
//
// There are two passes. In one, a job owns a tile of keys and values, and streams the queries and dO past it. In the
// other it is the reverse. So S and dP are computed twice, but nothing is added atomically, and the bits repeat.
#pragma once

#include "attention/sequence.cuh"

namespace opreg::backward {

constexpr int kOwnedRows = 128;

enum Side : int { kOfKeys, kOfQueries };  // what a pass owns

// The rows of one side of a sequence.
struct Span {
  int start, count;
};

template <Side kSide>
__device__ Span span_of(const Sequence& s) {
  return kSide == kOfKeys ? Span{s.k_start, s.keys} : Span{s.q_start, s.queries};
}

// The rows of the other side that a row meets.
template <Side kSide>
__device__ KeyRange partners_of(Mask mask, const Sequence& s, int row) {
  return kSide == kOfKeys ? mask.queries_of(s, row) : mask.keys_of(s, row);
}

struct Tile {
  Sequence sequence;
  int first;  // of its kOwnedRows
};

struct Counts {
  int tiles, tickets;
};

template <class T>
struct Call : Params<T> {
  using Element = typename T::Element;

  Heads<Element> grad_out;
  const float* grad_lse;
  float natural_scale;
  int tokens;  // of all sequences
  Divisor by_tokens, by_queries;
  float* sink_terms;  // [heads, tokens + 1]. Their sums are the sinks' gradients

  Counts* counts;  // this and the next for each side
  Tile* tiles[2];
  int most_tiles[2];
  float2* terms;  // [heads, tokens]: the lse in base 2, and delta

  explicit Call(const Arguments& arguments)
      : Params<T>(arguments),
        grad_out(Heads<Element>::of_tokens(arguments.grad_out, arguments.grad_out.rank() - 2, 0)),
        grad_lse(arguments.grad_lse.data<float>()),
        natural_scale(arguments.scale.value_or(1 / std::sqrt(T::kHeadSize))),
        tokens(this->query.outers * this->query.inners),
        by_tokens(tokens),
        by_queries(this->queries),
        sink_terms(arguments.sink_terms.data<float>()),
        counts(reinterpret_cast<Counts*>(this->workspace)),
        most_tiles{count_tiles(this->keys), count_tiles(this->queries)},
        terms(reinterpret_cast<float2*>(counts + 2)) {
    tiles[kOfKeys] = reinterpret_cast<Tile*>(terms + int64_t{tokens} * this->query.count);
    tiles[kOfQueries] = tiles[kOfKeys] + most_tiles[kOfKeys];
    const char* end = reinterpret_cast<char*>(tiles[kOfQueries] + most_tiles[kOfQueries]);
    if (end > this->workspace + arguments.workspace.size(0)) throw std::logic_error("the workspace is too small");
  }

  // Of a sequence's first query.
  __device__ const float2* terms_of(const Sequence& s, int head) const {
    return terms + int64_t{head} * tokens + (outer_of(*this, s) * this->queries + s.q_start);
  }

 private:
  // In a packed batch, each sequence may end amid a tile.
  int count_tiles(int rows) const {
    const int whole = ceil_div(rows, kOwnedRows);
    return this->q_bounds.data ? whole + this->sequences : whole * this->sequences;
  }
};

}  // namespace opreg::backward

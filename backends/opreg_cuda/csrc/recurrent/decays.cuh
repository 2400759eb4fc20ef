// The two ways to decay a chunk's products. Every factor is at most 1, so no decay is too strong.
#pragma once

#include "recurrent/gates.cuh"
#include "recurrent/solver.cuh"

namespace opreg {

// A chunk's keys and queries, of one key head.
template <class T>
struct ChunkRows {
  SwizzledTile<kChunk, T::kKeySize> keys, queries;
  float of_keys[kChunk], of_queries[kChunk];  // what normalises them
};

// With one gate for a head, the decay is a factor of a product. So value heads share their key head's products.
template <class T>
struct ByHead {
  using Element = typename T::Element;
  static constexpr int kHeads = 4;  // of a block, with a warp for the gates of each

  Links links[kHeads];
  float betas[kHeads][kChunk];
  float sums[kHeads][kChunk];  // of log2 of the decays, up to each token

  __device__ void load_gates(const Rule<T>& p, const Chunk& chunk, int first_head, int heads) {
    constexpr float kStrongest = -128;  // as good as any stronger decay, which would drown the weak ones in the sums
    const int own = threadIdx.x / 32, head = first_head + own, first = threadIdx.x % 32 * 2;
    if (own >= heads) return;
    const float a_log = p.a_log.number(0, head), dt_bias = p.dt_bias.number(0, head);
    float given_decays[2], given_betas[2], decays[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int token = chunk.begin + min(first + i, chunk.tokens() - 1);
      given_decays[i] = p.given_decay.number(token, head);
      given_betas[i] = p.given_beta.number(token, head);
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float beta = beta_of(p, given_betas[i]), decay = log2_decay_of<T>(given_decays[i], a_log, dt_bias);
      betas[own][first + i] = first + i < chunk.tokens() ? beta : 0;
      decays[i] = first + i >= chunk.tokens() ? 0 : decay < kStrongest ? kStrongest : decay;
    }
    const float sum = sum_up_to_lane(decays[0] + decays[1]);
    sums[own][first] = sum - decays[1];
    sums[own][first + 1] = sum;
  }

  __device__ void prepare(const Rule<T>&, const Chunk&, int, int heads, ChunkRows<T>& rows, Record<T>* records) {
    const int band = own_band();
    __syncthreads();  // for the other bands' norms
    prepare_block<true>(band, band, heads, rows, records);
    for (int number = band; number < kTriangleBlocks - kBands; number += kBands) {  // of the blocks below the diagonal
      const int row = 1 + (number > 0) + (number > 2);
      prepare_block<false>(row, number - place_in_triangle(row - 1, 0), heads, rows, records);
    }
    __syncthreads();
#pragma unroll 1
    for (int head = 0; head < heads; ++head) {
      store_solver(betas[head], links[head], records[head]);
      store_factors(sums[head], rows, records[head].factors);
    }
  }

  template <bool kIsDiagonal>
  __device__ void prepare_block(int row, int column, int heads, ChunkRows<T>& rows, Record<T>* records) {
    const auto later = [&](int i) { return row * kBlock + row_of(i); };
    const auto earlier = [&](int i) { return column * kBlock + column_of(i); };
    Grams plain;
#pragma unroll
    for (int step = 0; step < T::kKeySize / kBlock; ++step) {
      const auto keys = load_block<Element>(rows.keys, row, step);
      const auto others = kIsDiagonal ? keys : load_block<Element>(rows.keys, column, step);
      add_product(plain.of_keys, keys, others);
      add_product(plain.of_queries, load_block<Element>(rows.queries, row, step), others);
    }
#pragma unroll
    for (int i = 0; i < kOwnedOfBlock; ++i) {
      plain.of_keys[i] *= rows.of_keys[later(i)] * rows.of_keys[earlier(i)];
      plain.of_queries[i] *= rows.of_queries[later(i)] * rows.of_keys[earlier(i)];
    }
#pragma unroll 1
    for (int head = 0; head < heads; ++head) {
      Grams grams = plain;
#pragma unroll
      for (int i = 0; i < kOwnedOfBlock; ++i) {
        const float decay = exp2_fast(sums[head][later(i)] - sums[head][earlier(i)]);
        grams.of_keys[i] *= decay;
        grams.of_queries[i] *= decay;
      }
      store_grams<kIsDiagonal>(grams, row, column, betas[head], links[head], records[head]);
    }
  }

  __device__ static void store_factors(const float* sums, const ChunkRows<T>& rows, Factors<T>& factors) {
    const int token = own_band() * 32 + threadIdx.x % 32;  // the first two bands have the least to do
    if (token >= kChunk) return;
    const int lane = token / 2 % 4, place = token / 8 * 2 + token % 2;
    const float from_start = exp2_fast(sums[token]);
    factors.of_queries[lane][place] = from_start * rows.of_queries[token];
    factors.of_keys[lane][place] = -from_start * rows.of_keys[token];
    factors.of_keys_to_end[lane][place] = exp2_fast(sums[kChunk - 1] - sums[token]) * rows.of_keys[token];
    if (token == kChunk - 1) factors.decay = from_start;
  }
};

// With a gate for each channel, the rows are decayed before they are multiplied. Two tokens lie in the two halves of
// some smallest aligned run. The earlier one is decayed to its middle, and the later one from there.
template <class T>
struct ByChannel {
  using Element = typename T::Element;
  static constexpr int kHeads = 1;
  static constexpr int kLevels = 4;  // of the runs within a band

  SwizzledTile<kChunk, T::kKeySize> keys_to_end;  // of their band
  Links links;
  float band_decays[kBands][T::kKeySize], after_band[kBands][T::kKeySize];  // the second, up to the chunk's end
  float betas[kChunk];

  __device__ void load_gates(const Rule<T>& p, const Chunk& chunk, int head, int) {
    const int token = threadIdx.x % kChunk;
    if (threadIdx.x < kChunk)
      betas[token] = token < chunk.tokens() ? beta_of(p, p.given_beta.number(chunk.begin + token, head)) : 0;
  }

  __device__ void prepare(const Rule<T>& p, const Chunk& chunk, int head, int, ChunkRows<T>& rows, Record<T>* record) {
    Grams grams[kBands];
    __syncwarp();  // for the band's norms
    within_band(p, head, chunk, rows, grams[0]);
    __syncthreads();
    if (threadIdx.x < T::kKeySize) {
      float decay = 1;
#pragma unroll
      for (int band = kBands - 1; band >= 0; --band) {
        after_band[band][threadIdx.x] = decay;
        decay *= band_decays[band][threadIdx.x];
      }
      record->factors.decays[threadIdx.x] = decay;
    }
    between_bands(rows, grams);
    const int band = own_band();
    store_grams<true>(grams[0], band, band, betas, links, *record);
#pragma unroll
    for (int left = 1; left < kBands; ++left) {
      if (left <= band) store_grams<false>(grams[left], band, band - left, betas, links, *record);
    }
    __syncthreads();
    store_rows(rows, *record);
    store_solver(betas, links, *record);
  }

  // Of a lane's element i.
  __device__ static int token_of(int i) { return own_band() * kBlock + row_of(i); }

  // A lane's gates for a block of channels, as they were loaded.
  struct Given {
    typename T::Decay decays[kOwnedOfBlock];
    typename T::Bias biases[kOwnedOfBlock] = {};

    __device__ Given(const Rule<T>& p, int head, const Chunk& chunk, int step) {
#pragma unroll
      for (int i = 0; i < kOwnedOfBlock; ++i) {
        const int channel = T::kGatesChannels ? step * kBlock + column_of(i) : 0;
        decays[i] = *p.given_decay.at(chunk.begin + min(token_of(i), chunk.tokens() - 1), head, channel);
        if constexpr (T::kHasBias) biases[i] = *p.dt_bias.at(0, head, channel);
      }
    }
  };

  // Also leaves the band's rows in `rows`, normalised and decayed from its start.
  __device__ void within_band(const Rule<T>& p, int head, const Chunk& chunk, ChunkRows<T>& rows, Grams& grams) {
    const int band = own_band();
    const float a_log = p.a_log.number(0, head);
    Given given(p, head, chunk, 0);
    Grams levels[kLevels];
#pragma unroll 1
    for (int step = 0; step < T::kKeySize / kBlock; ++step) {
      float decays[kOwnedOfBlock];  // of a token's whole run, which doubles at each level
#pragma unroll
      for (int i = 0; i < kOwnedOfBlock; ++i) {
        const float decay = log2_decay_of<T>(given.decays[i], a_log, given.biases[i]);
        decays[i] = exp2_fast(token_of(i) < chunk.tokens() ? decay : 0);
      }
      if (T::kGatesChannels) given = Given(p, head, chunk, min(step + 1, T::kKeySize / kBlock - 1));
      const auto given_keys = load_block<Element>(rows.keys, band, step);
      const auto given_queries = load_block<Element>(rows.queries, band, step);
      float to_end[kOwnedOfBlock], keys[kOwnedOfBlock], queries[kOwnedOfBlock];
#pragma unroll
      for (int i = 0; i < kOwnedOfBlock; ++i) {
        to_end[i] = given_keys[i] * rows.of_keys[token_of(i)];
        queries[i] = given_queries[i] * rows.of_queries[token_of(i)];
      }
      add_product(grams.of_queries, Block<Element>::rounded(queries), Block<Element>::rounded(to_end));
#pragma unroll
      for (int i = 0; i < kOwnedOfBlock; ++i) {
        keys[i] = to_end[i] * decays[i];
        queries[i] *= decays[i];
      }
#pragma unroll
      for (int level = 0; level < kLevels; ++level) {
        const auto is_later = [&](int i) { return row_of(i) >> level & 1; };
        const auto at_middle = block_of<Element>([&](int i) { return is_later(i) ? keys[i] : to_end[i]; });
        add_product(levels[level].of_keys, at_middle, at_middle);
        add_product(levels[level].of_queries, Block<Element>::rounded(queries), at_middle);
        float others[kOwnedOfBlock];  // of the other half
#pragma unroll
        for (int i = 0; i < kOwnedOfBlock; ++i) {
          others[i] = level < 3 ? __shfl_xor_sync(kAllLanes, decays[i], 4 << level) : decays[i ^ 2];
        }
#pragma unroll
        for (int i = 0; i < kOwnedOfBlock; ++i) {
          decays[i] *= others[i];
          if (is_later(i)) {
            keys[i] *= others[i];
            queries[i] *= others[i];
          } else {
            to_end[i] *= others[i];
          }
        }
      }
      __syncwarp();
      store_block(rows.keys, band, step, Block<Element>::rounded(keys));
      store_block(rows.queries, band, step, Block<Element>::rounded(queries));
      store_block(keys_to_end, band, step, Block<Element>::rounded(to_end));
#pragma unroll
      for (int i = 0; i < kOwnedOfBlock; ++i) {
        if (row_of(i) == 0) band_decays[band][step * kBlock + column_of(i)] = decays[i];
      }
    }
#pragma unroll
    for (int i = 0; i < kLevels * kOwnedOfBlock; ++i) {
      const int level = i / kOwnedOfBlock, own = i % kOwnedOfBlock;
      if (!is_at_level(own, level)) continue;
      grams.of_keys[own] = levels[level].of_keys[own];
      grams.of_queries[own] = levels[level].of_queries[own];
    }
  }

  // Also leaves K' and Q' in `rows`.
  __device__ void between_bands(ChunkRows<T>& rows, Grams (&grams)[kBands]) {
    const int band = own_band();
#pragma unroll 1
    for (int step = 0; step < T::kKeySize / kBlock; ++step) {
      const auto decay_of = [&](int other, int i) { return band_decays[other][step * kBlock + column_of(i)]; };
      const auto keys = load_block<Element>(rows.keys, band, step),
                 queries = load_block<Element>(rows.queries, band, step);
      float decays[kOwnedOfBlock] = {1, 1, 1, 1, 1, 1, 1, 1};
      const auto decayed = [&](const Block<Element>& block) {
        return block_of<Element>([&](int i) { return block[i] * decays[i]; });
      };
#pragma unroll
      for (int left = 1; left < kBands; ++left) {
        if (left > band) break;
        const auto others = load_block<Element>(keys_to_end, band - left, step);
        add_product(grams[left].of_keys, left > 1 ? decayed(keys) : keys, others);
        add_product(grams[left].of_queries, left > 1 ? decayed(queries) : queries, others);
#pragma unroll
        for (int i = 0; i < kOwnedOfBlock; ++i) decays[i] *= decay_of(band - left, i);
      }
      __syncwarp();
      store_block(rows.keys, band, step, decayed(keys));
      store_block(rows.queries, band, step, decayed(queries));
    }
  }

  __device__ void store_rows(ChunkRows<T>& rows, Record<T>& record) {
    const auto store = [](const uint4& vector, int, int, Element* to) { __stwb(reinterpret_cast<uint4*>(to), vector); };
    for_own_vectors(rows.keys, record.rows[kKeys][0], T::kKeySize, store);
    for_own_vectors(rows.queries, record.rows[kQueries][0], T::kKeySize, store);
    for_own_vectors(keys_to_end, record.rows[kKeysToEnd][0], T::kKeySize,
                    [&](const uint4& vector, int row, int column, Element* to) {
                      const auto& given = reinterpret_cast<const Block<Element>&>(vector);
                      const float* decays = after_band[row / kBlock] + column;
                      block_of<Element>([&](int i) { return given[i] * decays[i]; }).store(to);
                    });
  }
};

}  // namespace opreg

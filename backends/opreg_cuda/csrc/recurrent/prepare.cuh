// The first kernel of a chunked prefill; chunks.cuh has the formulas. A block makes the records of one chunk, for value
// heads of one key head. A few more blocks list the prompts by length.
#pragma once

#include "arch/launch.cuh"
#include "recurrent/decays.cuh"

namespace opreg {

constexpr int kPrepareThreads = 32 * kBands;

template <class T>
struct PrepareShared {
  using Decays = std::conditional_t<kStoresRows<T>, ByChannel<T>, ByHead<T>>;
  ChunkRows<T> rows;
  Decays decays;
};

template <class T>
struct PrepareParams {
  Rule<T> rule;
  Workspace<T> workspace;
  uint32_t listing_blocks;
  Divisor parts, key_heads;  // a key head's value heads have a block for each part
};

// By a whole warp.
__device__ inline void list_prompt(const StateBatch& batch, int number, Prompts& prompts) {
  const Sequence own = batch[number];
  if (number > 0 && !is_chunked(own)) return;
  int rank = 0, count = 0;
  int64_t tokens = 0;
  for (int each = threadIdx.x % 32; each < batch.sequences; each += 32) {
    const Sequence other = batch[each];
    if (!is_chunked(other)) continue;
    rank += other.length() > own.length() || (other.length() == own.length() && each < number);
    count += 1;
    tokens += other.length();
  }
  rank = sum_over<32>(rank);
  const Prompts all{sum_over<32>(count), sum_over<32>(tokens)};
  if (threadIdx.x % 32 > 0) return;
  if (is_chunked(own)) prompts[rank] = {own, first_chunk(number, own.begin)};
  if (number == 0) prompts = all;
}

// Of this warp's band. The sums of squares are the diagonal of its product with itself.
template <class T, class Tile>
__device__ void find_inverse_norms(const Rule<T>& rule, Tile& rows, float scale, float* norms) {
  float squares[kOwnedOfBlock] = {};
#pragma unroll
  for (int step = 0; step < T::kKeySize / kBlock; ++step) {
    const auto block = load_block<typename T::Element>(rows, own_band(), step);
    add_product(squares, block, block);
  }
  const int odd = row_of(0) % 2;
  const float own[] = {odd ? squares[1] : squares[0], odd ? squares[7] : squares[6]};
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float norm = scale * inverse_norm(rule, own[half]);
    if (row_of(0) == column_of(odd)) norms[own_band() * kBlock + row_of(2 * half)] = norm;
  }
}

template <class T>
__global__ void __launch_bounds__(kPrepareThreads, kStoresRows<T> ? 3 : 4)
    prepare(const __grid_constant__ PrepareParams<T> p) {
  constexpr int kHeads = PrepareShared<T>::Decays::kHeads;
  auto& [rows, decays] = dynamic_shared<PrepareShared<T>>();
  const Rule<T>& rule = p.rule;
  admit_next_kernel();
  await_inputs();
  if (blockIdx.x < p.listing_blocks) {
    const int sequence = blockIdx.x * kBands + threadIdx.x / 32;
    if (sequence < rule.batch.sequences) list_prompt(rule.batch, sequence, *p.workspace.prompts);
    return;
  }

  const uint32_t block = blockIdx.x - p.listing_blocks, job = p.parts.quotient(block);
  const int number = p.key_heads.quotient(job), key_head = p.key_heads.remainder(job);
  const int earlier_heads = p.parts.remainder(block) * kHeads;
  const int first_head = key_head * rule.group + earlier_heads, heads = min(rule.group - earlier_heads, kHeads);
  const Chunk chunk = Chunk::numbered(rule.batch, number);
  if (chunk.tokens() == 0) return;

  copy_rows(rows.keys, rule.key.at(0, chunk.begin, key_head), rule.key.inner_stride, chunk.tokens());
  copy_rows(rows.queries, rule.query.at(0, chunk.begin, key_head), rule.query.inner_stride, chunk.tokens());
  cp_async_commit();
  decays.load_gates(rule, chunk, first_head, heads);
  cp_async_wait<0>();
  __syncthreads();
  find_inverse_norms(rule, rows.keys, 1, rows.of_keys);
  find_inverse_norms(rule, rows.queries, kStoresRows<T> ? 1 : rule.scale, rows.of_queries);
  decays.prepare(rule, chunk, first_head, heads, rows, p.workspace.records + int64_t{number} * rule.heads + first_head);
}

template <class T>
void launch_prepare(const Device& device, const Rule<T>& rule, const Workspace<T>& workspace, int chunks) {
  const Divisor parts(ceil_div(rule.group, PrepareShared<T>::Decays::kHeads));
  const uint32_t listing_blocks = ceil_div(rule.batch.sequences, kBands);
  const PrepareParams<T> p{rule, workspace, listing_blocks, parts, Divisor(rule.key.count)};
  const unsigned blocks = listing_blocks + chunks * p.key_heads.value * parts.value;
  device.launch<prepare<T>, sizeof(PrepareShared<T>)>(blocks, kPrepareThreads, p);
}

}  // namespace opreg

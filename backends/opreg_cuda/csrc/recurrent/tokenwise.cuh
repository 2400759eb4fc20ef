// The kernels that go token by token: for decodes and draft tokens, and for whatever else is not chunked.
// A block has some rows of one head's state. The blocks of one more sequence check the batch's indices.
#pragma once

#include "arch/launch.cuh"
#include "recurrent/chunks.cuh"
#include "recurrent/state_rows.cuh"

namespace opreg {

constexpr int kTokenwiseThreads = 128;

// What a launch works on.
enum class Tokens { kOneOfEach, kOfSequences, kUpToEarlySaves };

template <class T>
struct TokenwiseParams {
  Rule<T> rule;
  bool follows_scan;     // it then leaves out the prompts, and runs beside `scan` on the SMs that that has left
  Divisor parts, heads;  // a head's rows have a block for each part
};

// That an SM must have room for. On an H200, a fifth takes 2% off a large batch of decodes.
template <class T, bool kAligned, Tokens kTokens>
constexpr int kTokenwiseBlocks =
    !kAligned || T::kGatesChannels || sizeof(typename T::Element) > 2 || StateRows<T, true>::kFloats > 32 ? 1
    : kTokens == Tokens::kOneOfEach                                                                       ? 5
                                                                                                          : 4;

// A decode is as long as its chain of loads, so it starts from the likely slot while it makes sure of it.
template <class Rows>
__device__ void run_one_token(const StateBatch& batch, int number, Rows& rows) {
  const int64_t likely = likely_slot(batch, number);
  if constexpr (kHasPdl) {
    rows.prefetch_token();
    rows.prefetch_from(likely);
  }
  await_inputs();
  rows.load_state(likely);
  const auto token = rows.load_token(0);
  rows.load_weights();
  const Sequence sequence = batch.of_one_token(number);
  rows.keep_loaded();
  if (!sequence.resumes || sequence.slot != likely) rows.load_state(sequence.resumes ? sequence.slot : -1);
  rows.begin();
  const float result = rows.advance(token, sequence.is_live ? batch.target(sequence, number) : -1);
  rows.store_result(0, sequence.is_live ? result : sequence.filler());
}

// From the state in `slot`, or from 0 if that is negative. The next token's loads go ahead.
template <bool kGivesResults, class Rows>
__device__ void run_tokens(const StateBatch& batch, const Sequence& sequence, int begin, int end, int64_t slot,
                           Rows& rows) {
  if (begin == end) return;
  rows.load_state(slot);
  auto next = rows.load_token(begin);
  rows.load_weights();
  rows.begin();
  for (int token = begin; token < end; ++token) {
    const auto own = next;
    if (token + 1 < end) next = rows.load_token(token + 1);
    const float result = rows.advance(own, batch.target(sequence, token));
    if (kGivesResults) rows.store_result(token, result);
  }
}

template <class T, bool kAligned, Tokens kTokens>
__global__ void __launch_bounds__(kTokenwiseThreads, kTokenwiseBlocks<T, kAligned, kTokens>)
    tokenwise(const __grid_constant__ TokenwiseParams<T> p) {
  using Rows = StateRows<T, kAligned>;
  admit_next_kernel();
  const StateBatch& batch = p.rule.batch;
  const uint32_t job = p.parts.quotient(blockIdx.x), part = p.parts.remainder(blockIdx.x);
  const int number = p.heads.quotient(job);  // of a sequence or, for early saves, of a chunk
  if (kTokens != Tokens::kUpToEarlySaves && number == batch.count_with_padding()) {
    return check_batch(batch, p.parts.value * p.heads.value);
  }
  const int first_row = (part * kTokenwiseThreads + threadIdx.x) / 32 * Rows::kRows;
  Rows rows(p.rule, p.heads.remainder(job), first_row, kTokens == Tokens::kOneOfEach ? number : 0);
  if constexpr (kTokens == Tokens::kOneOfEach) return run_one_token(batch, number, rows);

  if (!p.follows_scan) await_inputs();  // the blocks that check always wait, so this kernel never ends first
  if constexpr (kTokens == Tokens::kUpToEarlySaves) {
    const Chunk chunk = Chunk::numbered(batch, number);
    const EarlySaves saves = EarlySaves::of(batch, chunk);
    run_tokens<false>(batch, chunk.sequence, chunk.begin, chunk.begin + saves.tokens, saves.first_slot, rows);
  } else if (const Sequence own = batch[number]; !own.is_live) {
    for (int token = own.begin; token < own.end; ++token) rows.store_result(token, own.filler());
  } else if (!p.follows_scan || !is_chunked(own)) {
    run_tokens<true>(batch, own, own.begin, own.end, own.resumes ? own.slot : -1, rows);
  }
}

// For `count` sequences or chunks.
template <Tokens kTokens, class T>
void launch_tokenwise(const Device& device, const Rule<T>& rule, int count, bool follows_scan = false) {
  using Rows = StateRows<T, true>;
  const Divisor parts(ceil_div(rule.value_size, kTokenwiseThreads / 32 * Rows::kRows));
  const TokenwiseParams<T> p{rule, follows_scan, parts, Divisor(rule.heads)};
  const unsigned blocks = (count + (kTokens != Tokens::kUpToEarlySaves)) * parts.value * rule.heads;
  const auto have_pieces = [](const auto&... each) { return (each.has_vectors_of(Rows::kWidth) && ...); };
  const bool has_aligned_gates = !T::kGatesChannels || have_pieces(rule.given_decay, rule.dt_bias);
  if (T::kKeySize % Rows::kWidth || !have_pieces(rule.state, rule.query, rule.key) || !has_aligned_gates) {
    constexpr Tokens kAnyCount = kTokens == Tokens::kOneOfEach ? Tokens::kOfSequences : kTokens;
    return device.launch<tokenwise<T, false, kAnyCount>>(blocks, kTokenwiseThreads, p);
  }
  device.keep_l1<tokenwise<T, true, kTokens>>(kMostThreadsPerSm / kTokenwiseThreads);
  device.launch<tokenwise<T, true, kTokens>>(blocks, kTokenwiseThreads, p);
}

}  // namespace opreg

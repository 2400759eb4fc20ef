// causal_conv1d. A thread owns four channels. One launch has two kinds of blocks:
//
// - For each sequence, those that touch its state: they give the first tokens, which need it, and write the new ones.
//   So the thread that overwrites a slot's channels is the one that has read them.
// - For each tile of tokens, those that give all other tokens, from the input alone.

#include "activation/sigmoid.cuh"
#include "arch/launch.cuh"
#include "arch/sm80.cuh"
#include "kernel.h"
#include "pieces.cuh"
#include "recurrent/batch.cuh"

namespace opreg {

using Element = OPREG_DTYPE;
constexpr int kTaps = OPREG_WIDTH;
constexpr int kPast = kTaps - 1;
constexpr int kOwned = 4;  // channels
constexpr int kTile = 16;  // tokens, whose loads are all in flight together
constexpr int kThreads = 128;

using Piece = Vector<Element, kOwned>;

// Which dimension is the innermost: a channel's columns, a column's channels, or none that moves in vectors.
enum Layout { kDense, kByColumn, kAny };

// A tensor [slots, channels, kColumns], or one such slot.
template <class T, int kColumns>
struct Table {
  T* data;
  int64_t slot_stride, channel_stride, column_stride;

  explicit Table(Tensor table)
      : data(table.data<T>()),
        slot_stride(table.rank() > 2 ? table.stride(0) : 0),
        channel_stride(table.stride(-2)),
        column_stride(table.stride(-1)) {}

  Layout layout() const {
    const bool is_dense = column_stride == 1 && channel_stride == kColumns;
    if (is_dense && Heads<T>{data, 0, 0, 0, slot_stride, 0, 0, 1}.has_vectors_of(kOwned)) return kDense;
    return Heads<T>{data, 0, 0, 0, slot_stride, column_stride, 0, channel_stride}.has_vectors_of(kOwned) ? kByColumn
                                                                                                         : kAny;
  }

  __device__ T* at(int64_t slot, int64_t channel) const { return data + slot * slot_stride + channel * channel_stride; }
};

// A thread's channels of a Table's slot. They move as kColumns vectors, along the table's innermost dimension.
template <class T, int kColumns, Layout kLayout>
class Columns {
  static constexpr bool kAligned = kLayout != kAny;

 public:
  using Numbers = float[kColumns][kOwned];

  // `channels` are left in the table from `first` on.
  __device__ Columns(const Table<T, kColumns>& table, int64_t first, int64_t channels)
      : table_(table), in_slot_0_(computed_now(table.at(0, first))), channels_(channels) {}

  __device__ void prefetch_from(int64_t slot) const {
    for (int i = 0; i < (kLayout == kDense ? 1 : kColumns); ++i) prefetch(vector_at(slot, i));
  }

  // Or zeros, if `slot` is negative.
  __device__ void start_loading(int64_t slot) {
#pragma unroll
    for (int i = 0; i < kColumns; ++i) {
      vectors_[i] = {};
      if (slot >= 0)
        vectors_[i] = load_piece<kOwned, kAligned>(vector_at(slot, i), table_.channel_stride, 0, channels_);
    }
  }

  __device__ void keep_loaded() {
#pragma unroll
    for (auto& vector : vectors_) keep_load(vector);
  }

  __device__ void get(Numbers& numbers) const {
#pragma unroll
    for (int i = 0; i < kColumns * kOwned; ++i) {
      const int dense = i % kOwned * kColumns + i / kOwned;
      numbers[i / kOwned][i % kOwned] = kLayout == kDense ? element(dense) : element(i);
    }
  }

  __device__ void store(int64_t slot, const Numbers& numbers) const {
#pragma unroll
    for (int i = 0; i < kColumns; ++i) {
      float own[kOwned];
#pragma unroll
      for (int j = 0; j < kOwned; ++j) {
        own[j] = kLayout == kDense ? numbers[(i * kOwned + j) % kColumns][(i * kOwned + j) / kColumns] : numbers[i][j];
      }
      store_piece<kAligned>(Vector<T, kOwned>::rounded(own), vector_at(slot, i), table_.channel_stride, 0, channels_);
    }
  }

 private:
  __device__ T* vector_at(int64_t slot, int i) const {
    return in_slot_0_ + slot * table_.slot_stride + i * (kLayout == kDense ? kOwned : table_.column_stride);
  }
  __device__ float element(int i) const { return vectors_[i / kOwned][i % kOwned]; }

  const Table<T, kColumns>& table_;
  T* const in_slot_0_;
  const int64_t channels_;
  Vector<T, kOwned> vectors_[kColumns];
};

struct Params {
  StateBatch batch;
  Rows<Element> x, out;
  Table<OPREG_WEIGHT_DTYPE, kTaps> weight;
  Table<OPREG_STATE_DTYPE, kPast> state;
  Weights<Element> bias;
  int64_t channels;
  Divisor spans;  // of channels, with a block each
};

// kLayout is the state's. With kAny, all other tensors may have any strides too.
template <Layout kLayout>
class Convolution {
  static constexpr bool kAligned = kLayout != kAny;

 public:
  // A thread beyond the last channel reads the first ones, so that its warp stays whole.
  __device__ Convolution(const Params& p, int64_t first)
      : p_(p),
        exists_(first < p.channels),
        first_(exists_ ? first : 0),
        weight_(p.weight, first_, p.channels - first_),
        state_(p.state, first_, p.channels - first_) {}

  // A decode is as long as its chain of loads, so it starts from the likely slot while it makes sure of it.
  __device__ void run_one_token(int number) {
    const int64_t likely = likely_slot(p_.batch, number);
    const Element* x = computed_now(p_.x.at({0, 0, number}) + first_);
    Element* out = computed_now(p_.out.at({0, 0, number}) + first_);
    if constexpr (kHasPdl) {
      prefetch(x);
      weight_.prefetch_from(0);
      state_.prefetch_from(likely);
    }
    await_inputs();
    const Piece input = Piece::load(x);
    weight_.start_loading(0);
    state_.start_loading(likely);
    const Sequence sequence = p_.batch.of_one_token(number);
    state_.keep_loaded();
    if (!sequence.resumes || sequence.slot != likely) state_.start_loading(sequence.resumes ? sequence.slot : -1);
    unpack_weights();
    state_.get(past_);
    const Piece result = advance(input);
    if (exists_) (sequence.is_live ? result : filled_with(sequence.filler())).store(out);
    if (sequence.is_live) save(p_.batch.target(sequence, number));
  }

  __device__ void run_sequence(int number) {
    weight_.start_loading(0);
    const Sequence sequence = p_.batch[number];
    const int later = min(sequence.begin + kPast, sequence.end);  // the first token that does not need the state
    state_.start_loading(sequence.resumes ? sequence.slot : -1);
    Piece inputs[kPast] = {};
#pragma unroll
    for (int i = 0; i < kPast; ++i) {
      if (sequence.begin + i < later) inputs[i] = load(sequence.begin + i);
    }
    unpack_weights();
    state_.get(past_);
#pragma unroll
    for (int i = 0; i < kPast; ++i) {
      if (sequence.begin + i >= later) return;
      const Piece result = advance(inputs[i]);
      store(sequence.is_live ? result : filled_with(sequence.filler()), sequence.begin + i);
      if (sequence.is_live) save(p_.batch.target(sequence, sequence.begin + i));
    }
    if (sequence.is_live) save_later_states(sequence, p_.batch.save_slots.data ? later : max(later, sequence.end - 1));
  }

  __device__ void run_tile(int begin) {
    weight_.start_loading(0);
    Piece inputs[kPast + kTile];
#pragma unroll
    for (int i = 0; i < kPast + kTile; ++i) inputs[i] = load(min(max(begin - kPast + i, 0), p_.batch.tokens - 1));

    uint32_t live = 0, padding = 0, bad = 0;  // a bit for each token that is this block's to give
    int number = find_last(p_.batch.count_with_padding(), [&](int each) { return p_.batch.bound(each) <= begin; });
    for (; number < p_.batch.count_with_padding(); ++number) {
      const Sequence sequence = p_.batch[number];
      const auto before = [&](int token) { return (1u << min(max(token - begin, 0), kTile)) - 1; };
      const uint32_t tokens = before(sequence.end) & ~before(sequence.begin + kPast);
      live |= sequence.is_live ? tokens : 0;
      padding |= sequence.slot < 0 ? tokens : 0;
      bad |= tokens & ~(live | padding);
      if (sequence.end >= begin + kTile) break;
    }

    unpack_weights();
#pragma unroll
    for (int i = 0; i < kPast; ++i) remember(inputs[i]);
#pragma unroll
    for (int i = 0; i < kTile; ++i) {
      const Piece result = advance(inputs[kPast + i]);
      if (live >> i & 1) store(result, begin + i);
    }
    for (uint32_t left = padding | bad; left; left &= left - 1) {
      const int i = __ffs(left) - 1;
      store(filled_with(bad >> i & 1 ? NAN : 0.f), begin + i);
    }
  }

 private:
  __device__ Piece load(int token) const {
    return load_piece<kOwned, kAligned>(p_.x.at({0, 0, token}), p_.x.element_stride, first_, p_.channels);
  }

  __device__ void store(const Piece& piece, int token) const {
    if (exists_) store_piece<kAligned>(piece, p_.out.at({0, 0, token}), p_.out.element_stride, first_, p_.channels);
  }

  __device__ static Piece filled_with(float number) { return Piece::rounded({number, number, number, number}); }

  __device__ void unpack_weights() {
    weight_.get(weights_);
#pragma unroll
    for (int j = 0; j < kOwned; ++j) bias_[j] = OPREG_HAS_BIAS && first_ + j < p_.channels ? p_.bias[first_ + j] : 0.f;
  }

  __device__ void remember(const Piece& input) {
#pragma unroll
    for (int j = 0; j < kOwned; ++j) {
#pragma unroll
      for (int tap = 1; tap < kPast; ++tap) past_[tap - 1][j] = past_[tap][j];
      past_[kPast - 1][j] = input[j];
    }
  }

  // A token's result.
  __device__ Piece advance(const Piece& input) {
    float sums[kOwned];
#pragma unroll
    for (int j = 0; j < kOwned; ++j) {
      float sum = bias_[j];
#pragma unroll
      for (int tap = 0; tap < kTaps; ++tap)
        sum = __fmaf_rn(weights_[tap][j], tap < kPast ? past_[tap][j] : input[j], sum);
      sums[j] = OPREG_SILU ? sum * sigmoid_fast(sum) : sum;
    }
    remember(input);
    return Piece::rounded(sums);
  }

  __device__ void save(int64_t slot) const {
    if (exists_ && slot >= 0) state_.store(slot, past_);
  }

  __device__ void save_later_states(const Sequence& sequence, int from) {
    for (; from < sequence.end; from += 32) {
      const int own = from + threadIdx.x % 32;
      const int64_t target = own < sequence.end ? p_.batch.target(sequence, own) : -1;
      for (uint32_t left = __ballot_sync(kAllLanes, target >= 0); left; left &= left - 1) {
        const int lane = __ffs(left) - 1;
#pragma unroll
        for (int back = kPast - 1; back >= 0; --back) remember(load(from + lane - back));
        save(__shfl_sync(kAllLanes, target, lane));
      }
    }
  }

  const Params& p_;
  const bool exists_;
  const int64_t first_;
  Columns<OPREG_WEIGHT_DTYPE, kTaps, kAligned ? kDense : kAny> weight_;
  Columns<OPREG_STATE_DTYPE, kPast, kLayout> state_;
  float weights_[kTaps][kOwned], bias_[kOwned];
  float past_[kPast][kOwned] = {};  // the oldest input first
};

// The last blocks check the batch's indices.
template <Layout kLayout, bool kHasOneTokenEach>
__global__ void __launch_bounds__(kThreads, kHasOneTokenEach ? 4 : 0) causal_conv1d(const __grid_constant__ Params p) {
  admit_next_kernel();
  if (blockIdx.x >= gridDim.x - p.spans.value) return check_batch(p.batch, p.spans.value);
  const int number = p.spans.quotient(blockIdx.x), sequences = p.batch.count_with_padding();
  Convolution<kLayout> convolution(p, (int64_t{p.spans.remainder(blockIdx.x)} * kThreads + threadIdx.x) * kOwned);
  if constexpr (kHasOneTokenEach) return convolution.run_one_token(number);
  await_inputs();
  number < sequences ? convolution.run_sequence(number) : convolution.run_tile((number - sequences) * kTile);
}

template <Layout kLayout>
void launch(const Device& device, const Params& p) {
  const int tiles = p.batch.bounds.data ? ceil_div(p.batch.tokens, kTile) : 0;
  const unsigned blocks = (p.batch.count_with_padding() + tiles + 1) * p.spans.value;
  if constexpr (kLayout != kAny) {
    if (!p.batch.bounds.data) return device.launch<causal_conv1d<kLayout, true>>(blocks, kThreads, p);
  }
  device.keep_l1<causal_conv1d<kLayout, false>>(kMostThreadsPerSm / kThreads);
  device.launch<causal_conv1d<kLayout, false>>(blocks, kThreads, p);
}

static void run(const Arguments& arguments) {
  const StateBatch batch(arguments);
  if (batch.count_with_padding() == 0) return;
  const Device device(arguments.x);
  const int64_t channels = arguments.x.size(1);
  const Params p{batch,
                 Rows<Element>::of(arguments.x),
                 Rows<Element>::of(arguments.out),
                 decltype(Params::weight)(arguments.weight),
                 decltype(Params::state)(arguments.state),
                 Weights<Element>::of(arguments.bias),
                 channels,
                 Divisor(ceil_div(channels, kThreads * kOwned))};
  const bool has_pieces = channels % kOwned == 0 && p.x.has_vectors_of(kOwned) && p.out.has_vectors_of(kOwned);
  const Layout layout = has_pieces && p.weight.layout() == kDense ? p.state.layout() : kAny;
  (layout == kDense ? launch<kDense> : layout == kByColumn ? launch<kByColumn> : launch<kAny>)(device, p);
}

}  // namespace opreg

// Brings a job's keys and values into shared memory: a tile of keys, then one of values, and so on round a ring.
//
// A warp copies a quarter of each tile's rows, eight lanes to a row. Its low lanes each look up one key's address and
// its high lanes the value's, so a block may have any size. A narrow piece is widened by the thread that copied it.
#pragma once

#include "attention/general/plan.cuh"
#include "attention/job_mask.cuh"
#include "attention/paged_kv.cuh"
#include "packed/codes.cuh"

namespace opreg::general {

constexpr int kLanesPerRow = 8;
constexpr int kRowsPerPass = 32 / kLanesPerRow;

// Calls `visit(channel)` for this lane's 16-byte pieces of a row of kChannels elements.
template <class Element, int kChannels, class Visit>
__device__ void for_own_pieces(Visit visit) {
  constexpr int kPiece = 16 / sizeof(Element);
#pragma unroll
  for (int first = 0; first < kChannels; first += kLanesPerRow * kPiece) {
    const int channel = first + threadIdx.x % kLanesPerRow * kPiece;
    if (first + kLanesPerRow * kPiece <= kChannels || channel < kChannels) visit(channel);
  }
}

// A head of kSize elements, padded with zeros. Without `from`, it is all zeros.
template <class C, int kSize, int kChannels, class Stored>
__device__ void copy_head(Stored* to, const Stored* from) {
  for_own_pieces<Stored, C::stored(kChannels)>([&](int at) {
    const bool reads = from && (kSize == kChannels || at < C::stored(kSize));
    copy_piece<C, cp_async_or_zero<l2_fetch_bytes<Stored>(kSize)>>(to + at, from + at, reads);
  });
}

template <class T>
class Loader {
 public:
  using Stored = typename T::Stored;

  __device__ Loader(const Plan<T>& p, const Job& job, const JobMask<T>& mask, Tiles<T>& tiles)
      : p_(p), job_(job), mask_(mask), tiles_(tiles), first_key_(mask.keys.first) {
    look_ahead(first_key_ + own_key());
    fill<0>();
  }

  // By the whole block, for keys and for values in turn. The tile before is overwritten.
  template <bool kIsValue>
  __device__ const typename T::Row* next() {
    const int slot = free_slot_ + 1 == T::kSlots ? 0 : free_slot_ + 1;
    cp_async_wait<T::kSlots - 2>();
    if constexpr (T::kNarrow) widen<kIsValue>(slot);
    __syncthreads();
    request<(kIsValue + T::kSlots - 1) % 2>();
    if constexpr (T::kNarrow) {
      return tiles_.widened[kIsValue];
    } else {
      return tiles_.ring[slot];
    }
  }

  // In a run, and among this thread's keys. Otherwise the plan is told.
  __device__ bool lacks_a_block() const { return lacks_a_block_; }

 private:
  static constexpr int kWarpKeys = T::kKeys / kWarps;
  template <bool kIsValue>
  using CodingOf = std::conditional_t<kIsValue, typename T::Values, typename T::Keys>;
  template <bool kIsValue>
  static constexpr int kSize = kIsValue ? T::kValueSize : T::kHeadSize;
  template <bool kIsValue>
  static constexpr int kChannels = kIsValue ? T::kValueChannels : T::kKeyChannels;

  __device__ static int own_key() { return threadIdx.x / 32 * kWarpKeys + threadIdx.x % kWarpKeys; }
  __device__ static int row_in_warp(int pass) { return pass * kRowsPerPass + threadIdx.x % 32 / kLanesPerRow; }

  template <int kSlot>
  __device__ void fill() {
    request<kSlot % 2>();
    if constexpr (kSlot + 2 < T::kSlots) fill<kSlot + 1>();
  }

  template <bool kIsValue>
  __device__ void request() {
    if (first_key_ <= mask_.keys.last) {
      if (!kIsValue) locate(first_key_ + own_key());
#pragma unroll
      for (int pass = 0; pass < kWarpKeys / kRowsPerPass; ++pass) {
        const auto* from =
            reinterpret_cast<const Stored*>(__shfl_sync(kAllLanes, address_, 16 * kIsValue + row_in_warp(pass)));
        Stored* to = tiles_.ring[free_slot_][threadIdx.x / 32 * kWarpKeys + row_in_warp(pass)];
        copy_head<CodingOf<kIsValue>, kSize<kIsValue>, kChannels<kIsValue>>(to, from);
      }
      if constexpr (T::kPacked) {
        const bool is_own = threadIdx.x % 32 - 16 * kIsValue < kWarpKeys;
        if (is_own) cp_async_word_or_zero(header_in_ring(free_slot_, own_key()), header_, address_);
      }
      if (kIsValue) first_key_ += T::kKeys;
    }
    cp_async_commit();
    free_slot_ = free_slot_ + 1 == T::kSlots ? 0 : free_slot_ + 1;
  }

  __device__ void look_ahead(int key) {
    if (key <= mask_.keys.last) entry_.read(p_, job_.sequence, key);
  }

  __device__ void locate(int key) {
    const Sequence& s = job_.sequence;
    const int block = entry_.block(p_, s);
    const bool is_seen = mask_.is_seen(p_, job_, key);
    if (is_seen && block == kNoBlock) {
      T::kAttendsToRuns ? void(lacks_a_block_ = true) : p_.report_missing_block(s);
    }
    const Heads<Stored>& cache = threadIdx.x % 32 < 16 ? p_.key : p_.value;
    const Stored* row = cache.at(block, row_in_block(p_, s, key), job_.kv_head);
    address_ = is_seen && block != kNoBlock ? reinterpret_cast<uintptr_t>(row) : 0;
    if (T::kPacked) header_ = header_of(cache, row, row_in_block(p_, s, key));
    look_ahead(key + T::kKeys);
  }

  __device__ Header* header_in_ring(int slot, int row) const {
    return reinterpret_cast<Header*>(&tiles_.ring[slot][row][Tiles<T>::kRowBytes]);
  }

  template <bool kIsValue>
  __device__ void widen(int slot) {
    using C = CodingOf<kIsValue>;
    using Octet = Vector<typename T::Element, 8>;
    if (T::kPacked) __syncwarp();  // another lane has copied the header
#pragma unroll
    for (int pass = 0; pass < kWarpKeys / kRowsPerPass; ++pass) {
      const int row = threadIdx.x / 32 * kWarpKeys + row_in_warp(pass);
      const Header header = T::kPacked ? *header_in_ring(slot, row) : Header{};
      for_own_pieces<Stored, C::stored(kChannels<kIsValue>)>([&](int at) {
        const auto piece = Vector<Stored, 16>::load(&tiles_.ring[slot][row][at]);
        auto* to = reinterpret_cast<Octet*>(&tiles_.widened[kIsValue][row][at * (8 / C::kBits)]);
#pragma unroll
        for (int i = 0; i < 16 / C::kBits; ++i) to[i] = widened_octet<typename T::Element, C>(piece, i, header);
      });
    }
  }

  const Plan<T>& p_;
  const Job& job_;
  const JobMask<T>& mask_;
  Tiles<T>& tiles_;
  int first_key_;  // of the next tile to request
  int free_slot_ = 0;
  bool lacks_a_block_ = false;
  TableEntry entry_;
  uintptr_t address_ = 0;  // 0 for a row that is not read
  const Stored* header_ = nullptr;
};

}  // namespace opreg::general

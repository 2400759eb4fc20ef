// Cutting a batch's sequences into runs of keys, so that a prefix which several share is read once. prefixes.h says
// which runs there are. Each leaves its rows in slots of its own, and a sequence's slots are merged in the end.
#pragma once

#include <tuple>
#include <vector>

#include "prefixes.h"
#include "problem.h"

namespace opreg {

template <class T>
class Runs {
 public:
  // A sequence that shares keys, and the slots of its first row.
  struct Member {
    Sequence sequence;
    std::vector<size_t> first_slots;
  };

  std::vector<Sequence> all;  // runs, and whole sequences
  std::vector<Member> members;
  size_t slots = 0;

  explicit Runs(const Problem<T>& problem) : problem_(problem) {
    all.reserve(problem.sequences + 1);
    for (int i = 0; i < problem.sequences + problem.is_packed(); ++i) {
      const Sequence sequence = problem.sequence(i);
      const KeyRange keys = may_share() ? prefix::shareable_keys(problem.mask(), sequence) : KeyRange{0, -1};
      if (keys.last + 1 - keys.first < prefix::shortest_run(0)) {
        all.push_back(sequence);
      } else {
        order_.push_back({sequence, keys});
      }
    }
    sort_by_table();
    leave_out_late_windows();
    for (const Place& place : order_) {
      for (int token = 0; token < place.sequence.queries; ++token) tokens_.push_back(place.sequence.token(token));
    }
    for_groups(0, order_.size(), prefix::shortest_run(0), [&](int first, int stop) { add_tree(first, stop); });
  }

 private:
  struct Place {
    Sequence sequence;
    KeyRange shareable;
    int common = 0;      // keys, with the sequence before
    int64_t block = -1;  // for which it leaves its leader, or -1 if it ends there
  };

  // ALiBi and `key_range` would give a run a mask. With `batch_invariant`, the neighbours must not change the bits.
  bool may_share() const {
    const Problem<T>& p = problem_;
    return T::kPaged && p.sequences > 1 && !p.slopes.data && !p.masks.ranges.data && !p.batch_invariant;
  }

  int64_t block_of(const Place& place, int key) const {
    return problem_.table.read(problem_.table.offset(place.sequence.index, key / problem_.key.inners));
  }

  // A group of sequences that begin alike follows its first one. Those that leave it at the same place for the same
  // block form a group of their own. So the table is read once.
  void sort_by_table() {
    const int block_size = problem_.key.inners;
    std::vector<std::pair<Place*, Place*>> groups;
    if (order_.size() > 1) groups.push_back({order_.data(), order_.data() + order_.size()});
    while (!groups.empty()) {
      const auto [leader, stop] = groups.back();
      groups.pop_back();
      for (Place* own = leader + 1; own < stop; ++own) {
        const int limit = std::min(own->shareable.last, leader->shareable.last) + 1;
        int64_t key = own->common / block_size * block_size;
        while (key < limit && block_of(*own, key) == block_of(*leader, key)) key += block_size;
        own->common = std::min<int64_t>(key, limit);
        own->block = own->common <= own->shareable.last ? block_of(*own, own->common) : -1;
      }
      const auto rank = [](const Place& place) {
        return std::make_tuple(-place.common, place.block, place.sequence.index);
      };
      std::sort(leader + 1, stop, [&](const Place& a, const Place& b) { return rank(a) < rank(b); });
      for (Place *first = leader + 1, *next = first; first < stop; first = next) {
        while (next < stop && next->common == first->common && next->block == first->block) ++next;
        if (next - first > 1 && first->block != -1) groups.push_back({first, next});
      }
    }
  }

  // A sequence whose window has left the shared keys behind would keep its neighbours from sharing them.
  void leave_out_late_windows() {
    int before = 0;
    for (size_t i = 0; i < order_.size(); ++i) {
      const int after = i + 1 < order_.size() ? order_[i + 1].common : 0;
      if (order_[i].shareable.first + prefix::shortest_run(0) > std::max(before, after)) {
        order_[i].common = 0;
        if (after) order_[i + 1].common = 0;
      }
      before = after;
    }
  }

  // Calls `visit(first, stop)` for each stretch of neighbours that have the keys before `least` in common.
  template <class Visit>
  void for_groups(int first, int stop, int least, Visit visit) const {
    for (int next = first; first < stop; first = next) {
      for (++next; next < stop && order_[next].common >= least;) ++next;
      visit(first, next);
    }
  }

  // A shared run has no mask, so a tree's runs begin where the last of its windows does.
  void add_tree(int first, int stop) {
    int start = 0;
    for (int i = first; i < stop; ++i) start = std::max(start, order_[i].shareable.first);
    for_groups(first, stop, start + prefix::shortest_run(0), [&](int from, int to) {
      if (to - from == 1) {
        next_token_ += order_[from].sequence.queries;
        return all.push_back(order_[from].sequence);
      }
      const size_t member = members.size();
      for (int i = from; i < to; ++i) {
        members.push_back({order_[i].sequence});
        add_own_run(members.back(), {0, start - 1});
      }
      add_runs(from, to, &members[member], start, 0);
    });
  }

  // The sequences from `first` to before `stop` share their next run, which begins at the key `start`.
  void add_runs(int first, int stop, Member* own, int start, int level) {
    if (stop - first == 1 || level == prefix::kSharedLevels) {
      for (Member* member = own; member < own + (stop - first); ++member) {
        add_own_run(*member, {start, INT32_MAX});
        next_token_ += member->sequence.queries;
      }
      return;
    }
    int end = INT32_MAX;
    int queries = 0;
    for (int i = first; i < stop; ++i) {
      if (i > first) end = std::min(end, order_[i].common & -prefix::kRunAlignment);
      own[i - first].first_slots.push_back(slots + size_t{1} * queries * problem_.query.count);
      queries += order_[i].sequence.queries;
    }
    // With these lengths, no key of the run counts as a new token, which a tree could hide.
    const Sequence& leader = order_[first].sequence;
    add_run({leader.index, 0, 0, 0, queries, end + queries, &tokens_[next_token_]}, {start, end - 1});
    for_groups(first, stop, end + prefix::shortest_run(level + 1),
               [&](int from, int to) { add_runs(from, to, own + (from - first), end, level + 1); });
  }

  void add_own_run(Member& member, KeyRange keys) {
    keys = keys.within(problem_.mask().keys_of_all(member.sequence));
    if (keys.is_empty()) return;
    member.first_slots.push_back(slots);
    add_run(member.sequence, keys);
  }

  void add_run(Sequence run, KeyRange keys) {
    run.own_keys = keys;
    run.first_slot = slots;
    slots += size_t{1} * run.queries * problem_.query.count;
    all.push_back(run);
  }

  const Problem<T>& problem_;
  std::vector<Place> order_;
  std::vector<Token> tokens_;  // of the sequences in that order
  size_t next_token_ = 0;
};

}  // namespace opreg

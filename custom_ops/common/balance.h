// How a step's picks are shared among the copies of each expert: one solver for CPUs and GPUs.
//
// In each round every copy offers to take work from another copy of its expert on a busier rank.
// A rank gives to its best offer only, and takes through its best offer only, so the busiest rank
// never gets busier. No result depends on the order in which threads run.
//
// The includer defines FD_DEVICE. A Team is the threads that solve together: it has first() and
// step() for loops, sync(), and the atomics add() and raise().
#pragma once

#include <algorithm>

#include "kernels.h"

namespace fd {

// An offer is its round, its gain and its slot, from the highest bits down.
constexpr int kSlotBits = 12, kGainBits = 14, kPrefillRounds = 12, kDecodeRounds = 6;
static_assert(ChooseReplicasArgs::kMaxSlots <= 1 << kSlotBits);
static_assert(std::max(kPrefillRounds, kDecodeRounds) < 1 << (31 - kSlotBits - kGainBits));

struct Balancer {
  using Args = ChooseReplicasArgs;

  // The copies of one expert lie together, `count` of them from `first`.
  struct Copy {
    int16_t slot, rank, first, count;
    int16_t holder;  // in decode, and in the first copy: the one that is awake
    int16_t source;  // the copy that the offer is made to
    int share, offer, amount;
  };

  struct Rank {
    int cost, gives, takes;  // picks, or experts awake in decode; then the best offers
  };

  struct Run {
    int slot, length;
  };

  Copy copies[Args::kMaxCopies];
  Rank ranks[Args::kMaxRanks];
  int16_t firsts[Args::kMaxSlots];  // by expert; -1 if there is nothing to share
  int size;

  // The picks of an expert on the ranks before `end`.
  static FD_DEVICE int picks_before(const Args& a, int expert, int end) {
    unsigned picks = 0;
    for (int row = 0; row < end; ++row) picks += a.counts[row * a.experts + expert];
    return picks;
  }

  // -1 if the table's entry is out of range.
  static FD_DEVICE int slot_of(const Args& a, int expert, int copy) {
    const int slot = a.expert_to_slots[expert * a.width + copy];
    return slot >= 0 && slot < a.slots() ? slot : -1;
  }

  static FD_DEVICE bool is_replicated(const Args& a, int expert) {
    return a.replica_counts[expert] > 1 && a.replica_counts[expert] <= a.width;
  }

  template <class Team>
  FD_DEVICE void solve(const Args& a) {
    for (int r = Team::first(); r < a.ranks; r += Team::step()) ranks[r] = {};
    if (Team::first() == 0) size = 0;
    Team::sync();
    for (int e = Team::first(); e < a.experts; e += Team::step()) enter<Team>(a, e);
    Team::sync();
    const int count = size < Args::kMaxCopies ? size : Args::kMaxCopies;
    for (int round = 0; round < (a.decode ? kDecodeRounds : kPrefillRounds); ++round) {
      for (int c = Team::first(); c < count; c += Team::step()) offer<Team>(c, round, a.decode);
      Team::sync();
      for (int c = Team::first(); c < count; c += Team::step()) settle<Team>(c, a.decode);
      Team::sync();
    }
  }

  // An expert's picks on all ranks are numbered in order, and each copy takes a run of them. This
  // is what is left of a run from one pick on.
  FD_DEVICE Run run_from(const Args& a, int expert, int number) const {
    if (firsts[expert] < 0) return {slot_of(a, expert, 0), INT32_MAX};
    const Copy* copy = &copies[firsts[expert]];
    for (int left = copy->count - 1; left > 0; --left, number -= copy++->share) {
      if (number < copy->share) return {copy->slot, copy->share - number};
    }
    return {copy->slot, INT32_MAX};
  }

  // Adds an expert's picks to the load of its slots. Needs a solution if it is replicated.
  FD_DEVICE void record(const Args& a, int expert) const {
    const auto add = [&](int slot, unsigned picks) {
      if (slot >= 0) a.load[slot] += picks;
    };
    if (!is_replicated(a, expert) || firsts[expert] < 0)
      return add(slot_of(a, expert, 0), picks_before(a, expert, a.rows));
    const Copy* copy = &copies[firsts[expert]];
    for (int c = 0; c < copy->count; ++c) add(copy[c].slot, copy[c].share);
  }

 private:
  // Prefill starts from an even split, and decode from one copy.
  template <class Team>
  FD_DEVICE void enter(const Args& a, int expert) {
    const int picks = picks_before(a, expert, a.rows), count = a.replica_counts[expert];
    const auto rank_of = [&](int slot) { return slot < 0 ? 0 : slot / a.slots_per_rank; };
    firsts[expert] = -1;
    if (picks <= 0) return;
    if (!is_replicated(a, expert)) {
      Team::add(&ranks[rank_of(slot_of(a, expert, 0))].cost, a.decode ? 1 : picks);
      return;
    }
    const int first = Team::add(&size, count), holder = first + expert % count;
    // Only a table that lists more copies than there are slots can overflow.
    const bool fits = first + count <= Args::kMaxCopies;
    if (fits) firsts[expert] = first;
    for (int c = first; c < first + count && c < Args::kMaxCopies; ++c) {
      Copy& copy = copies[c];
      copy.slot = slot_of(a, expert, c - first);
      copy.rank = rank_of(copy.slot);
      copy.first = fits ? first : c;
      copy.count = fits ? count : 1;
      copy.holder = fits ? holder : c;
      copy.share = a.decode ? picks * (c == holder) : picks / count + (c - first < picks % count);
      Team::add(&ranks[copy.rank].cost, a.decode ? c == holder : copy.share);
    }
  }

  template <class Team>
  FD_DEVICE void offer(int c, int round, bool decode) {
    Copy& copy = copies[c];
    if (decode) {
      copy.source = copies[copy.first].holder;
    } else {
      const int next = c + 1 + (copy.count > 2 ? round % (copy.count - 1) : 0);
      copy.source = next < copy.first + copy.count ? next : next - copy.count;
    }
    const Copy& source = copies[copy.source];
    const int gain = ranks[source.rank].cost - ranks[copy.rank].cost;
    // A gain of 1 in decode only passes the excess on, which is how it finds a rank with room.
    copy.amount = gain <= 0 ? 0 : decode || source.share < gain / 2 ? source.share : gain / 2;
    if (copy.amount == 0) return;
    // Ties fall differently in each round, or an expert would only swing back and forth.
    const int tie = (copy.slot + 1) * (2 * round * 1597 + 2531) & ((1 << kSlotBits) - 1);
    const int worth = decode ? gain : copy.amount, top = (1 << kGainBits) - 1;
    copy.offer = ((round + 1) << kGainBits | (worth < top ? worth : top)) << kSlotBits | tie;
    Team::raise(&ranks[source.rank].gives, copy.offer);
    Team::raise(&ranks[copy.rank].takes, copy.offer);
  }

  template <class Team>
  FD_DEVICE void settle(int c, bool decode) {
    Copy& copy = copies[c];
    if (copy.amount == 0) return;
    Copy& source = copies[copy.source];
    if (ranks[source.rank].gives != copy.offer || ranks[copy.rank].takes != copy.offer) return;
    const int cost = decode ? 1 : copy.amount;
    Team::add(&source.share, -copy.amount);
    Team::add(&copy.share, copy.amount);
    Team::add(&ranks[source.rank].cost, -cost);
    Team::add(&ranks[copy.rank].cost, cost);
    if (decode) copies[copy.first].holder = c;
  }
};

}  // namespace fd

#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "support/hash_map.h"

namespace graphtrace {

// A map over non-zero keys that mostly leave in the reverse of the order in which they came. It
// touches few cache lines: the buckets are small, a chain starts with its newest entry, and the
// entry that was freed last is used next. Inserting or erasing invalidates pointers to values.
template <class Value>
class RecencyMap {
 public:
  RecencyMap() { rebuild(kFewestBuckets); }

  size_t size() const { return size_; }

  [[gnu::always_inline]] void prefetch(uint64_t key) const {
    __builtin_prefetch(&buckets_[mix(0, key) & mask_], 1);
  }

  Value* find(uint64_t key) {
    const uint32_t entry = link_to(key).entry;
    return entry ? &entries_[entry].value : nullptr;
  }

  // Calls `leaving` with the value that the key had, if any. Overwrite all of the result.
  template <class Leaving>
  [[gnu::always_inline]] Value& insert(uint64_t key, Leaving leaving) {
    const uint64_t hash = mix(0, key);
    if (buckets_[hash & mask_].marks & mark(hash)) [[unlikely]]
      [&] [[gnu::noinline]] () { erase(key, leaving); }();
    if (!unused_) [[unlikely]]
      extend();
    const uint32_t index = unused_;
    Entry& entry = entries_[index];
    unused_ = entry.next.entry;
    __builtin_prefetch(&entries_[unused_], 1);
    entry.key = key;
    push(index, hash);
    ++size_;
    return entry.value;
  }

  template <class Leaving>
  [[gnu::always_inline]] void erase(uint64_t key, Leaving leaving) {
    Link& link = link_to(key);
    const uint32_t index = link.entry;
    if (!index) [[unlikely]]
      return;
    Entry& entry = entries_[index];
    leaving(entry.value);
    link = entry.next;
    entry.key = 0;
    entry.value = {};
    entry.next.entry = std::exchange(unused_, index);
    if (--size_ < shrinks_at_) [[unlikely]]
      rebuild((mask_ + 1) / 4);
  }

  template <class Visit>
  void for_each(Visit visit) {
    for (Entry& entry : entries_)
      if (entry.key) visit(entry.key, entry.value);
  }

 private:
  struct Link {
    uint32_t entry = 0;  // 0 for none
    uint32_t marks = 0;  // of at least the keys from there on, so that an insert need not read them
  };
  struct Entry {
    uint64_t key = 0;
    Link next;
    Value value{};
  };
  static constexpr size_t kFewestBuckets = 512, kMostPerBucket = 2;

  static uint32_t mark(uint64_t hash) { return 1u << (hash >> 59); }

  [[gnu::always_inline]] Link& link_to(uint64_t key) {
    Link* link = &buckets_[mix(0, key) & mask_];
    while (entries_[link->entry].key != key && link->entry) [[unlikely]]
      link = &entries_[link->entry].next;
    return *link;
  }

  void push(uint32_t index, uint64_t hash) {
    Link& bucket = buckets_[hash & mask_];
    entries_[index].next = bucket;
    bucket = {index, bucket.marks | mark(hash)};
  }

  [[gnu::noinline]] void extend() {
    if (entries_.size() == entries_.capacity()) rebuild(2 * (mask_ + 1));
    entries_.emplace_back();
    unused_ = static_cast<uint32_t>(entries_.size() - 1);
  }

  [[gnu::noinline]] void rebuild(size_t buckets) {
    LargeVector<Link> empty_buckets(std::max(buckets, kFewestBuckets));
    LargeVector<Entry> old(1);
    old.reserve(kMostPerBucket * empty_buckets.size());
    old.swap(entries_);
    empty_buckets.swap(buckets_);
    mask_ = buckets_.size() - 1;
    shrinks_at_ = buckets_.size() > kFewestBuckets ? buckets_.size() / 8 : 0;
    unused_ = 0;
    for (Entry& entry : old) {
      if (!entry.key) continue;
      entries_.push_back(std::move(entry));
      push(static_cast<uint32_t>(entries_.size() - 1), mix(0, entries_.back().key));
    }
  }

  LargeVector<Link> buckets_;
  LargeVector<Entry> entries_;
  uint32_t unused_ = 0;  // the first of a chain
  size_t mask_ = 0, size_ = 0, shrinks_at_ = 0;
};

}  // namespace graphtrace

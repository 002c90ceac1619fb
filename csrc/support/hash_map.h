#pragma once

#include <cstdint>
#include <utility>

#include "support/large_vector.h"

namespace graphtrace {

inline uint64_t mix(uint64_t hash, uint64_t value) {
  const auto product = static_cast<__uint128_t>(hash ^ value) * 0x9E3779B97F4A7C15ull;
  return static_cast<uint64_t>(product) ^ static_cast<uint64_t>(product >> 64);
}

inline uint64_t address_of(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }

// Prefetching null costs a walk of the page table each time. GCC drops a call that only prefetches.
[[gnu::always_inline]] inline void prefetch(const void* pointer) {
  if (pointer) __builtin_prefetch(pointer);
}

// Open addressing over non-zero keys. Allocator hooks use it, so an insert must not call malloc as
// std::unordered_map's does. Inserting or erasing invalidates pointers to values.
template <class Value>
class HashMap {
 public:
  HashMap() { rehash(kSmallest); }

  size_t size() const { return size_; }

  [[gnu::always_inline]] void prefetch(uint64_t key) const {
    __builtin_prefetch(&slots_[home(key)], 1);
  }

  Value* find(uint64_t key) {
    Slot& slot = slots_[position(key)];
    return slot.key ? &slot.value : nullptr;
  }

  Value& operator[](uint64_t key) {
    size_t at = position(key);
    if (!slots_[at].key) {
      if (size_ * 5 >= mask_ * 4) {
        rehash(2 * (mask_ + 1));
        at = position(key);
      }
      slots_[at].key = key;
      ++size_;
    }
    return slots_[at].value;
  }

  void erase(uint64_t key) {
    size_t hole = position(key);
    if (!slots_[hole].key) return;
    for (size_t at = (hole + 1) & mask_; slots_[at].key; at = (at + 1) & mask_) {
      if (((at - home(slots_[at].key)) & mask_) >= ((at - hole) & mask_)) {
        slots_[hole] = std::move(slots_[at]);
        hole = at;
      }
    }
    slots_[hole] = Slot{};
    if (--size_ * 16 < mask_ && mask_ >= kSmallest) rehash((mask_ + 1) / 2);
  }

  template <class Visit>
  void for_each(Visit visit) {
    for (Slot& slot : slots_)
      if (slot.key) visit(slot.key, slot.value);
  }

  template <class Doomed>
  void erase_if(Doomed doomed) {
    HashMap kept;
    kept.reserve(size_);
    for_each([&](uint64_t key, Value& value) {
      if (!doomed(value)) kept[key] = std::move(value);
    });
    *this = std::move(kept);
  }

  void reserve(size_t count) {
    size_t capacity = mask_ + 1;
    while (capacity * 4 <= count * 5) capacity *= 2;
    if (capacity > mask_ + 1) rehash(capacity);
  }

 private:
  struct Slot {
    uint64_t key = 0;
    Value value{};
  };
  static constexpr size_t kSmallest = 1024;

  size_t home(uint64_t key) const { return mix(0, key) & mask_; }

  size_t position(uint64_t key) const {
    size_t at = home(key);
    while (slots_[at].key && slots_[at].key != key) at = (at + 1) & mask_;
    return at;
  }

  [[gnu::noinline]] void rehash(size_t capacity) {
    LargeVector<Slot> old(capacity);
    old.swap(slots_);
    mask_ = capacity - 1;
    for (Slot& slot : old)
      if (slot.key) slots_[position(slot.key)] = std::move(slot);
  }

  LargeVector<Slot> slots_;
  size_t mask_ = 0;
  size_t size_ = 0;
};

// Visits items, and has `fetch` ask for what each will read a few items before its turn.
template <class Items, class Fetch, class Visit>
void for_each_ahead(const Items& items, Fetch fetch, Visit visit) {
  constexpr size_t kAhead = 12;
  for (size_t at = 0; at < items.size() && at < kAhead; ++at) fetch(items[at]);
  for (size_t at = 0; at < items.size(); ++at) {
    if (at + kAhead < items.size()) fetch(items[at + kAhead]);
    visit(items[at]);
  }
}

// For items whose keys will be looked up in `map`.
template <class Map, class Items, class Visit, class Key = decltype(&address_of)>
void for_each_prefetched(Map& map, const Items& items, Visit visit, Key key = address_of) {
  for_each_ahead(
      items, [&] [[gnu::always_inline]] (const auto& item) { map.prefetch(key(item)); }, visit);
}

}  // namespace graphtrace

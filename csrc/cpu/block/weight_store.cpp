#include "cpu/block/weight_store.h"

#include <cstring>
#include <map>
#include <mutex>
#include <string_view>
#include <tuple>

#include "core/buffer.h"
#include "platform/weight_memory.h"

namespace catlass::cpu {
namespace {

std::shared_ptr<uint8_t> write_all(const Pieces& pieces, Lifetime lifetime) {
  const auto memory = allocate_weight(checked_product(pieces.count, pieces.bytes), lifetime);
  for (int64_t index = 0; index < pieces.count; ++index)
    pieces.write(index, memory.get() + index * pieces.bytes);
  return memory;
}

// Compares every byte, so that a collision of fingerprints cannot swap two weights.
bool holds(const uint8_t* known, const Pieces& pieces, uint8_t* scratch) {
  for (int64_t index = 0; index < pieces.count; ++index) {
    pieces.write(index, scratch);
    if (std::memcmp(scratch, known + index * pieces.bytes, pieces.bytes) != 0) return false;
  }
  return true;
}

}  // namespace

std::shared_ptr<uint8_t> store_weight(const Pieces& pieces, Lifetime lifetime) {
  if (lifetime == Lifetime::kOneRun || pieces.count == 0 || pieces.bytes == 0)
    return write_all(pieces, Lifetime::kOneRun);

  // The middle piece serves as a fingerprint, so a new weight is packed little more than once.
  const Buffer<uint8_t> scratch(pieces.bytes);
  pieces.write(pieces.count / 2, scratch.data());
  const std::string_view middle(reinterpret_cast<const char*>(scratch.data()), pieces.bytes);
  const std::tuple<int64_t, int64_t, size_t> key = {pieces.count, pieces.bytes,
                                                    std::hash<std::string_view>()(middle)};

  static std::mutex mutex;
  static std::multimap<std::tuple<int64_t, int64_t, size_t>, std::weak_ptr<uint8_t>> constants;
  const std::lock_guard lock(mutex);
  for (auto [entry, end] = constants.equal_range(key); entry != end; ++entry) {
    const auto known = entry->second.lock();
    if (known && holds(known.get(), pieces, scratch.data())) return known;
  }
  // Sweeping every time would take long for a model with thousands of experts.
  static size_t swept_size = 0;
  if (constants.size() > 2 * swept_size) {
    std::erase_if(constants, [](const auto& entry) { return entry.second.expired(); });
    swept_size = constants.size();
  }
  const auto memory = write_all(pieces, lifetime);
  constants.emplace(key, memory);
  return memory;
}

}  // namespace catlass::cpu

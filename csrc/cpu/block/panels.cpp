#include "cpu/block/panels.h"

#include <cstring>
#include <map>
#include <mutex>
#include <string_view>

#include "core/buffer.h"
#include "core/scalar.h"
#include "cpu/block/panel_writer.h"
#include "cpu/block/weight_memory.h"

namespace catlass::cpu {
namespace {

std::shared_ptr<const Panels> write_all(const PanelWriter& writer, Lifetime lifetime) {
  const int64_t count = ceil_div(writer.weight.n, kLanes), panel_bytes = writer.format.panel_bytes;
  const auto memory = allocate_weight(checked_product(count, panel_bytes), lifetime);
  for (int64_t panel = 0; panel < count; ++panel) writer.write(panel, memory.get() + panel * panel_bytes);
  return std::make_shared<const Panels>(writer.weight, writer.format, memory);
}

// Compares every byte, so that a collision of fingerprints cannot swap two weights.
bool holds(const Panels& known, const PanelWriter& writer, uint8_t* scratch) {
  const PanelFormat &a = known.format, &b = writer.format;
  if (known.n != writer.weight.n || known.k != writer.weight.k ||
      known.float_type != writer.weight.values.float_type || a.bits != b.bits || a.element != b.element ||
      a.header_type != b.header_type || a.shifted != b.shifted || a.group != b.group ||
      a.groups_in_block != b.groups_in_block) {
    return false;
  }
  for (int64_t panel = 0; panel < known.count(); ++panel) {
    writer.write(panel, scratch);
    if (std::memcmp(scratch, known.panel(panel), b.panel_bytes) != 0) return false;
  }
  return true;
}

}  // namespace

WeightPtr pack_panels(const WeightView& weight, Lifetime lifetime) {
  const PanelWriter writer(weight);
  if (lifetime == Lifetime::kOneRun || weight.n == 0) return write_all(writer, Lifetime::kOneRun);

  const Buffer<uint8_t> scratch(writer.format.panel_bytes);
  writer.write(weight.n / kLanes / 2, scratch.data());
  const size_t fingerprint = std::hash<std::string_view>()(
      {reinterpret_cast<const char*>(scratch.data()), static_cast<size_t>(writer.format.panel_bytes)});

  static std::mutex mutex;
  static std::multimap<size_t, std::weak_ptr<const Panels>> constants;
  const std::lock_guard lock(mutex);
  for (auto [entry, end] = constants.equal_range(fingerprint); entry != end; ++entry) {
    const auto known = entry->second.lock();
    if (known && holds(*known, writer, scratch.data())) return known;
  }
  // Sweeping every time would take long for a model with thousands of experts.
  static size_t swept_size = 0;
  if (constants.size() > 2 * swept_size) {
    std::erase_if(constants, [](const auto& entry) { return entry.second.expired(); });
    swept_size = constants.size();
  }
  const auto packed = write_all(writer, lifetime);
  constants.emplace(fingerprint, packed);
  return packed;
}

void Panels::read_row(int64_t row, float* out) const {
  const uint8_t* header = panel(row / kLanes);
  const int64_t lane = row % kLanes;
  if (!quantized()) {
    for (int64_t i = 0; i < k; ++i) out[i] = read_float(header, float_type, i * kLanes + lane);
    return;
  }
  const int64_t block_size = format.groups_in_block * format.group;
  for (int64_t first = 0; first < k; first += block_size) {
    if (first > 0) header += format.header_bytes + block_size * kLanes * format.bits / 8;
    const float scale = read_float(header, format.header_type, lane);
    const float shift = format.shifted ? read_float(header, format.header_type, kLanes + lane) : 0.0f;
    const float offset = shift - static_cast<float>(1 << (format.bits - 1));
    const uint8_t* codes = header + format.header_bytes;
    for (int64_t i = 0, count = std::min(block_size, k - first); i < count; ++i) {
      const int code = format.bits == 4 ? (codes[i / 8 * 64 + 4 * lane + i % 4] >> (i & 4)) & 15
                       : integers()     ? codes[i / 4 * 64 + 4 * lane + i % 4]
                                        : codes[i * kLanes + lane];
      out[first + i] =
          (integers() ? static_cast<float>(code) + offset : widen_narrow(code, format.element)) * scale;
    }
  }
}

}  // namespace catlass::cpu

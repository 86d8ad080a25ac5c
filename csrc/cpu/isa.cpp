#include "cpu/isa.h"

#include <mutex>

#include "core/error.h"
#include "cpu/known_answer.h"
#include "cpu/tile/x86/folded.h"
#include "platform/system.h"
#include "platform/x86.h"

namespace catlass::cpu {
namespace {

struct Isa {
  const char* name;
  const Tiles* tiles;
  bool on_this_cpu;
  std::once_flag checked = {};
  bool passed = false;
};

#if defined(__x86_64__)
Tiles with_amx(Tiles tiles) {
  static const PairTiles pairs = {2048, kAvx512Bf16Tiles.pack_row, kAvx512Bf16Tiles.pack_slab,
                                  amx_pair_product};
  tiles.pairs = &pairs;
  tiles.bands = &kAmxBandTiles;
  tiles.probe_int8 = amx_probe_int8;
  tiles.exact.tall_product = tiles.exact_nibbles.tall_product = amx_exact_product;
  return tiles;
}
#endif

auto& built_isas() {
#if defined(__x86_64__)
  static const X86Features has = x86_features();
#ifdef CATLASS_AVXVNNI_AS_EVEX
  static const bool avxvnni = has.avx512vnni;
#else
  static const bool avxvnni = has.avxvnni;
#endif
  static const Tiles avx512vnni_tiles = [] {
    Tiles tiles = kAvx512VnniTiles;
    tiles.folded = kAvx512VnniFoldedTiles;
    // On Intel, the BF16 instruction is slower than widening.
    if (has.avx512bf16 && !has.is_intel) tiles.pairs = &kAvx512Bf16Tiles;
    // Zen's own prefetcher follows one stream across pages.
    tiles.reads_one_stream = has.is_amd;
    // Intel's prefetcher comes too late for short rows from the L3 cache.
    tiles.prefetches_a = has.is_intel;
    return tiles;
  }();
  static const bool amx = has.avx512vnni && has.avx512bf16 && has.amx && os::grants_amx();
  static const Tiles amx_tiles = with_amx(avx512vnni_tiles);
#elif defined(__aarch64__)
  static const bool dot = os::has_dot_product();
#endif
  static Isa isas[] = {
      {"portable", &kPortableTiles, true},
#if defined(__x86_64__)
      {"avx2", &kAvx2Tiles, has.avx2},
      {"avx512", &kAvx512Tiles, has.avx512},
      {"avxvnni", &kAvxVnniTiles, avxvnni},
      {"avx512vnni", &avx512vnni_tiles, has.avx512vnni},
      {"amx", &amx_tiles, amx},
#elif defined(__aarch64__)
      {"neon", &kNeonTiles, dot},
      {"i8mm", &kI8mmTiles, dot && os::has_int8_matmul()},
#endif
  };
  return isas;
}

Isa& find_isa(std::string_view name) {
  const char* problem = "this build has no such kernels";
  for (Isa& isa : built_isas()) {
    if (name != isa.name) continue;
    if (isa.on_this_cpu) return isa;
    problem = "this CPU lacks those instructions";
  }
  fail("option isa is '", name, "', but ", problem, "; choose from auto, ", join(available_isas()));
}

}  // namespace

std::vector<std::string> available_isas() {
  std::vector<std::string> names;
  for (const Isa& isa : built_isas()) {
    if (isa.on_this_cpu) names.emplace_back(isa.name);
  }
  return names;
}

std::string resolve_isa(std::string_view name) {
  return name == "auto" ? available_isas().back() : find_isa(name).name;
}

const Tiles& tiles_for(std::string_view name) {
  Isa& isa = find_isa(name);
  std::call_once(isa.checked, [&] { isa.passed = gives_known_answers(*isa.tiles); });
  if (!isa.passed) {
    fail("the ", name, " kernels give wrong answers on this CPU; set option isa to another of ",
         join(available_isas()));
  }
  return *isa.tiles;
}

}  // namespace catlass::cpu

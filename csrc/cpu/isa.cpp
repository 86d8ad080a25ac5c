#include "cpu/isa.h"

#if defined(__aarch64__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#elif defined(__x86_64__)
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include <fstream>
#include <map>
#include <mutex>

#include "core/error.h"
#include "cpu/known_answer.h"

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
// Linux lets a process use AMX only once it has asked, since signals then need more stack.
bool amx_is_granted() {
  constexpr int kRequestPermission = 0x1023, kMatrixData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kMatrixData) == 0;
}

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
  static const bool avx2 =
      __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("f16c");
  static const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") &&
                             __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                             __builtin_cpu_supports("avx512vl");
  static const bool avx512vnni = avx512 && __builtin_cpu_supports("avx512vnni");
#ifdef CATLASS_AVXVNNI_AS_EVEX
  static const bool avxvnni = avx512vnni;
#else
  static const bool avxvnni = avx2 && __builtin_cpu_supports("avxvnni");
#endif
  static const Tiles avx512vnni_tiles = [] {
    Tiles tiles = kAvx512VnniTiles;
    // On Intel, the BF16 instruction is slower than widening.
    if (__builtin_cpu_supports("avx512bf16") && !__builtin_cpu_is("intel")) tiles.pairs = &kAvx512Bf16Tiles;
    // Zen's own prefetcher follows one stream across pages, and instructions only disturb it.
    if (__builtin_cpu_is("amd")) tiles.unaided_rows = 3;
    // Intel's comes too late for short rows from the L3 cache.
    tiles.fetches_rows = __builtin_cpu_is("intel");
    return tiles;
  }();
  static const bool amx = avx512vnni && __builtin_cpu_supports("avx512bf16") &&
                          __builtin_cpu_supports("amx-int8") && __builtin_cpu_supports("amx-bf16") &&
                          amx_is_granted();
  static const Tiles amx_tiles = with_amx(avx512vnni_tiles);
#elif defined(__aarch64__)
  static const bool dot = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#endif
  static Isa isas[] = {
      {"portable", &kPortableTiles, true},
#if defined(__x86_64__)
      {"avx2", &kAvx2Tiles, avx2},
      {"avx512", &kAvx512Tiles, avx512},
      {"avxvnni", &kAvxVnniTiles, avxvnni},
      {"avx512vnni", &avx512vnni_tiles, avx512vnni},
      {"amx", &amx_tiles, amx},
#elif defined(__aarch64__)
      {"neon", &kNeonTiles, dot},
      {"i8mm", &kI8mmTiles, dot && (getauxval(AT_HWCAP2) & HWCAP2_I8MM)},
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

std::string cpu_name() {
  std::ifstream file("/proc/cpuinfo");
  std::map<std::string, std::string> facts;
  for (std::string line; std::getline(file, line) && !line.empty();) {
    const size_t colon = line.find(": ");
    if (colon != std::string::npos) facts[line.substr(0, line.find('\t'))] = line.substr(colon + 2);
  }
  if (!facts.contains("cpu family"))
    return concat("implementer ", facts["CPU implementer"], ", part ", facts["CPU part"]);
  return concat(facts["model name"], " (family ", facts["cpu family"], ", model ", facts["model"], ")");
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

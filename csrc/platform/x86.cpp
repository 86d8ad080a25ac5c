#include "platform/x86.h"

#if defined(__x86_64__)
#include <cpuid.h>

#include <algorithm>
#include <cstring>

#include "core/error.h"

namespace catlass {
namespace {

struct Leaf {
  explicit Leaf(unsigned number, unsigned part = 0) { __get_cpuid_count(number, part, &a, &b, &c, &d); }
  unsigned a = 0, b = 0, c = 0, d = 0;
};

bool has_bits(unsigned word, std::initializer_list<int> places) {
  return std::ranges::all_of(places, [&](int place) { return word >> place & 1; });
}

}  // namespace

X86Features x86_features() {
  const Leaf vendor(0), basic(1), extended(7), later(7, 1);
  unsigned saved = 0, unused;
  if (has_bits(basic.c, {27})) asm volatile("xgetbv" : "=a"(saved), "=d"(unused) : "c"(0));
  X86Features has = {};
  has.avx2 = has_bits(saved, {1, 2}) && has_bits(basic.c, {12, 28, 29}) && has_bits(extended.b, {5});
  has.avx512 = has.avx2 && has_bits(saved, {5, 6, 7}) && has_bits(extended.b, {16, 17, 30, 31});
  has.avxvnni = has.avx2 && extended.a >= 1 && has_bits(later.a, {4});
  has.avx512vnni = has.avx512 && has_bits(extended.c, {11});
  has.avx512bf16 = has.avx512 && extended.a >= 1 && has_bits(later.a, {5});
  has.amx = has_bits(saved, {17, 18}) && has_bits(extended.d, {22, 24, 25});
  has.is_intel = vendor.b == signature_INTEL_ebx;
  has.is_amd = vendor.b == signature_AMD_ebx;
  return has;
}

std::string x86_name() {
  const Leaf parts[] = {Leaf(0x80000002), Leaf(0x80000003), Leaf(0x80000004)};
  char text[sizeof parts + 1] = {};
  std::memcpy(text, parts, sizeof parts);
  std::string brand = text;
  brand.erase(brand.find_last_not_of(' ') + 1).erase(0, brand.find_first_not_of(' '));
  const unsigned word = Leaf(1).a, base = word >> 8 & 15;
  const unsigned family = base + (base == 15 ? word >> 20 & 255 : 0),
                 model = (word >> 4 & 15) | (word >> 12 & 0xf0);
  return concat(brand, " (family ", family, ", model ", model, ")");
}

}  // namespace catlass
#endif

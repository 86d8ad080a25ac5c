// What an x86-64 CPU says of itself. Compilers' own checks differ, and need their runtime library.
#pragma once

#include <string>

namespace catlass {

// Each is set only if the system also saves its registers.
struct X86Features {
  bool avx2;    // with FMA and F16C
  bool avx512;  // F, BW, DQ and VL
  bool avxvnni, avx512vnni, avx512bf16;
  bool amx;  // int8 and bf16
  bool is_intel, is_amd;
};

X86Features x86_features();
// As Linux spells it.
std::string x86_name();

}  // namespace catlass

#include "sampling/passes.h"

#include "cpu/isa.h"

namespace catlass::sampling {

const Passes& passes_for(std::string_view isa) {
  [[maybe_unused]] const std::string name = cpu::resolve_isa(isa);
#if defined(__x86_64__)
  if (name.starts_with("avx512") || name == "amx") return kAvx512Passes;
  if (name.starts_with("avx")) return kAvx2Passes;
#elif defined(__aarch64__)
  if (name != "portable") return kNeonPasses;
#endif
  return kPortablePasses;
}

}  // namespace catlass::sampling

// The CPU's kernels of each family, by name. The first of a family is its default.
#pragma once

#include <memory>
#include <vector>

#include "ops/attention.h"
#include "ops/causal_conv.h"
#include "ops/embedding.h"
#include "ops/gate.h"
#include "ops/gated_norm.h"
#include "ops/layout.h"
#include "ops/linear.h"
#include "ops/linear_attention.h"
#include "ops/norm.h"
#include "ops/product.h"
#include "ops/quantize.h"
#include "ops/rotary.h"
#include "ops/router.h"
#include "ops/routing.h"
#include "registry/options.h"
#include "registry/suggest.h"

namespace catlass {

struct KernelName {
  const char* name;
  const char* summary;
  const char* alias_of = nullptr;  // set if it is only another name for that kernel
};

template <class Family>
struct KernelEntry : KernelName {
  std::unique_ptr<Family> (*create)(const Options&);
};

template <class Family>
using KernelList = std::vector<KernelEntry<Family>>;

// An argument that only tells overloads apart.
template <class Family>
using Of = std::type_identity<Family>;

namespace cpu {
KernelList<LinearKernel> kernels(Of<LinearKernel>);
KernelList<AttentionKernel> kernels(Of<AttentionKernel>);
KernelList<NormKernel> kernels(Of<NormKernel>);
KernelList<EmbeddingKernel> kernels(Of<EmbeddingKernel>);
KernelList<GateKernel> kernels(Of<GateKernel>);
KernelList<ProductKernel> kernels(Of<ProductKernel>);
KernelList<ComplexKernel> kernels(Of<ComplexKernel>);
KernelList<MoveKernel> kernels(Of<MoveKernel>);
KernelList<QuantizeKernel> kernels(Of<QuantizeKernel>);
KernelList<RoutingKernel> kernels(Of<RoutingKernel>);
KernelList<RouterKernel> kernels(Of<RouterKernel>);
KernelList<CausalConvKernel> kernels(Of<CausalConvKernel>);
KernelList<LinearAttentionKernel> kernels(Of<LinearAttentionKernel>);
KernelList<GatedNormKernel> kernels(Of<GatedNormKernel>);
KernelList<RotaryKernel> kernels(Of<RotaryKernel>);
}  // namespace cpu

// Adds each alias, with the name of the kernel that it stands for, ahead of the list's last entry.
template <class Family>
KernelList<Family> with_aliases(KernelList<Family> list,
                                std::initializer_list<std::pair<const char*, const char*>> aliases) {
  for (const auto& [alias, name] : aliases) {
    const auto real = std::ranges::find(list, std::string_view(name), &KernelName::name);
    list.insert(list.end() - 1, {{alias, "", name}, real->create});
  }
  return list;
}

// The family is deduced from the entry that this is stored in.
template <class Concrete, class Family>
std::unique_ptr<Family> make_kernel(const Options& options) {
  return std::make_unique<Concrete>(options);
}

template <class Family>
std::vector<KernelName> kernel_names() {
  const KernelList<Family> list = cpu::kernels(Of<Family>());
  return {list.begin(), list.end()};
}

template <class Family>
std::unique_ptr<Family> create_kernel(const std::string& name, const Options& options) {
  std::vector<std::string> names;
  for (const auto& entry : cpu::kernels(Of<Family>())) {
    if (name == entry.name) return entry.create(options);
    names.emplace_back(entry.name);
  }
  fail("a rule or the tuning file asks for the kernel '", name, "', which this op does not have; ",
       suggest(name, names), ". A kernel of your own needs the option kernel_library");
}

}  // namespace catlass

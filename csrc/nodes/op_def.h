// The op types that the provider runs.
#pragma once

#include <memory>
#include <optional>

#include "nodes/node.h"
#include "registry/kernels.h"

namespace catlass {

constexpr const char* kDomain = "ai.catlass";

struct Port {
  std::string name;
  std::vector<DType> types;  // none: a node that uses this port is declined
  bool optional = false;
};

struct AttributeDef {
  const char* name;
  AttributeValue fallback;  // also gives the type
  bool required = false;
  bool fixed = false;           // any other value than the fallback is declined
  bool zero_is_absent = false;  // the fallback, 0, stands for a missing attribute, and is declined if stated
};

// A size of an output: that of an input's axis, a number, or unknown.
struct Extent {
  int input = -1;
  int axis = 0;
  int64_t size = -1;

  static Extent product(int64_t a, int64_t b) {
    return {.size = a < 0 || b < 0 ? -1 : checked_product(a, b)};
  }
  // How many runs of this length cover it.
  Extent in_runs(const Node& node, int64_t run) const {
    const int64_t known = input < 0 ? size : node.input(input).shape[axis];
    return {.size = known < 0 ? -1 : ceil_div(known, run)};
  }
};

struct OutputRule {
  DType dtype;
  std::vector<Extent> extents;
};

// The kernel to run, and the options that it runs under.
struct KernelChoice {
  std::string name;
  const Options& options;
  bool asked = false;  // a rule or a tuning file names it

  // Whether to take a node that we can run, but no faster than the CPU provider.
  bool wanted() const { return asked || options.strict; }

  template <class Family>
  std::unique_ptr<Family> create() const {
    return create_kernel<Family>(name, options);
  }
  // For a lesser step of an op whose kernels are of another family.
  template <class Family>
  std::unique_ptr<Family> helper() const {
    return create_kernel<Family>(name == "reference" ? name : kernel_names<Family>().front().name, options);
  }
};

// The base of an adapter that runs a kernel of this family. `Base` may add the care of weights.
template <class Family, class Base = Adapter>
class KernelAdapter : public Base {
 public:
  static std::vector<KernelName> kernels() { return kernel_names<Family>(); }

 protected:
  explicit KernelAdapter(std::unique_ptr<Family> kernel) : kernel_(std::move(kernel)) {}
  explicit KernelAdapter(const KernelChoice& choice) : kernel_(choice.create<Family>()) {}

  void run_and_report(const auto& args, const Call& call) const {
    kernel_->run(args, call);
    call.report(args.cost());
  }

  const std::unique_ptr<Family> kernel_;
};

// The kernels that an op may be given, and how to make its adapter for one of them.
struct AdapterFactory {
  std::vector<KernelName> (*kernels)();
  // Throws Declined or InvalidArgument. Cheap, since it packs nothing.
  std::unique_ptr<Adapter> (*create)(const Node&, const KernelChoice&);
};

// The adapter's constructor gets `extra` after the node and the choice.
template <class Concrete, const auto&... extra>
std::unique_ptr<Adapter> make_adapter(const Node& node, const KernelChoice& choice) {
  return std::make_unique<Concrete>(node, choice, extra...);
}

template <class Concrete, const auto&... extra>
constexpr AdapterFactory factory_of = {Concrete::kernels, make_adapter<Concrete, extra...>};

struct OpDef {
  const char* domain;
  const char* type;
  std::vector<Port> inputs;
  std::vector<Port> outputs;
  std::vector<AttributeDef> attributes;
  AdapterFactory adapter;
  // For our own domain. Returns no rules while the ranks that it needs are unknown.
  std::vector<OutputRule> (*infer)(const Node&) = nullptr;

  // The versions of a stock op's schema that the adapter was written against.
  int first_version = 1;
  int last_version = 1;
  bool only_fused = false;  // it stands for a group of nodes around one of this type

  bool is_ours() const { return domain == std::string_view(kDomain); }
  // Declines missing inputs, types that the ports do not list, and fixed attributes with other values.
  void check_inputs(const Node& node) const;
  // Fails if an output's type is not the one that the op writes. False if the shape rule cannot tell.
  bool check_output_types(const Node& node) const;
  std::string to_json() const;
};

std::string value_json(const AttributeValue& value);
std::string kernels_json(const std::vector<KernelName>& kernels);

const std::vector<OpDef>& all_ops();
const OpDef* find_op(std::string_view domain, std::string_view type);

inline AttributeDef fixed(const char* name, AttributeValue value) {
  return {name, std::move(value), false, true};
}
inline AttributeDef nonzero(const char* name, AttributeValue zero) {
  return {name, std::move(zero), false, false, true};
}
inline Port unsupported(const char* name) { return {name, {}, true}; }

// Declines a node unless those of these inputs that it has are of one type.
void require_same_type(const Node& node, std::initializer_list<size_t> inputs);

// Joins lists of types, ports, attributes or ops.
template <class Item>
std::vector<Item> operator+(std::vector<Item> items, const std::vector<Item>& more) {
  items.insert(items.end(), more.begin(), more.end());
  return items;
}

// Every axis of an input, or nothing if its rank is unknown.
std::optional<std::vector<Extent>> extents_of(const Node& node, int input);

inline std::vector<OutputRule> one_rule(DType type, const std::optional<std::vector<Extent>>& extents) {
  if (!extents) return {};
  return {{type, *extents}};
}

template <int input>
std::vector<OutputRule> infer_like(const Node& node) {
  return one_rule(node.input(input).dtype, extents_of(node, input));
}

inline const std::vector<DType> kFloat32 = {DType::kFloat32};
inline const std::vector<DType> kFloats = {DType::kFloat32, DType::kFloat16, DType::kBfloat16};

}  // namespace catlass

#include "backends/backend.h"

#include <ranges>

namespace catlass {
namespace {

// The inputs that place attention's tokens differ among an export's graphs and among its formats. Without
// them, and without the marks of absent inputs, one line of a tuning file fits all of those.
std::string without_placement(const std::string& signature) {
  const std::string op_type = signature.substr(0, signature.find(' '));
  if (op_type != "CachedAttention" && op_type != "PagedAttention" && op_type != "SharedAttention")
    return signature;
  std::string kept = op_type;
  for (size_t start = op_type.size(), end; start < signature.size(); start = end) {
    end = signature.find(' ', start + 1);
    const std::string word = signature.substr(start, end - start);
    if (word != " -" && !word.starts_with(" int32") && !word.starts_with(" int64")) kept += word;
  }
  return kept;
}

// A choice for CachedAttention also serves the paged graph, unless the file has one for that.
Tuning for_every_graph(const Tuning& stored) {
  Tuning tuning;
  for (const auto& [signature, kernels] : stored) {
    const std::string key = without_placement(signature);
    tuning[key] = kernels;
    if (key.starts_with("CachedAttention "))
      tuning.emplace("PagedAttention" + key.substr(key.find(' ')), kernels);
  }
  return tuning;
}

// The op, the types of its inputs, the shapes of its constants, and the attributes that are not defaults.
std::string signature_of(const OpDef& op, const Node& node) {
  std::vector<std::string> words = {op.type};
  for (const StaticInput& input : node.inputs) {
    words.push_back(!input           ? "-"
                    : input.constant ? concat(input.dtype, '[', join(input.shape, "x"), ']')
                                     : concat(input.dtype));
  }
  while (words.back() == "-") words.pop_back();
  for (const AttributeDef& def : op.attributes) {
    const AttributeValue& value = node.attributes.at(def.name);
    if (value != def.fallback) words.push_back(concat(def.name, '=', value_json(value)));
  }
  return without_placement(join(words, " "));
}

// The CPU kernel that the node's attribute asks for, or the first.
std::string variant_of(const OpDef& op, const Node& node) {
  std::vector<const char*> names;
  for (const KernelName& kernel : op.adapter.kernels()) names.push_back(kernel.name);
  return names.empty() ? "" : names[node.attributes.contains("variant") ? node.choice("variant", names) : 0];
}

std::vector<std::string> backend_names() {
  std::vector<std::string> names;
  for (const Backend* backend : all_backends()) names.emplace_back(backend->name);
  return names;
}

std::span<const CatlassKernel> add_library(const std::string& path, KernelsByOp& kernels) try {
  const std::span<const CatlassKernel> library = load_kernel_library(path);
  for (const CatlassKernel& kernel : library) {
    if (!kernels.contains(kernel.op_type)) {
      const auto op_types = std::views::keys(kernels);
      fail("its kernel '", kernel.name, "' is for the op '", kernel.op_type, "'; ",
           suggest(kernel.op_type, {op_types.begin(), op_types.end()}));
    }
    std::vector<std::string>& names = kernels.at(kernel.op_type);
    if (std::ranges::count(names, kernel.name))
      fail(kernel.op_type, " has a kernel '", kernel.name, "' already");
    names.emplace_back(kernel.name);
  }
  return library;
} catch (const InvalidArgument& error) {
  fail("option kernel_library is '", path, "', but that cannot be used: ", error.what());
}

}  // namespace

std::span<const Backend* const> all_backends() {
  static const Backend* const all[] = {&cpu_backend(),
                                       make_python_backend("ascend", "has never run on an NPU")};
  return all;
}

const Backend& backend_named(const std::string& name) {
  for (const Backend* backend : all_backends()) {
    if (name == backend->name) return *backend;
  }
  if (name == "cuda") {
    fail("option backend is 'cuda', but there are no CUDA kernels; for a GPU, write the model with ",
         "`catlass-ep export --portable` and run that on onnxruntime's CUDA provider");
  }
  fail("option backend is '", name, "'; ", suggest(name, backend_names()));
}

const Offer* Backend::find(std::string_view domain, std::string_view type) const {
  for (const Offer& offer : offers) {
    if (domain == offer.op->domain && type == offer.op->type) return &offer;
  }
  return nullptr;
}

Plan Backend::plan(const OpDef& op, const Node& node, const Options& options) const {
  Plan plan = {options.rule_for(op.type, node.name).kernel, signature_of(op, node), nullptr, options.isa};
  if (plan.kernel == kCpuProvider) {
    if (op.is_ours())
      fail("cpu_ep needs this node's function body inlined, which only catlass_ep.create_session does");
    decline("a rule says cpu_ep");
  }
  op.check_inputs(node);
  choose(plan, op, node, options, variant_of(op, node));
  return plan;
}

Options parse_options(const OptionMap& given) {
  const Backend& chosen = given.contains("backend") ? backend_named(given.at("backend")) : cpu_backend();
  KernelsByOp kernels;
  for (const Backend* backend : {&cpu_backend(), &chosen}) {
    for (const Offer& offer : backend->offers) {
      std::vector<std::string>& known = kernels[offer.op->type];
      for (const KernelName& kernel : offer.kernels) {
        if (std::ranges::find(known, kernel.name) == known.end()) known.emplace_back(kernel.name);
      }
    }
  }
  for (auto& [op_type, names] : kernels) {
    std::ranges::copy(user_kernel_names(op_type), std::back_inserter(names));
    names.emplace_back(kCpuProvider);
  }
  const auto library = given.contains("kernel_library") ? add_library(given.at("kernel_library"), kernels)
                                                        : std::span<const CatlassKernel>();
  Options options = Options::parse(given, kernels);
  options.library = library;
  chosen.adjust(options);
  if (given.contains("tuning_file")) {
    const TuningFile file = read_tuning(given.at("tuning_file"), options.isa);
    options.tuning = for_every_graph(file.kernels);
    options.tuned_weights = file.weights;
  }
  return options;
}

std::vector<OptionHelp> options_help() {
  std::vector<OptionHelp> help = Options::help();
  OptionHelp& option = *std::ranges::find(help, "backend", &OptionHelp::key);
  option.values = join(backend_names());
  for (const Backend* backend : all_backends()) {
    if (backend->caveat) option.summary += concat("; ", backend->name, ' ', backend->caveat);
  }
  return help;
}

}  // namespace catlass

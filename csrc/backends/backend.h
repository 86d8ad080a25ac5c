// A back end is one value of the option `backend`. It says which ops it runs, and with which kernels.
#pragma once

#include "nodes/op_def.h"

namespace catlass {

// What runs one node.
struct Plan {
  std::string kernel;
  std::string signature;
  std::unique_ptr<Adapter> adapter;
  std::string isa;                // the instruction set, or the device's name
  std::string note = {};          // why a kernel that a rule asks for does not run it
  const char* compute = nullptr;  // set if the kernel departs from what the adapter says
};

// An op that a back end runs.
struct Offer {
  const OpDef* op;
  std::vector<KernelName> kernels;  // the first is the default
  // The rest is for a back end with a device. These inputs stay on the host, since the adapter reads them:
  // indices and lengths, which it checks, and weights, which it packs.
  std::vector<size_t> host_inputs = {};
  const char* compute = nullptr;
  void (*check)(const Node&) = nullptr;  // declines the forms that only the CPU runs
  bool only_moves = false;               // so it is worth taking only if its input is on the device already
};

// onnxruntime sees a device as a provider of its own, so that the CPU's provider offers only the CPU.
struct DeviceProvider {
  const char* name;
  const char* vendor;
  uint32_t vendor_id;
  bool (*is_built)();         // loads nothing
  const Device& (*device)();  // loads the library on first use, and throws if that fails
};

class Backend {
 public:
  const char* name;
  std::vector<Offer> offers;
  const DeviceProvider* provider = nullptr;  // null if tensors lie in the host's memory

  // Refuses the options that do not suit it, and changes those that it must.
  virtual void adjust(const OptionMap&, Options&) const {}
  // Called for each session. It fails if the back end cannot run here.
  virtual void open() const {}
  virtual std::vector<std::string> kernel_names(const Offer& offer) const;

  // A rule comes first, then the tuning file, then the op's default. Throws Declined or InvalidArgument.
  // This is cheap, and is also called just to see whether a node can be taken.
  Plan plan(const OpDef& op, const Node& node, const Options& options) const;
  // Called once for each node that is taken, while its constants still have their data.
  virtual void prepare(Plan&, const OpDef&, const Node&, const Options&) const {}

  const Offer* find(std::string_view domain, std::string_view type) const;
  const Memory& memory() const { return provider ? provider->device() : host_memory(); }

 protected:
  Backend(const char* name, std::vector<Offer> offers) : name(name), offers(std::move(offers)) {}
  ~Backend() = default;

  // Gives the plan its adapter. `plan.kernel` is what a rule asks for, and `variant` what the node does.
  virtual void choose(Plan& plan, const OpDef& op, const Node& node, const Options& options,
                      const std::string& variant) const = 0;
};

const Backend& cpu_backend();
const Backend& cuda_backend();
const Backend& ascend_backend();

// The first is the default.
std::span<const Backend* const> all_backends();
const Backend& backend_of(const Options& options);

// Checks each rule against the kernels of the CPU, and of the back end that the options choose.
Options parse_options(const OptionMap& given);
std::vector<OptionHelp> options_help();

}  // namespace catlass

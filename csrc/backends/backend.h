// A back end is one value of the option `backend`. It says which ops it runs, and with which kernels.
#pragma once

#include "nodes/op_def.h"
#include "registry/user_kernels.h"

namespace catlass {

// What runs one node.
struct Plan {
  std::string kernel;
  std::string signature;
  std::unique_ptr<Adapter> adapter;
  std::string isa;                // the instruction set, or the device's name
  std::string note = {};          // why the kernel that a rule asks for does not run the node
  const char* compute = nullptr;  // set if the kernel departs from what the adapter says
};

// An op that a back end runs.
struct Offer {
  const OpDef* op;
  std::vector<KernelName> kernels;  // the first is the default
};

class Backend {
 public:
  const char* name;
  const char* caveat = nullptr;  // for the option's help
  bool is_python = false;        // its kernels come from catlass_ep/<name>/_backend.py
  std::vector<Offer> offers;

  // Changes the options that do not suit this back end.
  virtual void adjust(Options&) const {}
  // Called for each session. Fails if the back end cannot run here.
  virtual void open() const {}
  // Python hands over its kernels, before the first session opens.
  virtual void connect(const KernelBuilder&) const {}

  // A rule comes first, then the tuning file, then the op's default. Throws Declined or InvalidArgument.
  // This is cheap, and is also called just to see whether a node can be taken.
  Plan plan(const OpDef& op, const Node& node, const Options& options) const;
  // Gives the plan its adapter. `plan.kernel` is what a rule asks for, and `variant` what the node does.
  virtual void choose(Plan& plan, const OpDef& op, const Node& node, const Options& options,
                      const std::string& variant) const = 0;
  // Called once for each node that is taken, while its constants still have their data.
  virtual void prepare(Plan&, const OpDef&, const Node&, const Options&) const {}

  const Offer* find(std::string_view domain, std::string_view type) const;

 protected:
  Backend(const char* name, std::vector<Offer> offers) : name(name), offers(std::move(offers)) {}
  ~Backend() = default;
};

const Backend& cpu_backend();
const Backend* make_python_backend(const char* name, const char* caveat);

// The first is the default.
std::span<const Backend* const> all_backends();
const Backend& backend_named(const std::string& name);
inline const Backend& backend_of(const Options& options) { return backend_named(options.backend); }

// Checks each rule against the kernels of the CPU, and of the back end that the options choose.
Options parse_options(const OptionMap& given);
std::vector<OptionHelp> options_help();

}  // namespace catlass

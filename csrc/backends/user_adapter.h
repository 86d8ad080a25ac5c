// Hands a whole node to a kernel of the host program's.
#pragma once

#include "core/json.h"
#include "nodes/op_def.h"
#include "registry/user_kernels.h"

namespace catlass {

inline std::string attributes_json(const OpDef& op, const Node& node) {
  std::vector<std::pair<std::string, std::string>> fields;
  for (const AttributeDef& def : op.attributes) {
    if (!def.fixed) fields.emplace_back(def.name, value_json(node.attributes.at(def.name)));
  }
  return json::object(fields);
}

class UserAdapter : public Adapter {
 public:
  // `taken` has a bit for each constant input that the kernel has its own copy of.
  UserAdapter(const OpDef& op, const Node& node, UserKernel kernel, uint64_t taken = 0)
      : kernel_(std::move(kernel)),
        inputs_(node.inputs.size()),
        taken_(taken),
        output_types_(node.output_types),
        attributes_(attributes_json(op, node)) {}

  bool prepack(size_t index) override { return is_taken(index); }

  void run(const Call& call) const override {
    UserCall request = {attributes_, {}, output_types_, [&](size_t index, const Shape& shape) {
                          return call.output(index, shape);
                        }};
    for (size_t index = 0; index < inputs_; ++index)
      request.inputs.push_back(is_taken(index) ? Tensor{} : call.input(index));
    kernel_(request);
  }

  const char* compute() const override { return "user"; }

 private:
  bool is_taken(size_t index) const { return index < 64 && (taken_ >> index & 1); }

  UserKernel kernel_;
  size_t inputs_;
  uint64_t taken_;
  std::vector<DType> output_types_;
  std::string attributes_;
};

}  // namespace catlass

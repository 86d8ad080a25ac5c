// Hands a whole node to a user's kernel.
#pragma once

#include "core/json.h"
#include "nodes/op_def.h"
#include "registry/user_kernels.h"

namespace catlass {

class UserAdapter final : public Adapter {
 public:
  UserAdapter(const OpDef& op, const Node& node, UserKernel kernel)
      : kernel_(std::move(kernel)), inputs_(node.inputs.size()), output_types_(node.output_types) {
    std::vector<std::pair<std::string, std::string>> fields;
    for (const AttributeDef& def : op.attributes) {
      if (!def.fixed) fields.emplace_back(def.name, value_json(node.attributes.at(def.name)));
    }
    attributes_ = json::object(fields);
  }

  void run(const Call& call) const override {
    UserCall request = {attributes_, {}, output_types_, [&](size_t index, const Shape& shape) {
                          return call.output(index, shape);
                        }};
    for (size_t index = 0; index < inputs_; ++index) request.inputs.push_back(call.input(index));
    kernel_(request);
  }

  const char* compute() const override { return "user"; }

 private:
  UserKernel kernel_;
  size_t inputs_;
  std::vector<DType> output_types_;
  std::string attributes_;
};

}  // namespace catlass

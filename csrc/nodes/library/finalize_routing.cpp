#include "nodes/library/library.h"
#include "ops/stack.h"

namespace catlass {
namespace {

enum : size_t { kX, kLogit, kRowIndex, kShared, kGroupList };

class FinalizeRouting final : public KernelAdapter<RoutingKernel> {
 public:
  FinalizeRouting(const Node& node, const KernelChoice& choice)
      : KernelAdapter(choice), group_counts_(node.flag("group_list_type")) {
    fixed_.batch = node.integer("batch");
    fixed_.shared_weight = node.real("shared_weight");
    fixed_.shared_offset = node.input(kShared) ? node.integer("shared_offset") : 0;
  }

  void run(const Call& call) const override {
    RoutingArgs args = fixed_;
    args.x = call.input(kX);
    args.logit = call.input(kLogit);
    args.row_index = call.input(kRowIndex);
    args.shared = call.input(kShared);
    if (args.x.shape.rank() != 2) fail("x has shape ", args.x.shape, ", but needs [M, N]");
    args.used = args.x.shape[0];
    if (const Tensor list = call.input(kGroupList)) {
      const std::vector<Range> groups = read_groups(list, group_counts_, args.used);
      args.used = groups.empty() ? 0 : groups.back().end;
    }
    args.check();
    const Shape shape = {args.batch, args.width()};
    const bool empty = shape.count() == 0;
    args.y = static_cast<float*>(call.output(0, shape));
    if (!empty) kernel_->run(args, call);
  }

 private:
  bool group_counts_;
  RoutingArgs fixed_;
};

std::vector<OutputRule> infer(const Node& node) {
  return {{DType::kFloat32,
           {{.size = node.integer("batch")}, node.input(kX).shape.rank() == 2 ? Extent{kX, 1} : Extent{}}}};
}

}  // namespace

OpDef finalize_routing_op() {
  return {.domain = kDomain,
          .type = "FinalizeRouting",
          .inputs = {{"x", kFloat32},
                     {"logit", kFloat32},
                     {"row_index", kInt64},
                     {"shared", kFloats, true},
                     {"group_list", kInt64, true}},
          .outputs = {{"y", kFloat32}},
          .attributes = {{"batch", 0, true},
                         {"shared_weight", 1.0f},
                         {"shared_offset", 0},
                         {"group_list_type", 0},
                         {"variant", "auto"}},
          .adapter = factory_of<FinalizeRouting>,
          .infer = infer};
}

}  // namespace catlass
